"""The work on which a kernel is timed and checked. Each kind of kernel has a `workload` module that makes its own."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcp.kernels.attention.interface import NO_KEYS
from jaxcp.kernels.gpu.launcher import Launch, Launcher, Tiles

# Several times the rounding of each type, and far below what one lost tile or key does.
TOLERANCE = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 1.5e-2}
_LONG_ENOUGH, _MOST_RUNS = 0.5, 10  # seconds, beside which a timer's noise doesn't count

Results = dict[str, Any]  # arrays by their names; None for one that this layer lacks
Sample = tuple[Callable[..., Results], tuple[Any, ...]]  # a function like `Workload.run`, and small inputs for it


class Workload(NamedTuple):
    """A kernel's work in one layer, forward and backward."""

    kind: str  # attention, experts, recurrence or sparse
    dtype: str
    run: Callable[..., Any]  # takes the kernel, and then the inputs
    inputs: Callable[[], tuple[Any, ...]]  # makes them, at a run's shapes and with typical data
    samples: Callable[[Any], Iterable[Sample]]  # on which this kernel is checked
    unsupported_reason: Callable[[Any], str | None] = lambda _: None  # why this kernel can't serve the layer

    def errors(self, kernel: Any, reference: Any) -> dict[str, float]:
        """The relative error of each result against the reference kernel's in float32, the worst of all samples."""
        worst: dict[str, float] = {}
        for run, inputs in self.samples(kernel):
            program = jax.jit(run, static_argnums=0)
            found, wanted = program(kernel, *inputs), program(reference, *jax.tree.map(_widened, inputs))
            for name in (name for name, want in wanted.items() if want is not None):
                worst[name] = float(np.maximum(worst.get(name, 0), _error(found[name], wanted[name])))
        return worst

    def seconds(self, kernel: Any) -> float:
        """The least of several runs, after one that loads the programs."""
        inputs, times = jax.jit(self.inputs)(), list[float]()
        program = jax.jit(partial(self.run, kernel))
        jax.block_until_ready(program(*inputs))
        while sum(times) < _LONG_ENOUGH and len(times) < _MOST_RUNS:
            began = time.perf_counter()
            jax.block_until_ready(program(*inputs))
            times.append(time.perf_counter() - began)
        return min(times)

    def launches(self, build: Callable[[Launcher], Any], launcher: Launcher) -> list[tuple[Launch, Tiles]]:
        """Each with each of its candidates, from shapes alone. `build` makes the kernel."""
        log: list[tuple[Launch, Tiles]] = []
        jax.eval_shape(lambda: self.run(build(replace(launcher, log=log)), *self.inputs()))
        return log


def random_array(seed: int, dtype: str, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _widened(x: Any) -> Any:
    return np.asarray(x, np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _error(found: Array, wanted: Array) -> float:
    """Whole numbers must be exact. Queries that see no keys add nothing to the scale; if all are such, it is 1."""
    got, want = _widened(found), _widened(wanted)
    if not jnp.issubdtype(wanted.dtype, jnp.floating):
        return float(not np.array_equal(got, want))
    return float(np.linalg.norm(np.float64(got - want)) / (np.linalg.norm(np.where(want == NO_KEYS, 0, want)) or 1))
