import os

import pytest
from jax._src import distributed

from jaxcp.runtime import flags

UNTUNED = {"--xla_gpu_autotune_level=0", "--xla_gpu_shard_autotuning=false", "--xla_gpu_enable_triton_gemm=false"}


@pytest.fixture
def prepare(monkeypatch):
    """Returns the flags that concern tuning."""

    def with_flags(given, processes, started=False):
        monkeypatch.setattr(os, "environ", os.environ | {"XLA_FLAGS": given})
        monkeypatch.setattr(flags, "_too_late", set())
        monkeypatch.setattr(flags.xla_bridge, "backends_are_initialized", lambda: started)
        monkeypatch.setattr(distributed.global_state, "num_processes", processes)
        flags.prepare_environment(None, 1)
        return {flag for flag in os.environ["XLA_FLAGS"].split() if "autotun" in flag or "gemm" in flag}

    return with_flags


@pytest.mark.parametrize("given", ["", "--xla_gpu_shard_autotuning=false", "--xla_gpu_autotune_level=0"])
def test_several_processes_time_none_of_xlas_kernels(prepare, given):
    assert prepare(given, processes=2) == UNTUNED and not flags.shares_autotuning()


def test_one_process_tunes(prepare):
    assert prepare("", processes=1) == set()


@pytest.mark.parametrize("given", ["--xla_gpu_autotune_level=4", "--xla_gpu_shard_autotuning=true"])
def test_processes_that_are_asked_to_tune_share_the_results(prepare, given):
    assert prepare(given, processes=2) == {given} and flags.shares_autotuning()


def test_flags_that_come_too_late_leave_xla_sharing_its_tuning(prepare):
    prepare("", processes=2, started=True)

    assert flags.shares_autotuning() and UNTUNED.issubset(flags.unread_gpu_flags())
