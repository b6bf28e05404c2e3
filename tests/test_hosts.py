"""Two real processes on the loopback address."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from jaxcp.train import main, train
from tests.images import chat, save_seeing_model
from tests.support import (
    assert_same_steps,
    free_port,
    load_reference_model,
    logged,
    random_documents,
    reference_loss,
    tiny_config,
    write_jsonl,
)

HELD_OUT = random_documents([30, 4, 17, 32, 9, 21, 26], seed=1)  # the last batch is short, as an epoch's is
BLIND = "data.train=absent.jsonl data.eval=absent.jsonl"


@pytest.fixture
def config(tmp_path):
    documents = random_documents([32, 5, 30, 17, 2, 28, 9, 21, 31, 14, 25])
    config = tiny_config(tmp_path, documents, global_batch_size=4, max_steps=10**6, lr_scheduler_type="constant")
    config["data"] |= {"shuffle": True, "packing": False, "eval": write_jsonl(tmp_path / "eval.jsonl", HELD_OUT)}
    (tmp_path / "run.yaml").write_text(json.dumps(config, default=str))
    return tmp_path / "run.yaml"


def variables(launcher, rank, port):
    coordinator = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}"}
    return {
        "slurm": coordinator | {"SLURM_PROCID": rank, "SLURM_NTASKS": 2},
        "mpi": coordinator | {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2},
        "torchrun": {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port - 1},
    }[launcher]


@contextmanager
def pair(config, both, second="", launcher="slurm"):
    """Each process's output is in the file `log` of it."""
    port = free_port()
    processes = []
    try:
        for rank, own in enumerate(("", second)):
            env = os.environ | {name: str(value) for name, value in variables(launcher, rank, port).items()}
            command = [sys.executable, "-m", "jaxcp.train", config, *both.split(), *own.split()]
            with config.with_name(f"{rank}.log").open("w") as log:
                processes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            processes[-1].log = config.with_name(f"{rank}.log")
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def statuses(processes):
    return [process.wait(240) for process in processes]


def wait_for_step(processes, step):
    while f"step {step:>7}/" not in processes[0].log.read_text():
        assert [process.poll() for process in processes] == [None, None], processes[0].log.read_text()
        time.sleep(0.01)


def test_a_run_is_stopped_loses_a_peer_and_ends_on_other_meshes_as_if_unbroken(config, tmp_path, capsys):
    run = tmp_path / "run"
    with pair(config, "mesh.dp=2 mesh.cp=2 mesh.fsdp=cp") as processes:
        wait_for_step(processes, 4)
        processes[1].send_signal(signal.SIGSTOP)  # or on a busy machine the run would get hundreds of steps further
        assert main([str(config)]) == 2 and "Another run" in capsys.readouterr().err
        processes[1].send_signal(signal.SIGUSR1)  # one that hears it stops both
        processes[1].send_signal(signal.SIGCONT)
        assert statuses(processes) == [128 + signal.SIGUSR1] * 2
    assert processes[1].log.read_text() == "" and "Gloo" not in processes[0].log.read_text()
    kept, stopped_at = (run / "metrics.jsonl").read_bytes(), logged(run)[-1]["step"]
    assert [path.name for path in run.glob("checkpoint-*")] == [f"checkpoint-{stopped_at}"]

    with pair(config, "mesh.dp=2 mesh.cp=2 data.dispatch=true", BLIND, "torchrun") as processes:
        wait_for_step(processes, stopped_at + 3)
        processes[1].kill()
        assert processes[0].wait(120) != 0
    assert_same_steps(logged(run)[: stopped_at + 3], unbroken(config, stopped_at + 6)[: stopped_at + 3])

    ending = f"mesh.cp=2 mesh.tp=2 mesh.fsdp=true data.dispatch=true train.max_steps={stopped_at + 6}"
    with pair(config, ending, BLIND, "mpi") as processes:
        assert statuses(processes) == [0, 0], processes[0].log.read_text()
    assert (run / "metrics.jsonl").read_bytes().startswith(kept)
    assert_same_steps(logged(run), logged(tmp_path / "unbroken"))
    want = reference_loss(load_reference_model(run / "model"), HELD_OUT).item()
    assert [line["eval_loss"] for line in logged(run, "eval_loss")] == [pytest.approx(want, rel=1e-5)]


@pytest.mark.parametrize(
    ("both", "second"), [("mesh.cp=2", ""), ("mesh.dp=2 data.dispatch=true", "data.train=absent.jsonl")]
)
def test_two_processes_share_images(both, second, tmp_path):
    records = [chat(tmp_path, (20, 13), (9, 30)), chat(tmp_path, (40, 24)), chat(tmp_path, (12, 12))]
    model, config = save_seeing_model(tmp_path / "model", "idefics3"), tmp_path / "run.yaml"
    config.write_text(json.dumps(tiny_config(tmp_path, records, 256, model, max_steps=2), default=str))

    with pair(config, both, second) as processes:
        assert statuses(processes) == [0, 0], processes[0].log.read_text()

    assert_same_steps(logged(tmp_path / "run"), unbroken(config, 2))


def unbroken(config, steps):
    return logged(train(config, f"output_dir={config.parent / 'unbroken'}", f"train.max_steps={steps}").output_dir)


@pytest.mark.parametrize(
    ("both", "second", "words"),
    [
        ("", "train.seed=1", "train.seed is 42 on process 0 and 1 on process 1"),
        ("data.dispatch=true data.seq_len=8 data.overlong=error", BLIND, "train.jsonl, line 1"),
    ],
)
def test_a_mistake_on_one_process_ends_both_with_status_2(config, tmp_path, both, second, words):
    with pair(config, both, second) as processes:
        assert statuses(processes) == [2, 2]
    for process in processes:
        (message,) = process.log.read_text().splitlines()
        assert words in message
    assert not (tmp_path / "run").exists()
