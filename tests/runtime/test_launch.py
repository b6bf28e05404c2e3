import os
import signal
import socket
import subprocess
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from jaxcp import UserError
from jaxcp.config.schema import LaunchConfig
from jaxcp.runtime.joining import View, _bind_address, gpu_share, join
from jaxcp.runtime.launch import find_launch

JOB = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN = JOB | {"SLURM_STEP_NODELIST": "rack[2-3]gpu[07,09-12],other", "SLURM_PROCID": "3"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "16", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}


@pytest.mark.parametrize(
    ("env", "keys", "want"),
    [
        (SRUN, {}, ("rack2gpu07", 4, 3)),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "a,b"}, {}, ("a", 8, 3)),
        (SRUN | TORCHRUN, {}, ("head", 16, 5)),
        (JOB | MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, {}, ("127.0.0.1", 2, 1)),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "153.0;tcp://192.0.2.1,192.0.2.9:34911"}, {}, ("192.0.2.1", 2, 1)),
        (MPI, {"coordinator": "[::1]:9"}, ("[::1]", 2, 1)),
        (SRUN, {"coordinator": "mine:9", "num_processes": 2, "process_id": 0}, ("mine", 2, 0)),
    ],
)
def test_the_innermost_launcher_names_the_processes_unless_the_config_does(env, keys, want):
    launch = find_launch(LaunchConfig(**keys), env)
    assert (launch.host, launch.count, launch.index) == want


def test_ports_avoid_torchruns_own_and_other_jobs():
    assert find_launch(LaunchConfig(), TORCHRUN).port == 29501
    ports = [
        find_launch(LaunchConfig(), SRUN | more).port for more in ({}, {"SLURM_PROCID": "0"}, {"SLURM_JOB_ID": "7"})
    ]
    assert ports[0] == ports[1] != ports[2]


@pytest.mark.parametrize(("env", "keys"), [({}, {}), (JOB, {}), (SRUN, {"num_processes": 1, "process_id": 0})])
def test_a_batch_script_without_srun_is_one_process(env, keys):
    assert find_launch(LaunchConfig(**keys), env) is None


@pytest.mark.parametrize(
    ("env", "keys", "words"),
    [
        (MPI, {}, r"gives launch\.coordinator\."),
        ({}, {"coordinator": "a:1"}, r"launch\.num_processes and launch\.process_id"),
        ({}, {"coordinator": "a:1", "num_processes": 2, "process_id": 2}, "0 to 1"),
        (MPI, {"coordinator": "no-port"}, "HOST:PORT"),
        (TORCHRUN | {"RANK": "first"}, {}, "RANK is 'first'"),
    ],
)
def test_a_launch_that_is_not_whole_is_refused(env, keys, words):
    with pytest.raises(UserError, match=words):
        find_launch(LaunchConfig(**keys), env)


def test_a_port_that_is_taken_or_silent_is_reported():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        launch = {"coordinator": f"127.0.0.1:{taken.getsockname()[1]}", "num_processes": 2, "timeout_seconds": 1}
        with pytest.raises(UserError, match="can't listen"):
            join(LaunchConfig(process_id=0, **launch))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="did not answer"):
            join(LaunchConfig(process_id=1, **launch | {"coordinator": f"127.0.0.1:{silent.getsockname()[1]}"}))


@pytest.mark.parametrize(
    ("host", "resolves_to", "env", "want"),
    [
        ("node0", ["127.0.1.1"], {"LOCAL_WORLD_SIZE": "2"}, "127.0.1.1"),
        ("node0", ["127.0.1.1"], {"LOCAL_WORLD_SIZE": "1"}, None),
        ("node0", ["127.0.1.1"], {}, None),
        ("node0", ["127.0.1.1", "::1", "fe80::1"], {}, None),
        ("node0", ["127.0.1.1", "192.0.2.7"], {}, "192.0.2.7"),
        ("node0", ["2001:db8::7"], {}, "[2001:db8::7]"),
        ("localhost", ["::1", "127.0.0.1"], {}, "127.0.0.1"),
        ("127.0.0.2", [], {}, "127.0.0.2"),
        ("[::1]", [], {}, "[::1]"),
        ("0.0.0.0", [], {"LOCAL_WORLD_SIZE": "2"}, "127.0.0.1"),
        ("0.0.0.0", [], {}, None),
        ("[::]", [], {}, None),
    ],
)
def test_the_coordinator_listens_where_its_peers_call_and_never_everywhere(host, resolves_to, env, want, monkeypatch):
    def resolve(name, port, **_):
        found = resolves_to if name == host and resolves_to else [name]
        return [(socket.AF_INET6 if ":" in x else socket.AF_INET, socket.SOCK_STREAM, 6, "", (x, port)) for x in found]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "create_server", MagicMock())
    launch = find_launch(LaunchConfig(coordinator=f"{host}:29400"), {"RANK": "0", "WORLD_SIZE": "2"} | env)

    if want:
        assert _bind_address(launch) == f"{want}:29400"
    else:
        with pytest.raises(UserError, match=r"set launch\.coordinator=ADDRESS:29400"):
            _bind_address(launch)


def test_a_launcher_says_whether_there_is_only_one_host():
    mpi = [MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": size} for size in "21"]
    slurm = [SRUN | {"SLURM_STEP_NODELIST": nodes} for nodes in ("node7", "node[7-8]", "a,b")]

    found = [find_launch(LaunchConfig(coordinator="node7:1"), env).one_host for env in mpi + slurm]

    assert found == [True, False, True, False, False]


def test_processes_on_one_host_divide_the_gpus_that_they_both_see():
    four = list("0123")
    views = [["a", four], ["b", four], ["a", four], ["c", ["0"]], ["c", ["1"]], ["d", ["0"]], ["d", ["0"]]]
    views = [View(host, gpus, four, None) for host, gpus in views]
    assert [list(gpu_share(views, index)) for index in range(7)] == [[0, 1], [], [2, 3], [], [], [], []]


@pytest.mark.parametrize(
    ("said", "status", "requeued"),
    [
        ("stopped    by SIGUSR1 after step 7.", 128 + signal.SIGUSR1, True),
        ("stopped    before the first step. Nothing was saved.", 128 + signal.SIGUSR1, False),
        ("done", 0, False),
        ("", 2, False),
    ],
)
def test_the_batch_script_requeues_only_a_run_that_saved_before_its_time_limit(tmp_path, said, status, requeued):
    for name, body in {"srun": f"echo '{said}'; exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "77"}

    done = subprocess.run(["bash", Path(__file__).parents[2] / "configs/train.sbatch"], env=env, capture_output=True)

    assert (done.returncode, done.stdout) == (status, f"{said}\n".encode() + b"requeue 77\n" * requeued)
