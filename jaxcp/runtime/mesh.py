"""The one place that builds a mesh."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
from jax._src import distributed, xla_bridge  # the public ways to ask these would start the back end
from jax.sharding import AxisType, Mesh, PartitionSpec

from jaxcp.errors import UserError
from jaxcp.runtime.backend import start_devices
from jaxcp.runtime.flags import prepare_environment

AXES = ("dp", "cp", "tp")
MAX_EMULATED = 256  # each is a thread with its own copy of the weights


def make_mesh(*, dp: int | None = None, cp: int = 1, tp: int = 1) -> Mesh:
    """A mesh with the axes ("dp", "cp", "tp"). Where there is no accelerator, CPU devices are emulated.

    `dp` defaults to the accelerators left over. On a CPU it defaults to 1, or to the processes left over.
    """
    asked = f"mesh.dp={1 if dp is None else dp} × mesh.cp={cp} × mesh.tp={tp}"
    if min(1 if dp is None else dp, cp, tp) < 1:
        raise UserError(f"{asked} has an empty axis. Each size must be 1 or more.")
    processes = distributed.global_state.num_processes
    emulated = dp or max(processes // (cp * tp), 1)
    prepare_environment(dp, cp * tp)
    if processes > 1 and not xla_bridge.backends_are_initialized():  # they can't start again, as one process can
        jax.config.update("jax_num_cpu_devices", -(-min(emulated * cp * tp, MAX_EMULATED) // processes))
    devices = start_devices()
    on_cpu = devices[0].platform == "cpu"
    dp = emulated if on_cpu else dp or max(len(devices) // (cp * tp), 1)
    needed = dp * cp * tp
    if on_cpu and needed > MAX_EMULATED:
        raise UserError(f"{asked} is {needed} devices. With no accelerator, at most {MAX_EMULATED} are emulated.")
    if processes > 1 and needed != len(devices):
        want = f"a multiple of the {processes} processes" if on_cpu else f"all {len(devices)} of the processes' devices"
        raise UserError(f"{asked} is {needed} devices. It must be {want}.")
    if not on_cpu and needed > len(devices):
        raise UserError(
            f"{asked} needs {needed} devices, and this machine has {len(devices)} ({devices[0].device_kind}). "
            "Make the mesh smaller, or set JAX_PLATFORMS=cpu to emulate it on the CPU."
        )
    if on_cpu and processes > 1:
        _compile_alike()
    return arrange(_emulate(needed) if on_cpu else devices, dp, cp, tp)


def arrange(devices: Sequence[jax.Device], dp: int, cp: int, tp: int) -> Mesh:
    """Neighbouring devices share `tp`, then `cp`: those axes carry the most traffic."""
    grid = np.array(by_nearness(devices)[: dp * cp * tp]).reshape(dp, cp, tp)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def by_nearness(devices: Sequence[jax.Device]) -> list[jax.Device]:
    """A launcher may assign processes to the hosts in turn. JAX gives GPUs with fast links the same `slice_index`."""
    return sorted(devices, key=lambda device: (getattr(device, "slice_index", 0), device.process_index, device.id))


def any_device(mesh: Mesh) -> jax.Device:
    """One that stands for them all: they are of one kind."""
    return mesh.devices.flat[0]


def connect(mesh: Mesh) -> None:
    """Open the links of every group of axes now. Between CPUs, a link fails if a process comes to it 30 s late."""

    def everywhere() -> jax.Array:
        groups = (axes for size in (1, 2, 3) for axes in itertools.combinations(AXES, size))
        return jnp.stack([jax.lax.psum(jax.lax.axis_index(AXES), axes) for axes in groups])

    if mesh.is_multi_process and any_device(mesh).platform == "cpu":
        sums = jax.shard_map(everywhere, mesh=mesh, in_specs=(), out_specs=PartitionSpec(AXES), check_vma=False)
        with _without_output():  # Gloo announces every link, on every process
            jax.jit(sums)().block_until_ready()


def _compile_alike() -> None:
    """From jax 0.12.1 on, CPU processes wait for each other for ever unless their programs are the same to the letter.

    Gloo's messages are tagged with the program's fingerprint, which covers the Python frames that it was traced in.
    Those differ where process 0 takes a path of its own, or where it alone finds the program in the cache.
    """
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)  # or it may give a program with frames


@contextmanager
def _without_output() -> Iterator[None]:
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _emulate(count: int) -> list[jax.Device]:
    """JAX fixes its number of CPU devices when it starts, which in a notebook may be long ago. So it starts again."""
    if jax.device_count() < count:
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", count)
    return jax.devices()
