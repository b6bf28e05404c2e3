"""Which kernels run. On a GPU, each candidate is tuned and then checked, and of attention's the fastest wins.

Trying and choosing are two steps, so that processes can agree on their trials in between.
"""

import math
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import jax

from jaxcp.errors import UserError, brief
from jaxcp.kernels.attention.interface import Kernel, Problem
from jaxcp.kernels.attention.workload import attention_workload
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.experts.xla import XlaExperts
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.gpu.tuning import cached, fastest_tiles
from jaxcp.kernels.recurrence.xla import XlaRecurrence
from jaxcp.kernels.sparse.xla import XlaSparse
from jaxcp.kernels.trial import (
    Trial,
    check,
    could_not_run,
    device_unsupported_reason,
    fastest_first,
    is_described,
    outside_jit,
    warn_of_losses,
    worst_of_variants,
)
from jaxcp.kernels.workload import TOLERANCE, Workload

NAMES = ("auto", "xla", "triton", "cudnn")
NOT_COMPILED = "can be compiled only on a real GPU"

# They are imported on first use, since importing Triton is slow, and of no use on a CPU.
_TRITON = {
    "attention": "jaxcp.kernels.attention.triton:TritonKernel",
    "experts": "jaxcp.kernels.experts.triton:TritonExperts",
    "recurrence": "jaxcp.kernels.recurrence.triton:TritonRecurrence",
    "sparse": "jaxcp.kernels.sparse.triton:TritonSparse",
}


def is_fused(name: str, device: jax.Device) -> bool:
    """Whether this value of `model.attention` or `model.layer_kernels` has any kernel to try."""
    return name != "xla" and (name != "auto" or device.platform != "cpu")


def try_triton(workload: Workload, device: jax.Device, cache: Path) -> Trial:
    """It is tuned first, so that the check is of the tiles that will run.

    Plain XLA is not timed against it: that waits for the host, or launches far more.
    """
    build = partial(triton_kernel, workload.kind)
    if why := _unusable(device, workload.dtype) or workload.unsupported_reason(build(launcher_for(device))):
        return Trial("triton", why)
    if is_described(device) or device.platform == "cpu":
        return Trial("triton")
    launcher, conditions = launcher_for(device), (device.device_kind, device.client.platform_version)
    try:
        tiles = outside_jit(partial(fastest_tiles, build, launcher, workload, cache, *conditions))
    except Exception as error:  # lowering, compiling and launching each fail in ways of their own
        return could_not_run("triton", error)
    return _check("triton", build(launcher.with_tiles(tiles)), workload, device)._replace(tiles=tiles)


def try_attention(name: str, device: jax.Device, problem: Problem, cache: Path) -> list[Trial]:
    """The candidates for `model.attention=name`. Under `cudnn`, the Triton kernel takes the short documents."""
    if name not in NAMES:
        raise UserError(f"The attention kernel is {brief(name)}. It must be one of {', '.join(NAMES)}.")
    if not is_fused(name, device):
        return []
    trials = [try_triton(attention_workload(problem), device, cache)]
    if name != "triton":
        trials.append(_try_cudnn(device, problem, trials))
    if name != "auto" or len(fastest_first(trials)) < 2:
        return trials
    timed = (_time(build_kernel("attention", each.kernel, device, trials), device, problem, cache) for each in trials)
    return [new._replace(tiles=old.tiles) for old, new in zip(trials, timed, strict=True)]


def choose_kernels(kind: str, name: str, device: jax.Device, trials: Sequence[Trial]) -> tuple[Any, ...]:
    """The kernels that layers may use, the best first. One that is asked for by name runs or is an error."""
    reason = next((trial.unsupported_reason for trial in trials if trial.kernel == name), None)
    if reason not in (None, NOT_COMPILED):
        key, it = ("attention", "that") if kind == "attention" else ("layer_kernels", f"the {kind}")
        raise UserError(f"model.{key} is {name!r}, but {it} kernel {reason}. Set it to 'auto'.")
    ranking = [*fastest_first(trials), "xla"] if name == "auto" or not trials else ["triton" if reason else name]
    warn_of_losses(kind, trials, ranking[0])
    return tuple(build_kernel(kind, each, device, trials) for each in ranking)


def build_kernel(kind: str, name: str, device: jax.Device, trials: Sequence[Trial] = ()) -> Any:
    if name == "triton":
        tiles = next((trial.tiles for trial in trials if trial.kernel == name), None)
        return triton_kernel(kind, launcher_for(device).with_tiles(tiles or {}))
    if name == "cudnn":
        from jaxcp.kernels.attention.cudnn import CudnnKernel  # it leans on private parts of JAX

        return CudnnKernel(build_kernel(kind, "triton" if "triton" in fastest_first(trials) else "xla", device, trials))
    on_cpu = device.platform == "cpu"  # which wants a tile's scores to stay in its cache; a GPU, few large launches
    return {
        "attention": XlaKernel() if on_cpu else XlaKernel(tile=1024),
        "experts": XlaExperts(device.platform),
        "recurrence": XlaRecurrence(device.platform),
        "sparse": XlaSparse() if on_cpu else XlaSparse(tile=1024, tiles_in_block=8, gathered=2**27),
    }[kind]


def triton_kernel(kind: str, launcher: Launcher) -> Any:
    return resolve_name(_TRITON[kind])(launcher)


def launcher_for(device: jax.Device) -> Launcher:
    if device.platform == "cpu":
        return Launcher(interpret=True)
    return Launcher(int(device.compute_capability.replace(".", "")))


def _check(name: str, kernel: Any, workload: Workload, device: jax.Device) -> Trial:
    """The reference is the plain XLA kernel in float32, which the tests hold to each operation's definition."""
    errors = partial(workload.errors, reference=build_kernel(workload.kind, "xla", device))
    return check(name, partial(worst_of_variants, errors, kernel), TOLERANCE[workload.dtype])


def _try_cudnn(device: jax.Device, problem: Problem, earlier: Sequence[Trial]) -> Trial:
    if reason := device_unsupported_reason(device, 9):  # it takes packed documents from Hopper on
        return Trial("cudnn", reason)
    try:
        from jaxcp.kernels.attention.cudnn_calls import version_unsupported_reason

        kernel = build_kernel("attention", "cudnn", device, earlier)
    except ImportError as error:  # a later JAX may have moved cuDNN's primitives
        return could_not_run("cudnn", error)
    of_library = NOT_COMPILED if is_described(device) else version_unsupported_reason()
    if reason := kernel.unsupported_reason(problem) or of_library:
        return Trial("cudnn", reason)
    return _check("cudnn", kernel, attention_workload(problem), device)


def _time(kernel: Kernel, device: jax.Device, problem: Problem, cache: Path) -> Trial:
    from jaxcp.kernels.attention import cudnn_calls

    def seconds() -> float:
        conditions = kernel, problem, device.device_kind, (device.client.platform_version, cudnn_calls.version())
        return cached(cache, partial(attention_workload(problem).seconds, kernel), *conditions)

    try:
        return Trial(kernel.name, seconds=outside_jit(seconds))
    except Exception as error:  # cuDNN may have no plan for these shapes, or no room for its workspace
        if "RESOURCE_EXHAUSTED" in str(error):
            return Trial(kernel.name, seconds=math.inf)
        return could_not_run(kernel.name, error)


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
