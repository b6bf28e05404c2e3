"""Choosing each program's tiles by their times on the user's GPU. Results are cached.

`jax-triton` can tune a launch by itself, but that won't do here. It does so in each process apart, without saying what
it chose, and before the step has computed the ranges and routes from which our programs take their loops' lengths.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxcp import __version__
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.workload import Workload

T = TypeVar("T")

_NOT_WORTH_TUNING = 1e-3  # seconds. Such work is mostly the cost of launching it


def fastest_tiles(
    build: Callable[[Launcher], Any], launcher: Launcher, workload: Workload, cache: Path, *conditions: object
) -> dict[str, int]:
    """For `Launcher.with_tiles`. All programs start from their smallest tiles, and then each in turn tries the rest."""
    launches = workload.launches(build, launcher)
    counts = {launch.key: len(launch.candidates) for launch, _ in launches}
    variants = [(launch.name, list(launch.updated), launch.results) for launch, _ in launches]

    def search() -> dict[str, int]:
        best = {key: count - 1 for key, count in counts.items()}
        try:
            least = workload.seconds(build(launcher.with_tiles(best)))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):  # rows too long for a backward pass may still be scored
                return best
            raise
        for key, count in counts.items() if least > _NOT_WORTH_TUNING else ():
            for number in range(count - 1):
                if (seconds := attempt(best | {key: number})) < least:
                    best, least = best | {key: number}, seconds
        return best

    def attempt(tuned: dict[str, int]) -> float:
        try:
            return workload.seconds(build(launcher.with_tiles(tuned)))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "shared memory" in str(error).lower() or "TMEM" in str(error):  # too large for this GPU, at these sizes
                return math.inf
            raise

    return cached(cache, search, version("triton"), counts, variants, jax.eval_shape(workload.inputs), *conditions)


def cached(folder: Path, measure: Callable[[], T], *conditions: object) -> T:
    """Under other conditions, or another version of jaxcp or JAX, it is measured again. So it is if the cache fails."""
    described = repr((__version__, jax.__version__, *conditions))
    path = folder / f"{hashlib.sha256(described.encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())["measured"]
    measured, own = measure(), path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        own.write_text(json.dumps({"measured": measured, "of": described}))
        own.replace(path)
    return measured
