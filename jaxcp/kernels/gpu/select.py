"""Whether a Triton kernel can be used on a device, and with which tiles."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxcp.errors import UserError
from jaxcp.kernels.attention.reference import TOLERANCE
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.gpu.tuning import Workload, fastest_tiles
from jaxcp.kernels.trial import (
    Trial,
    check,
    could_not_run,
    device_unsupported_reason,
    is_described,
    outside_jit,
    worst_of_variants,
)


class Candidate(NamedTuple):
    """A Triton kernel for one kind of layer."""

    build: Callable[[Launcher], Any]  # imports Triton, which is slow, and of no use on a CPU
    unsupported_reason: Callable[[Any], str | None]  # why the kernel can't serve this layer
    workload: Workload  # on which its tiles are chosen
    errors: Callable[[Any], dict[str, float]]  # against a reference, on a small input
    dtype: str


def try_triton(candidate: Candidate, device: jax.Device, cache: Path) -> Trial:
    """It is tuned first, so that the check is of the tiles that will run."""
    if why := _unusable(device, candidate.dtype) or candidate.unsupported_reason(candidate.build(launcher_for(device))):
        return Trial("triton", why)
    if is_described(device) or device.platform == "cpu":
        return Trial("triton")
    build, launcher, conditions = candidate.build, launcher_for(device), device.client.platform_version
    try:
        tiles = outside_jit(
            partial(fastest_tiles, build, launcher, candidate.workload, cache, device.device_kind, conditions)
        )
    except Exception as error:  # lowering, compiling and launching each fail in ways of their own
        return could_not_run("triton", error)
    errors = partial(worst_of_variants, candidate.errors, build(launcher.with_tiles(tiles)))
    return check("triton", errors, TOLERANCE[candidate.dtype])._replace(tiles=tiles)


def launcher_for(device: jax.Device, trial: Trial | None = None) -> Launcher:
    if device.platform == "cpu":
        return Launcher(interpret=True)
    return Launcher(int(device.compute_capability.replace(".", ""))).with_tiles((trial and trial.tiles) or {})


def _unusable(device: jax.Device, dtype: str) -> str | None:
    if device.platform == "cpu" and _interprets():
        return "is interpreted here, and Triton's interpreter gets bfloat16 wrong" if dtype == "bfloat16" else None
    if why := device_unsupported_reason(device, 8):
        return why
    if find_spec("jax_triton") is None:
        python = "" if sys.version_info >= (3, 12) else ", under Python 3.12 or later"
        raise UserError(
            f"jaxcp's GPU kernels need jax-triton. Install jaxcp with its extra `cuda13`, `cuda12` or `plan`{python}."
        )
    if _interprets():
        raise UserError("TRITON_INTERPRET is set, so Triton compiles nothing for a GPU. Unset it.")
    return None


def _interprets() -> bool:
    if find_spec("triton") is None:
        return False
    import triton

    return triton.knobs.runtime.interpret
