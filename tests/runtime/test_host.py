"""Machines are stood in for by folders with the files that Linux would show."""

import logging
import os
from types import SimpleNamespace

import jax
import psutil
import pytest
from jax._src import xla_bridge

from jaxcp import UserError
from jaxcp.runtime import backend, host
from jaxcp.runtime.joining import share_hosts
from jaxcp.runtime.memory import POOL_LIMIT, HostNeed, default_pool_limit

GIB = 2**30
V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "39 36 0:35 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n40 36 0:36 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"  # noqa: E501


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000 * GIB))
    monkeypatch.setattr(os, "environ", {})

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
            (tmp_path / name).chmod(0o666)

    return write


@pytest.fixture
def four_gpus(machine):
    machine({f"dev/nvidia{name}": "" for name in ("0", "1", "2", "3", "ctl", "-uvm")})


@pytest.mark.parametrize(
    ("groups", "mounts", "limits", "want"),
    [
        ("0::/job/step/task\n", V2, {"job/step/task/memory.max": "max", "job/memory.max": 300 * GIB}, 300),
        ("0::/job/step\n", V2, {"job/step/memory.max": 200 * GIB, "job/memory.max": 300 * GIB}, 200),
        ("0::/\n", V2, {"memory.max": 64 * GIB}, 64),
        ("0::/mine\n", V2, {"other/memory.max": GIB}, 1000),
        ("4:memory:/job/step\n3:cpuset:/\n0::/\n", V1.format("/"), {"memory/job/memory.limit_in_bytes": 90 * GIB}, 90),
        ("4:memory:/docker/1f\n", V1.format("/docker/1f"), {"memory/memory.limit_in_bytes": 8 * GIB}, 8),
        ("4:memory:/\n", V1.format("/"), {"memory/memory.limit_in_bytes": 2**63 - 4096}, 1000),
    ],
)
def test_the_host_has_the_least_that_any_cgroup_above_the_process_allows(machine, groups, mounts, limits, want):
    assert host.host_capacity() == 1000 * GIB
    machine({"proc/self/cgroup": groups, "proc/self/mountinfo": mounts})
    machine({f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()})

    assert host.host_capacity() == want * GIB


def qwen3_8b(offloaded_gb, host_gb, limit=None):
    """On eight GPUs, with its weights sharded over them."""
    counts = [151936 * 4096] * 2 + [36 * 4096 * width for width in (12288, 12288, 12288, 4096, 4096, 1024, 1024)]
    weights = tuple((4 * count, count // 2) for count in counts)
    limit = limit or default_pool_limit(host_gb * 10**9, 8)
    return HostNeed(host_gb * 10**9, 8, limit, offloaded_gb * 10**9 // 8, weights)


def test_pools_round_up_to_a_power_of_two_until_their_limit_stops_them():
    assert [qwen3_8b(size, 1000).pinned // (8 * GIB) for size in (0, 270, 280, 775)] == [0, 32, 64, 98]


def test_a_host_that_offloading_fills_takes_a_checkpoint_in_pieces_or_is_refused():
    roomy, tight = qwen3_8b(310, 1000), qwen3_8b(775, 1000)

    assert roomy.whole_copy < roomy.spare
    assert tight.shortfall() is None and tight.copy_in_pieces < tight.spare < tight.whole_copy
    assert "offloads 845.00 GB" in qwen3_8b(845, 1000).shortfall()
    assert "to write a checkpoint" in qwen3_8b(100, 128).shortfall()
    assert "1,099.51 GB of pinned" in qwen3_8b(600, 1000, limit=200 * GIB).shortfall()  # a limit of the user's own


@pytest.mark.parametrize(
    ("named", "count"), [(None, 4), ("", 0), ("-1", 0), ("NoDevFiles", 0), ("2, 0", 2), ("1,-1,2", 1), ("GPU-8f,3", 2)]
)
def test_gpus_are_counted_as_cuda_counts_them(four_gpus, named, count):
    os.environ.update({} if named is None else {"CUDA_VISIBLE_DEVICES": named})
    assert len(host.visible_gpus()) == count


def test_gpus_of_other_jobs_are_not_this_ones(four_gpus, monkeypatch):
    monkeypatch.setattr(os, "access", lambda file, _: file.name == "nvidia2")
    assert host.visible_gpus() == ["nvidia2"]


@pytest.fixture
def any_platform():
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", "cpu")


def test_gpus_that_failed_to_start_are_an_error_that_names_the_cause(four_gpus, any_platform, monkeypatch, caplog):
    cpus = jax.devices()

    def fall_back():
        xla_bridge.logger.error("plugin", exc_info=RuntimeError("cuInit(0) failed: CUDA_ERROR_SYSTEM_NOT_READY"))
        return cpus

    monkeypatch.setattr(jax, "devices", fall_back)
    with pytest.raises(UserError, match=r"has NVIDIA GPUs.*CUDA_ERROR_SYSTEM_NOT_READY.*JAX_PLATFORMS=cpu"):
        backend.start_devices()
    assert not caplog.records

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert backend.start_devices() == cpus
    assert [record.levelno for record in caplog.records] == [logging.ERROR]
    del os.environ["CUDA_VISIBLE_DEVICES"]
    jax.config.update("jax_platforms", "cpu")
    assert backend.start_devices() == cpus


def test_a_back_end_that_raises_is_the_users_error_too(monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend 'cuda': out of memory")

    monkeypatch.setattr(jax, "devices", fail)
    with pytest.raises(UserError, match="out of memory"):
        backend.start_devices()


@pytest.mark.parametrize(
    ("env", "own", "warned"),
    [
        ({"SLURM_GPUS_PER_TASK": "h100:2", "CUDA_VISIBLE_DEVICES": "0,1"}, [], True),
        ({"SLURM_GPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, ["2,3"], False),  # with --gpu-bind=none
        ({}, ["2,3"], False),
    ],
)
def test_two_tasks_on_a_host_share_its_gpus_and_memory(four_gpus, monkeypatch, env, own, warned):
    os.environ.update(env | {"SLURM_PROCID": "1"})
    chosen = []
    monkeypatch.setattr(jax.config, "update", lambda _, value: chosen.append(value))

    def gather(view):
        return [view._replace(task=view.task and "0"), view, view._replace(host="elsewhere")]

    share_hosts(cluster := SimpleNamespace(index=1, gather=gather, warnings=[]), divide=True)

    assert (chosen, cluster.neighbours, os.environ[POOL_LIMIT]) == (own, [0, 1], "212")
    assert ["--gpus-per-node" in warning for warning in cluster.warnings] == [True] * warned
