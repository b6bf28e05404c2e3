"""What jaxcp asks of XLA. A setting that the user made stays as it is."""

import os
import re
from typing import Any

import jax
from jax._src import distributed, xla_bridge  # the public ways to ask these would start the back end

from jaxcp.runtime.gpus import MEMORY_FRACTION
from jaxcp.runtime.host import host_capacity, visible_gpus
from jaxcp.runtime.memory import POOL_LIMIT, default_pool_limit

_WARN_SECONDS, _ABORT_SECONDS = 3600, 86400

# XLA aborts on a flag that it doesn't know, so each of these must exist in every supported JAX.
_AT_START = {
    # Emulated devices share a few cores, so one may reach a collective long after its peers. XLA aborts after 60 s.
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": _WARN_SECONDS,
    "xla_cpu_collective_call_terminate_timeout_seconds": _ABORT_SECONDS,
    # A GPU with one long document reaches a collective minutes after its `dp` peers. The first time, XLA allows 40 s.
    "xla_gpu_first_collective_call_warn_stuck_timeout_seconds": _WARN_SECONDS,
    "xla_gpu_first_collective_call_terminate_timeout_seconds": _ABORT_SECONDS,
    # It allows 30 s between GPUs at the start of a program, where each may first pin 100 GB of host memory.
    "xla_gpu_executable_warn_stuck_timeout": _WARN_SECONDS,
    "xla_gpu_executable_terminate_timeout": _ABORT_SECONDS,
}
# Each process compiles every program for itself, and all must schedule its collectives alike. Processes that time XLA's
# kernels alone may choose different ones, and then deadlock. One that shares the timing waits a day for a peer that has
# failed, that found the program in its cache, or that doesn't compile it at all. So on several, nothing is timed.
_UNTUNED = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_shard_autotuning": "false",
    "xla_gpu_enable_triton_gemm": "false",  # untimed, XLA takes the first tiles that compile; cuBLAS picks by the shape
}
_GPU_STEP = {
    "xla_gpu_enable_latency_hiding_scheduler": True,  # or XLA waits for each transfer right after it starts it
    # They still run one after another on one stream, but a gather of weights can then wait beside the ring's transfer.
    "xla_gpu_experimental_parallel_collective_overlap_limit": 32,
    # The scheduler stops overlapping when it nears this percentage of what 80% of the GPU leaves beside the weights.
    "xla_gpu_memory_limit_slop_factor": 120,
    # Merged into one product, the projections of queries, keys and values could not hide each other's exchanges.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Joined with a later one, the sum of a weight's gradient would start when no product is left to hide it.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**20,
    "xla_disable_hlo_passes": "rematerialization",  # it takes offloaded memory for the GPU's, and recomputes in vain
}

_too_late: set[str] = set()  # XLA reads its flags once in a process


def prepare_environment(dp: int | None, per_replica: int) -> None:
    """XLA reads these when JAX first starts, which is before the number of GPUs can be asked of it."""
    untuned = distributed.global_state.num_processes > 1 and not _asked_to_tune()
    ours = [f"--{flag}={value}" for flag, value in _unset(_AT_START | (_UNTUNED if untuned else {})).items()]
    os.environ["XLA_FLAGS"] = " ".join([_flags(), *ours]).strip()
    if xla_bridge.backends_are_initialized():
        _too_late.update(ours)
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses both at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
    visible = len(visible_gpus()) or 1
    limit_pinned_memory(min(dp * per_replica, visible) if dp else visible)


def limit_pinned_memory(gpus_on_host: int) -> None:
    """XLA's own limit for each GPU is 64 GiB: less than a million tokens offload, and more than a small host has."""
    os.environ.setdefault(POOL_LIMIT, str(default_pool_limit(host_capacity(), gpus_on_host) // 2**30))


def unread_gpu_flags() -> list[str]:
    """Those that XLA has missed, because something else started JAX before jaxcp could set them."""
    return sorted(flag for flag in _too_late if flag.startswith("--xla_gpu"))


def shares_autotuning() -> bool:
    """Whether several processes would wait for each other's timings, as they do by XLA's default."""
    off = re.findall(r"--xla_gpu_(?:shard_autotuning|autotune_level)=(?:false|0)\b", _flags(), re.IGNORECASE)
    return _too_late.issuperset(off)


def _asked_to_tune() -> bool:
    return bool(re.search(r"--xla_gpu_(autotune_level=[1-9]|shard_autotuning(=true|=1)?(\s|$))", _flags(), re.I))


def step_options(device: jax.Device, tune: bool) -> dict[str, Any]:
    """Compiler options of the training step. Unlike flags, they work after JAX has started.

    XLA tunes its kernels on operands of full size, so a step that may not fit can be compiled only without `tune`.
    """
    if device.platform != "gpu":
        return {}
    return _unset(_GPU_STEP) | ({} if tune or device not in jax.devices() else {"xla_gpu_autotune_level": 0})


def _unset(flags: dict[str, Any]) -> dict[str, Any]:
    return {flag: value for flag, value in flags.items() if flag not in _flags()}


def _flags() -> str:
    return os.environ.get("XLA_FLAGS", "")
