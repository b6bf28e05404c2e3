"""Loading, multiplying and storing tiles inside a Pallas program, with masks where a tile overhangs its array."""

import operator
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Int

Ref = Any
Prefix = tuple[int | Array, ...]  # indices of the axes before a tile's own


class Index(NamedTuple):
    """Positions along one side of a tile."""

    at: Int[Array, " size"]
    inside: Bool[Array, " size"] | None  # None where all are known to lie inside the array, which needs no mask


def dot(a: Array, b: Array, axis_a: int, axis_b: int) -> Array:
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jax.lax.dot_general(a, b, (((axis_a,), (axis_b,)), ((), ())), precision, preferred_element_type=jnp.float32)


def span(number: Array, size: int, limit: int, tile: int | None = None) -> Index:
    """Positions `number × size` onwards. Together, such spans cover `limit` rounded up to `tile`, or to `size`."""
    at = number * size + jax.lax.iota(jnp.int32, size)
    return Index(at, at < limit if limit % (tile or size) else None)


def load(ref: Ref, prefix: Prefix, rows: Index, columns: Index) -> Array:
    """What lies outside the array reads as 0."""
    return load_masked(ref.at[*prefix, rows.at[:, None], columns.at[None]], inside(rows, columns))


def store(ref: Ref, prefix: Prefix, rows: Index, columns: Index, tile: Array) -> None:
    view = ref.at[*prefix, rows.at[:, None], columns.at[None]]
    triton.store(view, tile.astype(ref.dtype), mask=inside(rows, columns))


def load_masked(view: Ref, mask: Array | None) -> Array:
    return triton.load(view, mask=mask, other=None if mask is None else 0)


def inside(rows: Index, columns: Index) -> Array | None:
    sides = (rows.inside, 1), (columns.inside, 0)
    masks = [jnp.expand_dims(mask, axis) for mask, axis in sides if mask is not None]
    return reduce(operator.and_, masks) if masks else None
