"""Which attention kernels run. On a GPU, each candidate is checked and then timed, and the fastest wins.

Trying and choosing are two steps, so that processes can agree on their trials in between.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax

from jaxcp.errors import UserError, brief
from jaxcp.kernels.attention.interface import Kernel, Problem
from jaxcp.kernels.attention.reference import TOLERANCE, kernel_errors
from jaxcp.kernels.attention.workload import attention_workload
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.gpu.select import Candidate, launcher_for, try_triton
from jaxcp.kernels.gpu.tuning import cached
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

NAMES = ("auto", "xla", "triton", "cudnn")
NOT_COMPILED = "can be compiled only on a real GPU"


def try_attention(name: str, device: jax.Device, problem: Problem, cache: Path) -> list[Trial]:
    """The candidates for `model.attention=name`. Under `cudnn`, the Triton kernel takes the short documents."""
    if name not in NAMES:
        raise UserError(f"The attention kernel is {brief(name)}. It must be one of {', '.join(NAMES)}.")
    if name == "xla" or (name == "auto" and device.platform == "cpu"):
        return []
    workload, errors = attention_workload(problem), partial(_errors, problem)
    trials = [
        try_triton(
            Candidate(_triton, lambda it: it.unsupported_reason(problem), workload, errors, problem.dtype),
            device,
            cache,
        )
    ]
    if name != "triton":
        trials.append(_try_cudnn(device, problem, trials))
    if name != "auto" or len(fastest_first(trials)) < 2:
        return trials
    timed = (_time(build_kernel(trial.kernel, device, trials), device, problem, cache) for trial in trials)
    return [new._replace(tiles=old.tiles) for old, new in zip(trials, timed, strict=True)]


def choose_attention(name: str, device: jax.Device, trials: Sequence[Trial]) -> tuple[Kernel, ...]:
    """The kernels that layers may use, the best first. One that is asked for by name runs or is an error."""
    if name == "auto":
        ranking = [*fastest_first(trials), "xla"]
    elif reason := next((trial.unsupported_reason for trial in trials if trial.kernel == name), None):
        if reason != NOT_COMPILED:
            raise UserError(f"model.attention is {name!r}, but that kernel {reason}. Set it to 'auto'.")
        ranking = ["triton"]
    else:
        ranking = [name]
    warn_of_losses("attention", trials, ranking[0])
    return tuple(build_kernel(each, device, trials) for each in ranking)


def build_kernel(name: str, device: jax.Device, trials: Sequence[Trial]) -> Kernel:
    if name == "triton":
        return _triton(launcher_for(device, next((trial for trial in trials if trial.kernel == name), None)))
    if name == "cudnn":
        from jaxcp.kernels.attention.cudnn import CudnnKernel  # it leans on private parts of JAX

        return CudnnKernel(rest=build_kernel("triton" if "triton" in fastest_first(trials) else "xla", device, trials))
    # A CPU wants a tile's scores to stay in its cache. A GPU wants few, large launches.
    return XlaKernel() if device.platform == "cpu" else XlaKernel(tile=1024)


def _triton(launcher: Launcher) -> Kernel:
    from jaxcp.kernels.attention.triton import TritonKernel

    return TritonKernel(launcher)


def _errors(p: Problem, kernel: Kernel) -> dict[str, float]:
    return kernel_errors(kernel, p.key_dim, p.dtype, max(p.heads // p.kv_heads, 2), p.value_dim)


def _try_cudnn(device: jax.Device, problem: Problem, earlier: Sequence[Trial]) -> Trial:
    if reason := device_unsupported_reason(device, 9):  # it takes packed documents from Hopper on
        return Trial("cudnn", reason)
    try:
        from jaxcp.kernels.attention.cudnn_calls import version_unsupported_reason

        kernel = build_kernel("cudnn", device, earlier)
    except ImportError as error:  # a later JAX may have moved cuDNN's primitives
        return could_not_run("cudnn", error)
    if reason := kernel.unsupported_reason(problem) or (
        NOT_COMPILED if is_described(device) else version_unsupported_reason()
    ):
        return Trial("cudnn", reason)
    return check("cudnn", partial(worst_of_variants, partial(_errors, problem), kernel), TOLERANCE[problem.dtype])


def _time(kernel: Kernel, device: jax.Device, problem: Problem, cache: Path) -> Trial:
    def seconds() -> float:
        conditions = kernel, problem, device.device_kind, _library_versions(device)
        return cached(cache, partial(attention_workload(problem).seconds, kernel), *conditions)

    try:
        return Trial(kernel.name, seconds=outside_jit(seconds))
    except Exception as error:  # cuDNN may have no plan for these shapes, or no room for its workspace
        return (
            Trial(kernel.name, seconds=math.inf)
            if "RESOURCE_EXHAUSTED" in str(error)
            else could_not_run(kernel.name, error)
        )


def _library_versions(device: jax.Device) -> tuple[str, int]:
    from jaxcp.kernels.attention import cudnn_calls

    return device.client.platform_version, cudnn_calls.version()
