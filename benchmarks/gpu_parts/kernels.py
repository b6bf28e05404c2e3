"""Each kernel against its definition, at published models' sizes. The main cases are tuned first, as a run's are."""

import faulthandler
import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcp.kernels.attention.interface import Problem
from jaxcp.kernels.attention.workload import attention_workload
from jaxcp.kernels.experts.interface import Activation
from jaxcp.kernels.experts.workload import expert_workload
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.gpu.tuning import cached, fastest_tiles
from jaxcp.kernels.recurrence.workload import recurrence_workload
from jaxcp.kernels.select import build_kernel, launcher_for, triton_kernel
from jaxcp.kernels.sparse.workload import SparseSizes, sparse_workload
from jaxcp.kernels.trial import Trial, check, worst_of_variants
from jaxcp.kernels.workload import TOLERANCE, Workload
from jaxcp.runtime.cache import cache_folder

from .common import HALF, REHEARSAL, device, least_seconds, row
from .definitions import errors_by_definition

TOKENS = 32 if REHEARSAL else 2**15
LONGEST_TURN = 30  # seconds


class Case(NamedTuple):
    workload: Workload
    timed_on: str | None  # None if it is only checked, with each program's first tiles
    name: str = "triton"

    def build(self, launcher: Launcher) -> Any:
        if self.name == "cudnn":
            return build_kernel("attention", "cudnn", device(), [] if REHEARSAL else [Trial("triton")])
        return triton_kernel(self.workload.kind, launcher)


def attention(key_dim: int, value_dim: int, dtype: str = HALF, timed: bool = False, cudnn: bool = False) -> Case:
    heads, group = (1, 1) if REHEARSAL else (4096 // key_dim, 4)
    workload = attention_workload(Problem(1, TOKENS, TOKENS, heads, heads // group, key_dim, value_dim, dtype))
    return Case(workload, f"{heads} heads, {TOKENS:,} packed tokens" if timed else None, "cudnn" if cudnn else "triton")


def experts(activation: Any, width: int, inner: int, bias: bool, dtype: str = HALF, timed: bool = False) -> Case:
    count, top_k, width, inner = (2, 1, 32, 32) if REHEARSAL else (32, 8, width, inner)
    workload = expert_workload(activation, TOKENS // 4, count, top_k, width=width, inner=inner, bias=bias, dtype=dtype)
    return Case(workload, f"{TOKENS // 4:,} tokens, {top_k} of {count}" if timed else None)


def recurrence(
    delta_rule: bool, groups: int, in_group: int, value_dim: int, dtype: str = HALF, timed: bool = False
) -> Case:
    groups, in_group, key_dim, value_dim = (1, 1, 16, 16) if REHEARSAL else (groups, in_group, 128, value_dim)
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "in_group": in_group, "delta_rule": delta_rule, "dtype": dtype}
    workload = recurrence_workload(1, TOKENS, groups, ranks=2, **sizes)
    return Case(workload, f"{groups * in_group} heads, {TOKENS:,} tokens of each of 2 ranks" if timed else None)


def sparse(key_dim: int, value_dim: int, dtype: str = HALF, timed: bool = False) -> Case:
    sizes = SparseSizes(2, 32, 32, 2, 16, 16) if REHEARSAL else SparseSizes(64, key_dim, value_dim, 32, 128, 2048)
    queries, keys = TOKENS // 8, TOKENS * 4
    return Case(sparse_workload(queries, keys, sizes, dtype), f"{queries:,} queries, {keys:,} keys" if timed else None)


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
    "experts": experts(Activation(), 2048, 768, False, timed=True),
    "experts-gpt-oss": experts(Activation(sharpness=1.702, limit=7.0, offset=1.0), 2880, 2880, True),
    "experts-nemotron": experts(Activation("relu_squared", inputs=1), 2688, 1856, False),
    "experts-float32": experts(Activation(), 2048, 768, False, "float32"),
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
    """As `try_triton` does, but against the definition. This keeps the figures, and tunes when interpreted too."""
    case, launcher, found, tiles = CASES[name], launcher_for(device()), dict[str, float](), dict[str, int]()
    kind, workload = case.name, TakingTurns(*case.workload)
    # A rehearsal tunes one kernel, which is enough to go through that code.
    if case.timed_on and kind == "triton" and (not REHEARSAL or name == "attention-128"):
        tiles = fastest_tiles(case.build, launcher, workload, cache_folder() / "tiles", name)
    kernel = case.build(launcher.with_tiles(tiles))

    def errors() -> dict[str, float]:
        of_one = partial(errors_by_definition, workload)
        found.update(of_one(kernel) if REHEARSAL else worst_of_variants(of_one, kernel))
        return found

    trial, timing = check(kind, errors, TOLERANCE[workload.dtype])._replace(tiles=tiles), ("", "", "")
    if case.timed_on and not trial.unsupported_reason:
        trial = trial._replace(seconds=workload.seconds(kernel))
        timing = case.timed_on, f"{trial.seconds * 1e3:.1f}", _describe(tiles, case, launcher)
    error = f"{np.max(list(found.values())):.1e}" if found else ""
    outcome = f"FAILED: it {trial.unsupported_reason}" if trial.unsupported_reason else "right"
    report(name, workload.dtype, error, f"{TOLERANCE[workload.dtype]:.1e}", *timing, outcome)
    return trial


def _describe(tiles: dict[str, int], case: Case, launcher: Launcher) -> str:
    launches = {launch.key: launch for launch, _ in case.workload.launches(case.build, launcher)} if tiles else {}
    return "<br>".join(f"{launch.name}: {launch.candidates[tiles[key]]}" for key, launch in launches.items())
