"""The one place that builds a mesh."""

import jax
import jax.extend.backend
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxcp.errors import UserError
from jaxcp.runtime.flags import prepare_environment

AXES = ("dp", "cp", "tp")
MAX_EMULATED = 256  # each is a thread with its own copy of the weights


def make_mesh(*, dp: int | None = None, cp: int = 1, tp: int = 1) -> Mesh:
    """A mesh with the axes ("dp", "cp", "tp"). Where there is no accelerator, CPU devices are emulated.

    `dp` defaults to the accelerators left over, or to 1 on a CPU.
    """
    asked = f"mesh.dp={1 if dp is None else dp} × mesh.cp={cp} × mesh.tp={tp}"
    if min(1 if dp is None else dp, cp, tp) < 1:
        raise UserError(f"{asked} has an empty axis. Each size must be 1 or more.")
    needed = (dp or 1) * cp * tp
    prepare_environment(dp, cp * tp)
    devices = jax.devices()
    if devices[0].platform == "cpu":
        if needed > MAX_EMULATED:
            raise UserError(f"{asked} is {needed} devices. With no accelerator, at most {MAX_EMULATED} are emulated.")
        return arrange(_emulate(needed), dp or 1, cp, tp)
    if needed > len(devices):
        raise UserError(
            f"{asked} needs {needed} devices, and this machine has {len(devices)} ({devices[0].device_kind}). "
            "Make the mesh smaller, or set JAX_PLATFORMS=cpu to emulate it on the CPU."
        )
    return arrange(devices, dp or len(devices) // (cp * tp), cp, tp)


def arrange(devices: list[jax.Device], dp: int, cp: int, tp: int) -> Mesh:
    """Neighbouring devices share `tp`, then `cp`: those axes carry the most traffic."""
    grid = np.array(devices[: dp * cp * tp]).reshape(dp, cp, tp)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _emulate(count: int) -> list[jax.Device]:
    """JAX fixes its number of CPU devices when it starts, which in a notebook may be long ago. So it starts again."""
    if jax.device_count() < count:
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", count)
    return jax.devices()
