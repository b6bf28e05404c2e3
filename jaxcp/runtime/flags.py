"""What jaxcp asks of XLA. A setting that the user made stays as it is."""

import os
from typing import Any

from jax.sharding import Mesh

from jaxcp.runtime.gpus import MEMORY_FRACTION
from jaxcp.runtime.memory import host_capacity

# Emulated devices share a few cores, so one may reach a collective long after its peers. XLA would abort after 60 s.
_AT_START = {
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 3600,
    "xla_cpu_collective_call_terminate_timeout_seconds": 86400,
}
_GPU_STEP = {
    "xla_gpu_enable_latency_hiding_scheduler": True,  # or XLA waits for each transfer right after it starts it
    "xla_disable_hlo_passes": "rematerialization",  # it takes offloaded memory for the GPU's, and recomputes in vain
}


def prepare_environment() -> None:
    """XLA reads these when JAX first starts."""
    ours = [f"--{flag}={value}" for flag, value in _unset(_AT_START).items()]
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *ours]).strip()
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses both at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
    # XLA's own limit on pinned host memory is 64 GB, less than a million tokens offload.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(host_capacity() // 2**30))


def step_options(mesh: Mesh) -> dict[str, Any]:
    """Compiler options of the training step. Unlike flags, they work after JAX has started."""
    return _unset(_GPU_STEP) if mesh.devices.flat[0].platform == "gpu" else {}


def _unset(flags: dict[str, Any]) -> dict[str, Any]:
    return {flag: value for flag, value in flags.items() if flag not in os.environ.get("XLA_FLAGS", "")}
