"""What the parts share: their devices, their clock, and their way to the report."""

import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax

import jaxcp
from jaxcp.engine.engine import Engine
from jaxcp.errors import one_line
from jaxcp.kernels.trial import device_unsupported_reason

from .running import MARK

REHEARSAL = "--rehearse" in sys.argv
HALF = "float16" if REHEARSAL else "bfloat16"  # Triton's interpreter multiplies bfloat16 wrongly


def device() -> jax.Device:
    return jaxcp.make_mesh(dp=1).devices.flat[0]


def ranks() -> int:
    """The most GPUs, up to eight, that are a power of 2, and so divide the models' heads."""
    return min(2 ** (jax.device_count().bit_length() - 1), 8)


def why_no_cudnn() -> str | None:
    """Why a run would leave out the cuDNN kernel here."""
    from jaxcp.kernels.attention.cudnn_calls import version_unsupported_reason  # it leans on private parts of JAX

    return None if REHEARSAL else device_unsupported_reason(device(), 9) or version_unsupported_reason()


def has_cudnn() -> bool:
    return why_no_cudnn() is None


def row(*cells: object) -> None:
    """A row whose last cell starts with FAILED fails the check."""
    print(MARK + json.dumps({"cells": list(map(str, cells))}), flush=True)


def figure(target: str, value: float | None, about: str, comparable: bool = True) -> None:
    print(MARK + json.dumps({"target": target, "value": value, "about": about, "comparable": comparable}), flush=True)


def verdict(right: bool) -> str:
    return "right" if right else "FAILED"


@contextmanager
def reporting_failure(*cells: object) -> Iterator[None]:
    """The cases after one that fails are still wanted."""
    try:
        yield
    except Exception as failure:
        traceback.print_exc()
        place = traceback.extract_tb(failure.__traceback__)[-1]
        row(*cells, f"FAILED: {type(failure).__name__} in {place.name}, line {place.lineno}: {one_line(failure)}")


def least_seconds(run: Callable[[], object], repeats: int) -> float:
    """Of a program that has run before."""
    times = []
    for _ in range(1 if REHEARSAL else repeats):
        began = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - began)
    return min(times)


def mesh_of(engine: Engine) -> str:
    cp, config = engine.cp, engine.config.mesh
    words = [f"{axis} {size}" for axis, size in engine.mesh.shape.items() if size > 1]
    if not words:
        return "one GPU"
    if cp.layout.ranks > 1:
        words.append(f"hybrid in groups of {cp.ulysses}" if cp.style == "hybrid" else cp.style)
    return ", ".join([*words, *(key for key in ("fsdp", "expert_parallel") if getattr(config, key))])
