"""How much memory there is, how much a compiled program needs, and how much was used."""

import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import psutil
from jax.sharding import Mesh

OFFLOAD_FRACTION = 0.85  # of the host's memory that offloaded activations may pin

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Need:
    """Bytes for each device of a compiled program."""

    device: int
    host: int

    @classmethod
    def of(cls, program: jax.stages.Compiled) -> "Need":
        sizes = program.memory_analysis()
        assert sizes is not None, "the CPU and GPU compilers both report their buffers"
        new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return cls(sizes.argument_size_in_bytes + new_outputs + sizes.temp_size_in_bytes, sizes.host_temp_size_in_bytes)

    def shortfall(self, capacity: int | None, host_memory: int | None, devices_on_host: int) -> str | None:
        """Why it doesn't fit; None if it does, as far as the sizes are known."""
        if capacity is not None and self.device > capacity:
            return f"needs {gigabytes(self.device)} on each device, which has {gigabytes(capacity)}"
        if host_memory is not None and (size := self.host * devices_on_host) > (
            spare := OFFLOAD_FRACTION * host_memory
        ):
            return f"offloads {gigabytes(size)} to the host, which can spare {gigabytes(spare)}"
        return None


def host_capacity() -> int:
    """The machine's memory, or the container's where that is less."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else sys.maxsize)


def device_capacity(mesh: Mesh) -> int | None:
    """What JAX may use on each device; None under an allocator that doesn't say. Emulated ones share the host's."""
    if mesh.local_devices[0].platform == "cpu":
        return host_capacity() // mesh.size
    return (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")


def peak_memory(mesh: Mesh) -> int | None:
    """The most so far on any one accelerator; on a CPU, that of the whole process."""
    if mesh.local_devices[0].platform == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(
        (stats["peak_bytes_in_use"] for device in mesh.local_devices if (stats := device.memory_stats())), default=None
    )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"
