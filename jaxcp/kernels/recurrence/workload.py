"""The work on which the recurrence's kernel is tuned."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.kernels.gpu.tuning import Workload
from jaxcp.kernels.recurrence.interface import RecurrenceKernel, Steps


def recurrence_workload(
    rows: int, tokens: int, groups: int,
    *, key_dim: int, value_dim: int, in_group: int, delta_rule: bool, dtype: str, ranks: int = 1,
) -> Workload:  # fmt: skip
    """Forward and backward, on one rank's shard of rows of one document."""

    def inputs() -> tuple[Any, ...]:
        keys, heads = (jax.random.key(n) for n in range(5)), groups * in_group
        q, k = (jax.random.normal(next(keys), (rows, tokens, groups, key_dim), dtype) * key_dim**-0.5 for _ in "qk")
        v = jax.random.normal(next(keys), (rows, tokens, heads, value_dim), dtype)
        rate, beta = (jax.random.uniform(key, (rows, tokens, heads)) for key in keys)
        return q, k, v, -rate, beta if delta_rule else None

    def run(kernel: RecurrenceKernel, *given: Any) -> Any:
        starts, others = jnp.zeros((rows, tokens), bool), _Copies(ranks) if ranks > 1 else None
        out, pullback = jax.vjp(lambda *given: kernel.run(Steps(*given, starts), others), *given)  # type: ignore[call-arg]
        return pullback(out)

    return Workload(run, inputs)


@dataclass(frozen=True)
class _Copies:
    """Ranks that all have the same tokens, so that one device can run the programs that a mesh runs."""

    count: int

    def gather(self, x: Array) -> Array:
        return jnp.repeat(x[None], self.count, axis=0)

    def own(self, batch: int) -> Array:
        return jnp.full(batch, self.count // 2)
