"""A GPU kernel has to prove itself on the device before a run uses it. This is what all kinds of kernel share."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax

from jaxcp.errors import UserError, one_line, printable

T = TypeVar("T")


class Trial(NamedTuple):
    """How a kernel fared. It is what JSON can hold, so that processes can compare theirs."""

    kernel: str
    unsupported_reason: str | None = None  # why it can't be used, in words that follow "the kernel"
    faulty: bool = False  # it should have worked here, and did not
    seconds: float | None = None  # None if it was not timed; infinite if it ran out of memory
    tiles: dict[str, int] | None = None  # of a Triton kernel, for `Launcher.with_tiles`


def is_described(device: jax.Device) -> bool:
    """A GPU that `plan` only describes can be compiled for, and runs nothing."""
    return device not in jax.devices()


def device_unsupported_reason(device: jax.Device, least: int) -> str | None:
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's are names, such as gfx942
    if device.platform == "gpu" and capability.isdigit() and int(capability) >= least:
        return None
    return f"needs an NVIDIA GPU of compute capability {least}.0 or more, and the device is {device.device_kind}"


def outside_jit(function: Callable[[], T]) -> T:
    """The caller may be inside `jax.jit` or under a mesh, and another thread is not."""
    with ThreadPoolExecutor(1) as apart:
        return apart.submit(function).result()


def check(kernel: str, errors: Callable[[], dict[str, float]], allowed: float) -> Trial:
    """`errors` gives the relative error of each result against the reference."""
    try:
        found = outside_jit(errors)
    except Exception as error:  # importing, lowering, compiling and launching each fail in ways of their own
        return could_not_run(kernel, error)
    if wrong := [f"{name} by {error:.2g}" for name, error in found.items() if not error <= allowed]:
        return Trial(kernel, f"differs from the reference in {', '.join(wrong)}, where {allowed} is allowed", True)
    return Trial(kernel)


def worst_of_variants(errors: Callable[[Any], dict[str, float]], kernel: object) -> dict[str, float]:
    """A kernel that takes large inputs in pieces has a twin, `in_small_pieces`, that does so with the check's."""
    twin = getattr(kernel, "in_small_pieces", None)
    return errors(kernel) | ({f"{name} in pieces": error for name, error in errors(twin).items()} if twin else {})


def could_not_run(kernel: str, error: Exception) -> Trial:
    if re.search("CUDA_ERROR_(ILLEGAL|MISALIGNED|LAUNCH_FAILED)", str(error)):  # nothing runs in this process after it
        remedy = "model.attention=triton" if kernel == "cudnn" else "model.attention=xla or model.layer_kernels=xla"
        raise UserError(f"A {kernel} kernel crashed the GPU in its check: {one_line(error)}. Set {remedy}.") from None
    return Trial(kernel, f"could not run ({type(error).__name__}: {one_line(error)})", faulty=True)


def agree(by_process: Sequence[Sequence[Trial]]) -> list[Trial]:
    """One verdict for all: a kernel must work on every process, the slowest sets its time, and the first its tiles."""
    worst: dict[str, Trial] = {}
    for trial in (Trial(*trial) for trials in by_process for trial in trials):
        both = worst.get(trial.kernel, trial), trial
        tiles = (trial.tiles or {}) | (both[0].tiles or {}) or None
        slower = max(both, key=lambda trial: (trial.unsupported_reason is not None, trial.seconds or 0))
        worst[trial.kernel] = slower._replace(tiles=tiles)
    return list(worst.values())


def fastest_first(trials: Sequence[Trial]) -> list[str]:
    """The kernels that can be used. Those with no time keep their order."""
    usable = (trial for trial in trials if trial.unsupported_reason is None)
    return [trial.kernel for trial in sorted(usable, key=lambda trial: trial.seconds or math.inf)]


def warn_of_losses(kind: str, trials: Sequence[Trial], taken: str) -> None:
    """Of a kernel that is faulty, and of all that left a GPU with plain XLA."""
    slower = ", which is exact but much slower" if taken == "xla" else ""
    for trial in trials:
        if (reason := trial.unsupported_reason) and (trial.faulty or slower):
            words = f"WARNING: the {trial.kernel} {kind} kernel {reason}. Using the {taken} kernel{slower}."
            print(printable(words), file=sys.stderr, flush=True)
