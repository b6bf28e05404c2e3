"""What jaxcp asks of XLA. A setting that the user made stays as it is."""

import glob
import math
import os
from typing import Any

import jax

from jaxcp.runtime.gpus import MEMORY_FRACTION
from jaxcp.runtime.memory import OFFLOAD_FRACTION, host_capacity

# Emulated devices share a few cores, so one may reach a collective long after its peers. XLA would abort after 60 s.
_AT_START = {
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 3600,
    "xla_cpu_collective_call_terminate_timeout_seconds": 86400,
}
_GPU_FILES = "/dev/nvidia[0-9]*"
_GPU_STEP = {
    "xla_gpu_enable_latency_hiding_scheduler": True,  # or XLA waits for each transfer right after it starts it
    "xla_disable_hlo_passes": "rematerialization",  # it takes offloaded memory for the GPU's, and recomputes in vain
}


def prepare_environment(dp: int | None, per_replica: int) -> None:
    """XLA reads these when JAX first starts, which is before the number of GPUs can be asked of it."""
    ours = [f"--{flag}={value}" for flag, value in _unset(_AT_START).items()]
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *ours]).strip()
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses both at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
    # Each GPU has its own pool of pinned host memory, which grows to a power of 2 unless this limit stops it. XLA's own
    # limit is 64 GiB, less than a million tokens offload; with none, eight pools would outgrow the host.
    present = len(glob.glob(_GPU_FILES)) or 1
    gpus = min(dp * per_replica, present) if dp else present
    share = math.ceil(OFFLOAD_FRACTION * host_capacity() / gpus / 2**30)
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(share))


def visible_gpus() -> list[str]:
    """Names of the NVIDIA GPUs that this process may use, found without starting JAX."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return sorted(glob.glob(_GPU_FILES)) if named is None else [name for name in named.split(",") if name]


def step_options(device: jax.Device, tune: bool) -> dict[str, Any]:
    """Compiler options of the training step. Unlike flags, they work after JAX has started.

    XLA tunes its kernels on operands of full size, so a step that may not fit can be compiled only without `tune`.
    """
    if device.platform != "gpu":
        return {}
    return _unset(_GPU_STEP) | ({} if tune or device not in jax.devices() else {"xla_gpu_autotune_level": 0})


def _unset(flags: dict[str, Any]) -> dict[str, Any]:
    return {flag: value for flag, value in flags.items() if flag not in os.environ.get("XLA_FLAGS", "")}
