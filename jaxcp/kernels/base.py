"""The arithmetic that all kernels share, and the names of results that a backward pass may keep."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

# Names of results that the backward pass may keep instead of computing them again.
ALWAYS_KEPT = "always_kept"  # the experts chosen
ATTENTION = "attention"  # its `out` and `lse`, so that it runs forward only once
PROJECTION = "projection"  # matrix products and recurrences; not under gradient checkpointing

_FLOPS_A_NANOSECOND = 500_000  # half an H100's peak


def contract(pattern: str, a: Array, b: Array) -> Array:
    """An einsum with a float32 result. float32 operands stay true float32, where a GPU would round them to TF32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(pattern, a, b, precision=precision, preferred_element_type=jnp.float32)


def contract_batches(pattern: str, a: Array, b: Array) -> Array:
    """On a CPU, XLA lacks some batched products in bfloat16. Those of the widened numbers are the same."""

    def widened(a: Array, b: Array) -> Array:
        return contract(pattern, a.astype(jnp.float32), b.astype(jnp.float32))

    return jax.lax.platform_dependent(a, b, cpu=widened, default=partial(contract, pattern))


def lasting(flops: float) -> AbstractContextManager[Any]:
    """Tells XLA's scheduler about how long the kernel that is called within takes, so that it hides transfers there."""
    return set_xla_metadata(latency_metadata=max(int(flops / _FLOPS_A_NANOSECOND), 1)) if flops else nullcontext()


def even_parts(total: int, largest: int) -> tuple[int, int]:
    """(how few parts hold `total`, and the size that they then need)"""
    count = -(-total // largest)
    return count, -(-total // count)


def pad_axis(x: Array, axis: int, size: int, fill: float = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, constant_values=fill)


def pad_to_multiple(x: Array, axis: int, multiple: int) -> Array:
    return pad_axis(x, axis, x.shape[axis] + -x.shape[axis] % multiple)


def aligned(x: Array, axis: int = -1) -> Array:
    """With rows that start at multiples of 16 bytes, which a tensor descriptor needs and any load is fastest with.

    Added features are 0, and add nothing to a product. Published models need none.
    """
    return pad_to_multiple(x, axis, 8)


@dataclass(frozen=True)
class Tiling:
    """Rows cut into equal tiles: [batch, tokens, …] ⇄ [batch · count, size, …]."""

    batch: int
    tokens: int
    count: int
    size: int

    def rows(self) -> Array:
        """The row of the batch that each tile is from."""
        return jnp.arange(self.batch * self.count) // self.count

    def cut(self, x: Array, fill: int = 0) -> Array:
        return pad_axis(x, 1, self.count * self.size, fill).reshape(-1, self.size, *x.shape[2:])

    def join(self, tiles: Array) -> Array:
        return tiles.reshape(self.batch, -1, *tiles.shape[2:])[:, : self.tokens]
