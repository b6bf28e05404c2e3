"""Each kernel against its reference, at published models' sizes. The main cases are tuned first, as a run's are."""

import faulthandler
import fcntl
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcp.kernels.attention.interface import Problem
from jaxcp.kernels.attention.reference import TOLERANCE, kernel_errors
from jaxcp.kernels.attention.select import build_kernel
from jaxcp.kernels.attention.workload import attention_workload
from jaxcp.kernels.experts.reference import expert_errors
from jaxcp.kernels.experts.workload import expert_workload
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.gpu.select import launcher_for
from jaxcp.kernels.gpu.tuning import Workload, cached, fastest_tiles
from jaxcp.kernels.recurrence.reference import recurrence_errors
from jaxcp.kernels.recurrence.workload import recurrence_workload
from jaxcp.kernels.sparse.reference import sparse_errors
from jaxcp.kernels.sparse.workload import SparseSizes, sparse_workload
from jaxcp.kernels.trial import Trial, check, worst_of_variants
from jaxcp.models.activations import ClampedSwiGLU, SquaredReLU, SwiGLU
from jaxcp.runtime.cache import cache_folder

from .common import HALF, REHEARSAL, device, least_seconds, row

TOKENS = 32 if REHEARSAL else 2**15
LONGEST_TURN = 30  # seconds


class Case(NamedTuple):
    build: Callable[[Launcher], Any]
    dtype: str
    errors: Callable[[Any], dict[str, float]]
    workload: Workload
    timed_on: str | None  # None if it is only checked, with each program's first tiles


def _triton(family: str, name: str) -> Callable[[Launcher], Any]:
    return lambda launcher: getattr(importlib.import_module(f"jaxcp.kernels.{family}.triton"), name)(launcher)


def _cudnn(_: Launcher) -> Any:
    return build_kernel("cudnn", device(), [] if REHEARSAL else [Trial("triton")])


def attention(key_dim: int, value_dim: int, dtype: str = HALF, timed: bool = False, cudnn: bool = False) -> Case:
    heads, group = (1, 1) if REHEARSAL else (4096 // key_dim, 4)
    errors = partial(kernel_errors, head_dim=key_dim, dtype=dtype, group=group, value_dim=value_dim)
    workload = attention_workload(Problem(1, TOKENS, TOKENS, heads, heads // group, key_dim, value_dim, dtype))
    build = _cudnn if cudnn else _triton("attention", "TritonKernel")
    return Case(build, dtype, errors, workload, f"{heads} heads, {TOKENS:,} packed tokens" if timed else None)


def experts(activation: Any, width: int, inner: int, bias: bool, dtype: str = HALF, timed: bool = False) -> Case:
    count, top_k, width, inner = (2, 1, 32, 32) if REHEARSAL else (32, 8, width, inner)
    sizes, tokens = {"width": width, "inner": inner, "bias": bias, "dtype": dtype}, TOKENS // 4
    workload = expert_workload(activation, tokens, count, top_k, **sizes)
    errors, about = partial(expert_errors, activation=activation, **sizes), f"{tokens:,} tokens, {top_k} of {count}"
    return Case(_triton("experts", "TritonExperts"), dtype, errors, workload, about if timed else None)


def recurrence(
    delta_rule: bool, groups: int, in_group: int, value_dim: int, dtype: str = HALF, timed: bool = False
) -> Case:
    groups, in_group, key_dim, value_dim = (1, 1, 16, 16) if REHEARSAL else (groups, in_group, 128, value_dim)
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "in_group": in_group, "delta_rule": delta_rule, "dtype": dtype}
    workload, errors = recurrence_workload(1, TOKENS, groups, ranks=2, **sizes), partial(recurrence_errors, **sizes)
    about = f"{groups * in_group} heads, {TOKENS:,} tokens of each of 2 ranks"
    return Case(_triton("recurrence", "TritonRecurrence"), dtype, errors, workload, about if timed else None)


def sparse(key_dim: int, value_dim: int, dtype: str = HALF, timed: bool = False) -> Case:
    sizes = SparseSizes(2, 32, 32, 2, 16, 16) if REHEARSAL else SparseSizes(64, key_dim, value_dim, 32, 128, 2048)
    given = {name: getattr(sizes, name) for name in ("heads", "key_dim", "value_dim", "index_dim")}
    errors = partial(sparse_errors, **given, dtype=dtype, **({"queries": 4} if REHEARSAL else {}))
    queries, keys = TOKENS // 8, TOKENS * 4
    workload, about = sparse_workload(queries, keys, sizes, dtype), f"{queries:,} queries, {keys:,} keys"
    return Case(_triton("sparse", "TritonSparse"), dtype, errors, workload, about if timed else None)


CASES = {
    "attention-128": attention(128, 128, timed=True),
    "attention-256": attention(256, 256, timed=True),
    "attention-64": attention(64, 64),
    "attention-latent": attention(192, 128),
    "attention-512": attention(512, 512),
    "attention-float32": attention(128, 128, "float32"),
    "cudnn-128": attention(128, 128, timed=True, cudnn=True),
    "cudnn-256": attention(256, 256, timed=True, cudnn=True),
    "cudnn-64": attention(64, 64, cudnn=True),
    "experts": experts(SwiGLU(), 2048, 768, False, timed=True),
    "experts-gpt-oss": experts(ClampedSwiGLU(1.702, 7.0), 2880, 2880, True),
    "experts-nemotron": experts(SquaredReLU(), 2688, 1856, False),
    "experts-float32": experts(SwiGLU(), 2048, 768, False, "float32"),
    "deltanet": recurrence(True, 16, 2, 128, timed=True),
    "deltanet-float32": recurrence(True, 16, 2, 128, "float32"),
    "mamba": recurrence(False, 8, 8, 64, timed=True),
    "mamba-float32": recurrence(False, 8, 8, 64, "float32"),
    "sparse": sparse(576, 512, timed=True),
    "sparse-v4": sparse(512, 512),
    "sparse-lora": sparse(584, 520),
    "sparse-float32": sparse(576, 512, "float32"),
}


class TakingTurns(Workload):
    """Processes compile side by side, and time one after another."""

    def seconds(self, kernel: Any) -> float:
        run = partial(jax.jit(partial(self.run, kernel)), *jax.jit(self.inputs)())
        if not REHEARSAL:
            jax.block_until_ready(run())
        with _turn():
            return least_seconds(run, repeats=5)


@contextmanager
def _turn() -> Iterator[None]:
    """A process that hangs in its turn ends itself, since the others are waiting."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with open(cache_folder() / "turn", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        faulthandler.dump_traceback_later(LONGEST_TURN, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def run(name: str) -> None:
    cached(cache_folder() / "trials", partial(_try, name, row), name)


def trial_of(name: str) -> Trial:
    """What this section found, for the timings. If it has not run, the case is tried now."""
    return Trial(*cached(cache_folder() / "trials", partial(_try, name, lambda *_: None), name))


def _try(name: str, report: Callable[..., None]) -> Trial:
    """As `try_triton` does, but this keeps the figures, and tunes under the interpreter too."""
    case, launcher, found, tiles = CASES[name], launcher_for(device()), dict[str, float](), dict[str, int]()
    kind, workload = "cudnn" if case.build is _cudnn else "triton", TakingTurns(*case.workload)
    # A rehearsal tunes one kernel, which is enough to go through that code.
    if case.timed_on and kind == "triton" and (not REHEARSAL or name == "attention-128"):
        tiles = fastest_tiles(case.build, launcher, workload, cache_folder() / "tiles", name)
    kernel = case.build(launcher.with_tiles(tiles))

    def errors() -> dict[str, float]:
        found.update(case.errors(kernel) if REHEARSAL else worst_of_variants(case.errors, kernel))
        return found

    trial, timing = check(kind, errors, TOLERANCE[case.dtype])._replace(tiles=tiles), ("", "", "")
    if case.timed_on and not trial.unsupported_reason:
        trial = trial._replace(seconds=workload.seconds(kernel))
        timing = case.timed_on, f"{trial.seconds * 1e3:.1f}", _describe(tiles, case, launcher)
    error = f"{np.max(list(found.values())):.1e}" if found else ""
    outcome = f"FAILED: it {trial.unsupported_reason}" if trial.unsupported_reason else "right"
    report(name, case.dtype, error, f"{TOLERANCE[case.dtype]:.1e}", *timing, outcome)
    return trial


def _describe(tiles: dict[str, int], case: Case, launcher: Launcher) -> str:
    launches = {launch.key: launch for launch, _ in case.workload.launches(case.build, launcher)} if tiles else {}
    return "<br>".join(f"{launch.name}: {launch.candidates[tiles[key]]}" for key, launch in launches.items())
