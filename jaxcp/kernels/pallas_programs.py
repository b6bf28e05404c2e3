"""The three GPU programs of the fused kernel, as one thread block runs them.

    forward, dq:   one tile of one head's queries      loops over the key tiles that it touches
    dk and dv:     one tile of one kv head's keys      loops over the query tiles that touch it, head by head

Every output has one owner, so there are no atomics and results repeat exactly. Scores are kept in units of log 2,
since the hardware's exponential is base 2.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxcp.kernels.base import NO_KEYS

Ref = Any
Carry = TypeVar("Carry")

LOG2_E = math.log2(math.e)


def _dot(a: Array, b: Array, *, turn_b: bool = False) -> Array:
    precision = jax.lax.Precision.HIGHEST if b.dtype == jnp.float32 else None
    contracted = (((1,), (int(turn_b),)), ((), ()))
    return jax.lax.dot_general(a.astype(b.dtype), b, contracted, precision, preferred_element_type=jnp.float32)


def _over_key_tiles(
    q: Array, k: Ref, v: Ref, start: Ref, end: Ref, plan: Ref, scale: float, size: int,
    step: Callable[[Array, Array, Array, Carry], Carry], carry: Carry,
) -> Carry:  # fmt: skip
    """Fold `step(scores, keys, values, carry)` over the key tiles. `plan` holds the bounds of three runs of them.

    Every query sees all of the middle run, which is most of a long document, so that one needs no mask.
    """
    first, last = start[...][:, None], end[...][:, None]

    def visit(tile: Array, carry: Carry, masked: bool) -> Carry:
        keys = k[pl.ds(tile * size, size), :]
        scores = _dot(q, keys, turn_b=True) * (scale * LOG2_E)
        if masked:
            at = tile * size + jax.lax.broadcasted_iota(jnp.int32, (1, size), 1)
            scores = jnp.where((first <= at) & (at < last), scores, -jnp.inf)
        return step(scores, keys, v[pl.ds(tile * size, size), :], carry)

    for run in range(3):
        carry = jax.lax.fori_loop(plan[run], plan[run + 1], lambda t, c, run=run: visit(t, c, run != 1), carry)
    return carry


def forward(
    q: Ref, k: Ref, v: Ref, start: Ref, end: Ref, plan: Ref, out: Ref, lse: Ref, *, scale: float, size: int
) -> None:
    def step(scores: Array, _: Array, values: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mixed, peak, total = carry
        higher = jnp.maximum(peak, scores.max(1))
        weights, shrink = jnp.exp2(scores - higher[:, None]), jnp.exp2(peak - higher)
        return mixed * shrink[:, None] + _dot(weights, values), higher, total * shrink + weights.sum(1)

    nothing = (
        jnp.zeros(q.shape, jnp.float32),
        jnp.full(lse.shape, NO_KEYS, jnp.float32),
        jnp.zeros(lse.shape, jnp.float32),
    )
    mixed, peak, total = _over_key_tiles(q[...], k, v, start, end, plan, scale, size, step, nothing)
    out[...] = mixed / jnp.where(total == 0, 1.0, total)[:, None]
    lse[...] = jnp.where(total == 0, NO_KEYS, peak / LOG2_E + jnp.log(total))


def query_gradient(
    q: Ref, k: Ref, v: Ref, start: Ref, end: Ref, plan: Ref, dout: Ref, lse: Ref, delta: Ref, dq: Ref,
    *, scale: float, size: int,
) -> None:  # fmt: skip
    dout, lse, delta = dout[...], lse[...][:, None] * LOG2_E, delta[...][:, None]

    def step(scores: Array, keys: Array, values: Array, total: Array) -> Array:
        return total + _dot(jnp.exp2(scores - lse) * (_dot(dout, values, turn_b=True) - delta), keys)

    dq[...] = scale * _over_key_tiles(
        q[...], k, v, start, end, plan, scale, size, step, jnp.zeros(q.shape, jnp.float32)
    )


def key_gradients(
    q: Ref, k: Ref, v: Ref, start: Ref, end: Ref, plan: Ref, dout: Ref, lse: Ref, delta: Ref, dk: Ref, dv: Ref,
    *, scale: float, size: int,
) -> None:  # fmt: skip
    """Scores are [key, query] here, so that no computed tile has to be transposed."""
    keys, values, group = k[...], v[...], q.shape[1]
    at = pl.program_id(0) * len(keys) + jax.lax.broadcasted_iota(jnp.int32, (len(keys), 1), 0)

    def one_head(head: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def visit(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rows = pl.ds(tile * size, size)
            queries, douts = q[rows, head, :], dout[rows, head, :]
            scores = _dot(keys, queries, turn_b=True) * (scale * LOG2_E) - lse[head, rows][None] * LOG2_E
            weights = jnp.exp2(jnp.where((start[rows][None] <= at) & (at < end[rows][None]), scores, -jnp.inf))
            dscores = weights * (_dot(values, douts, turn_b=True) - delta[head, rows][None])
            return carry[0] + _dot(dscores, queries), carry[1] + _dot(weights, douts)

        return jax.lax.fori_loop(plan[0], plan[1], visit, carry)

    zeros = jnp.zeros(keys.shape, jnp.float32)
    dkeys, dvalues = jax.lax.fori_loop(0, group, one_head, (zeros, zeros))
    dk[...], dv[...] = dkeys * scale, dvalues
