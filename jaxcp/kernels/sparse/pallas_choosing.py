"""The GPU programs that choose each query's keys, as one thread block runs them.

    score:    a tile of queries × a tile of keys      loops over the heads, so that no head's scores reach memory
    select:   one query                               finds its k-th best score, four bits in each pass over its scores,
                                                      and then writes the numbers of the keys that reach it

A sort would take as long for a query with a few candidates as for one with the whole row. These skip what it can't see.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.pallas_tiles import Ref, dot, load, span, store
from jaxcp.kernels.sparse.interface import NONE

T = TypeVar("T")

_LOWEST = np.int32(-(2**31))
_DIGIT_BITS = 4


def score(q: Ref, weights: Ref, keys: Ref, touched: Ranges, scores: Ref, *, tile: tuple[int, int]) -> None:
    """`touched` has the key tiles of each tile of queries. The others' scores hold garbage."""
    key_tile, query_tile, row = map(pl.program_id, range(3))

    @pl.when((touched.start[row, query_tile] <= key_tile) & (key_tile < touched.end[row, query_tile]))
    def _() -> None:
        queries, columns = span(query_tile, tile[0], q.shape[2]), span(key_tile, tile[1], keys.shape[1])
        features = span(jnp.int32(0), max(16, pl.next_power_of_2(q.shape[3])), q.shape[3])
        own = load(keys, (row,), columns, features)

        def add_head(head: Array, total: Array) -> Array:
            products = dot(load(q, (row, head), queries, features), own, 1, 1)
            return total + jnp.maximum(products, 0) * weights[row, head, queries.at][:, None]

        total = jax.lax.fori_loop(0, q.shape[1], add_head, jnp.zeros(tile, jnp.float32))
        store(scores, (row,), queries, columns, _ordered(total))


def _ordered(scores: Array) -> Array:
    """Integers in the order of these floats, in which -0 is 0."""
    bits = jax.lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, _LOWEST - bits, bits)


def select(scores: Ref, candidates: tuple[Ranges, ...], chosen: Ref, *, size: int) -> None:
    """The ranges must be in the order of their keys, so that of equal scores the first wins."""
    (query, row), top_k = map(pl.program_id, range(2)), chosen.shape[2]

    def over_scores(step: Callable[[Array, Array, T], T], carry: T) -> T:
        for ranges in candidates:
            start, end = ranges.start[row, query], ranges.end[row, query]

            def visit(block: Array, carry: T, start: Array = start, end: Array = end) -> T:
                at = span(block, size, scores.shape[2]).at
                return step(at, jnp.where((start <= at) & (at < end), scores[row, query, at], _LOWEST), carry)

            carry = jax.lax.fori_loop(jax.lax.div(start, size), jax.lax.div(end + (size - 1), size), visit, carry)
        return carry

    def next_digit(number: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        """(the highest bar so far that `top_k` scores reach, how many reach the one above it)"""
        bars = found[0] + (jax.lax.iota(jnp.int32, 2**_DIGIT_BITS) << (32 - _DIGIT_BITS * (number + 1)))
        nothing = jnp.zeros((len(bars), size), jnp.int32)
        counts = over_scores(lambda _, x, sums: sums + (x[None] >= bars[:, None]).astype(jnp.int32), nothing).sum(1)
        enough = counts >= top_k
        return jnp.where(enough, bars, found[0]).max(), jnp.where(enough, found[1], counts).max()

    bar, above = jax.lax.fori_loop(0, 32 // _DIGIT_BITS, next_digit, (jnp.int32(_LOWEST), jnp.int32(0)))

    def write(at: Array, x: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
        written, ties = counts
        tied = ((x == bar) & (x > _LOWEST)).astype(jnp.int32)
        taken = (x > bar) | ((tied > 0) & (ties + jnp.cumsum(tied) <= top_k - above))
        place = jnp.where(taken, written + jnp.cumsum(taken.astype(jnp.int32)) - 1, top_k)
        triton.store(chosen.at[row, query, place], at, mask=taken)
        return written + taken.astype(jnp.int32).sum(), ties + tied.sum()

    written = over_scores(write, (jnp.int32(0), jnp.int32(0)))[0]

    @pl.loop(jax.lax.div(written, size), pl.cdiv(top_k, size))
    def _(block: Array) -> None:
        at = span(block, size, top_k).at
        triton.store(chosen.at[row, query, at], jnp.full(size, NONE, jnp.int32), mask=(written <= at) & (at < top_k))
