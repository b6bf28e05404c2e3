"""What every attention kernel offers, and the arithmetic that all kernels share."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcp.kernels.mask import Ranges

Queries = Float[Array, "batch queries heads dim"]
Keys = Float[Array, "batch keys kv_heads dim"]
PerQuery = Float[Array, "batch queries heads"]

# The lse of a query that sees no key. It is finite so that differences of two such values are not NaN.
NO_KEYS = -1e30

MAX_FUSED_HEAD_DIM = 256

# Names of results that the backward pass may keep instead of computing them again.
ALWAYS_KEPT = "always_kept"  # attention's `out` and `lse`, so that it runs forward only once, and the experts chosen
PROJECTION = "projection"  # matrix products and recurrences; not under gradient checkpointing


class Kernel(Protocol):
    """Grouped-query attention of one block of queries on one block of keys, of any lengths. Results are float32."""

    @property
    def name(self) -> str: ...

    @property
    def tile(self) -> int:
        """Work is done or skipped in tiles of this many tokens."""

    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Ranges, scale: float) -> tuple[Queries, PerQuery]:
        """The output, and the log of the sum of exponentiated scores: 0 and `NO_KEYS` for an empty range."""

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Ranges, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> tuple[Queries, Keys, Keys]:
        """This block's share of (dq, dk, dv). `lse` and `delta = Σ dout · out` are over all keys, not these alone."""


def contract(pattern: str, a: Array, b: Array) -> Array:
    """An einsum with a float32 result. float32 operands stay true float32, where a GPU would round them to TF32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(pattern, a, b, precision=precision, preferred_element_type=jnp.float32)


def even_parts(total: int, largest: int) -> tuple[int, int]:
    """(how few parts hold `total`, and the size that they then need)"""
    count = -(-total // largest)
    return count, -(-total // count)


def pad_axis(x: Array, axis: int, size: int, fill: float = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, constant_values=fill)
