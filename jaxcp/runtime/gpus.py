"""GPUs by name: their data-sheet figures, and devices to compile for where there is none to run on."""

from dataclasses import dataclass
from importlib.metadata import distributions

import jax
import jaxlib
from jax.experimental import topologies
from jax.sharding import Mesh

from jaxcp.errors import UserError, one_line

MEMORY_FRACTION = 0.92  # of a GPU that JAX may take. NCCL and the CUDA context need the rest
PER_HOST = 8


@dataclass(frozen=True)
class Gpu:
    kind: str  # as CUDA names it
    capability: int
    memory: int
    bandwidth: float
    multiprocessors: int
    gigahertz: float
    shared_kib: int  # on each multiprocessor
    l2_mib: int
    peak_flops: dict[str, float]  # dense; float32 is without TF32

    def description(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        limits = {
            "cuda_compute_capability": f"{{ major: {self.capability} }}",
            "device_memory_size": self.memory,
            "memory_bandwidth": int(self.bandwidth),
            "l2_cache_size": self.l2_mib * 2**20,
            "core_count": self.multiprocessors,
            "clock_rate_ghz": self.gigahertz,
            "fpus_per_core": 64 if self.capability == 8 else 128,
            "shared_memory_per_core": self.shared_kib * 2**10,
            "shared_memory_per_block_optin": (self.shared_kib - 1) * 2**10,
            "shared_memory_per_block": 48 * 2**10,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "threads_per_core_limit": 2048,
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
        }
        info = " ".join(f"{key}: {value}" for key, value in limits.items())
        cudnn = "dnn_version_info { major: 9 minor: 10 }"
        return f'platform_name: "CUDA" device_description_str: "{self.kind}" {cudnn} gpu_device_info {{ {info} }}'


_HOPPER = {"bfloat16": 989e12, "float32": 67e12}
GPUS = {
    "a100": Gpu(
        "NVIDIA A100-SXM4-80GB", 8, 79 * 2**30, 2.039e12, 108, 1.41, 164, 40, {"bfloat16": 312e12, "float32": 19.5e12}
    ),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 79 * 2**30, 3.35e12, 132, 1.98, 228, 50, _HOPPER),
    "h200": Gpu("NVIDIA H200", 9, 139 * 2**30, 4.8e12, 132, 1.98, 228, 50, _HOPPER),
    "b200": Gpu("NVIDIA B200", 10, 178 * 2**30, 7.7e12, 148, 1.965, 228, 126, {"bfloat16": 2250e12, "float32": 75e12}),
}


def peak_flops(mesh: Mesh, dtype: str) -> float | None:
    """Of all the mesh's devices; None where it isn't known. Other boards with the same chips have other peaks."""
    kind = mesh.devices.flat[0].device_kind
    return next((gpu.peak_flops[dtype] * mesh.size for gpu in GPUS.values() if gpu.kind == kind), None)


def nearest_gpu(device: jax.Device) -> Gpu | None:
    """The data sheet of this board, or of another with the same chip. None for a CPU, or a GPU with no NVLink."""
    capability = str(device.compute_capability).replace("10.3", "10.0") if device.platform == "gpu" else None
    same_chip = [gpu for gpu in GPUS.values() if capability == f"{gpu.capability}.0"]
    return next((gpu for gpu in same_chip if gpu.kind == device.device_kind), next(iter(same_chip), None))


def described_devices(gpu: Gpu, count: int) -> list[jax.Device]:
    """Devices that programs can be compiled for, and not run on."""
    advice = (
        f"Compiling for a GPU needs ptxas and JAX's CUDA plugin, at version {jaxlib.__version__}: "
        "install jaxcp with its extra `plan` or `cuda13`."
    )
    plugins = (package for major in (12, 13) for package in distributions(name=f"jax-cuda{major}-plugin"))
    if jaxlib.__version__ not in {package.version for package in plugins}:
        raise UserError(advice)
    hosts = -(-count // PER_HOST)
    try:
        shape = f"1x{hosts}x{min(count, PER_HOST)}"
        return topologies.get_topology_desc("", "cuda", target_config=gpu.description(), topology=shape).devices[:count]
    except RuntimeError as error:
        raise UserError(f"{advice} JAX said: {one_line(error)}") from None
