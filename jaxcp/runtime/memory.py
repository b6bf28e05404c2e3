"""How much memory there is, how much a compiled program needs, and how much was used."""

import resource
import sys
from dataclasses import dataclass

import jax
import psutil
from jax.sharding import Mesh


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


def host_capacity() -> int:
    return psutil.virtual_memory().total


def device_capacity(mesh: Mesh) -> int:
    """What JAX may use on each device. Emulated devices share the host's memory."""
    stats = mesh.local_devices[0].memory_stats()
    return stats["bytes_limit"] if stats else host_capacity() // mesh.size


def peak_memory(mesh: Mesh) -> int:
    """The most so far on any one accelerator; on a CPU, that of the whole process."""
    if stats := [stats for device in mesh.local_devices if (stats := device.memory_stats())]:
        return max(device["peak_bytes_in_use"] for device in stats)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"
