"""The three GPU programs of the fused kernel, as one thread block runs them.

    forward, dq:   one tile of one head's queries      loops over the key tiles that it touches
    dk and dv:     one tile of one kv head's keys      loops over the query tiles that touch it, head by head

Every output has one owner, so there are no atomics and results repeat exactly. `before` is empty, or holds the running
sums that the results join; the two share their memory. Scores are kept in units of log 2, since the hardware's
exponential is base 2.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxcp.kernels.attention.interface import NO_KEYS
from jaxcp.kernels.pallas_tiles import dot

Ref = Any
T = TypeVar("T")
RunningSoftmax = tuple[Array, Array, Array]  # the weighted values, the peak score, and the sum of the weights

LOG2_E = math.log2(math.e)


def _dot(a: Array, b: Array, *, turn_b: bool = False) -> Array:
    return dot(a.astype(b.dtype), b, 1, int(turn_b))


def _over_key_tiles(
    q: Array, k: Ref, v: Ref, start: Ref, end: Ref, plan: Ref, scale: float, size: int,
    step: Callable[[Array, Array, Array, T], T], carry: T,
) -> T:  # fmt: skip
    """Fold `step(scores, keys, values, carry)` over the key tiles. `plan` holds the bounds of three runs of them.

    Every query sees all of the middle run, which is most of a long document, so that one needs no mask.
    """
    first, last = start[...][:, None], end[...][:, None]

    def visit(tile: Array, carry: T, masked: bool) -> T:
        keys = k[pl.ds(tile * size, size), :]
        scores = _dot(q, keys, turn_b=True) * (scale * LOG2_E)
        if masked:
            at = tile * size + jax.lax.broadcasted_iota(jnp.int32, (1, size), 1)
            scores = jnp.where((first <= at) & (at < last), scores, -jnp.inf)
        return step(scores, keys, v[pl.ds(tile * size, size), :], carry)

    for run in range(3):
        carry = jax.lax.fori_loop(plan[run], plan[run + 1], lambda t, c, run=run: visit(t, c, run != 1), carry)
    return carry


def _unless_idle(busy: Array, adding: bool) -> Callable[[Callable[[], None]], None]:
    """Runs a function at once. A block with nothing to add to running sums neither reads nor writes them."""
    return pl.when(busy) if adding else lambda work: work()


def forward(
    q: Ref, k: Ref, v: Ref, start: Ref, end: Ref, plan: Ref, before: list[Ref], out: Ref, lse: Ref,
    *, scale: float, size: int,
) -> None:  # fmt: skip
    """A normalized (out, lse) is the running softmax's state with a peak of `lse` and a total of 1."""

    def step(scores: Array, _: Array, values: Array, carry: RunningSoftmax) -> RunningSoftmax:
        mixed, peak, total = carry
        higher = jnp.maximum(peak, scores.max(1))
        weights, shrink = jnp.exp2(scores - higher[:, None]), jnp.exp2(peak - higher)
        return mixed * shrink[:, None] + _dot(weights, values), higher, total * shrink + weights.sum(1)

    @_unless_idle(plan[0] < plan[3], bool(before))
    def _() -> None:
        if before:
            mixed, earlier = before[0][...], before[1][...]
        else:
            mixed, earlier = jnp.zeros(out.shape, jnp.float32), jnp.full(lse.shape, NO_KEYS, jnp.float32)
        state = mixed, earlier * LOG2_E, jnp.where(earlier > NO_KEYS, 1.0, 0.0)
        mixed, peak, total = _over_key_tiles(q[...], k, v, start, end, plan, scale, size, step, state)
        out[...] = mixed / jnp.where(total == 0, 1.0, total)[:, None]
        lse[...] = jnp.where(total == 0, NO_KEYS, peak / LOG2_E + jnp.log(total))


def query_gradient(
    q: Ref, k: Ref, v: Ref, start: Ref, end: Ref, plan: Ref, dout: Ref, lse: Ref, delta: Ref, before: list[Ref],
    dq: Ref, *, scale: float, size: int,
) -> None:  # fmt: skip
    @_unless_idle(plan[0] < plan[3], bool(before))
    def _() -> None:
        douts, peaks, deltas = dout[...], lse[...][:, None] * LOG2_E, delta[...][:, None]

        def step(scores: Array, keys: Array, values: Array, total: Array) -> Array:
            return total + _dot(jnp.exp2(scores - peaks) * (_dot(douts, values, turn_b=True) - deltas), keys)

        zeros = jnp.zeros(q.shape, jnp.float32)
        total = scale * _over_key_tiles(q[...], k, v, start, end, plan, scale, size, step, zeros)
        dq[...] = before[0][...] + total if before else total


def key_gradients(
    q: Ref, k: Ref, v: Ref, start: Ref, end: Ref, plan: Ref, dout: Ref, lse: Ref, delta: Ref, before: list[Ref],
    *results: Ref, scale: float, size: int, wanted: tuple[str, ...],
) -> None:  # fmt: skip
    """`wanted` names the results: "dk", "dv" or both.

    Scores are [key, query] here, so that no computed tile has to be transposed.
    """
    at = pl.program_id(0) * k.shape[0] + jax.lax.broadcasted_iota(jnp.int32, (k.shape[0], 1), 0)

    @_unless_idle(plan[0] < plan[1], bool(before))
    def _() -> None:
        keys, values = k[...], v[...]

        def one_head(head: Array, sums: dict[str, Array]) -> dict[str, Array]:
            def visit(tile: Array, sums: dict[str, Array]) -> dict[str, Array]:
                rows = pl.ds(tile * size, size)
                queries, douts = q[rows, head, :], dout[rows, head, :]
                scores = _dot(keys, queries, turn_b=True) * (scale * LOG2_E) - lse[head, rows][None] * LOG2_E
                weights = jnp.exp2(jnp.where((start[rows][None] <= at) & (at < end[rows][None]), scores, -jnp.inf))
                if "dv" in sums:
                    sums = sums | {"dv": sums["dv"] + _dot(weights, douts)}
                if "dk" in sums:
                    dscores = weights * (_dot(values, douts, turn_b=True) - delta[head, rows][None])
                    sums = sums | {"dk": sums["dk"] + _dot(dscores, queries)}
                return sums

            return jax.lax.fori_loop(plan[0], plan[1], visit, sums)

        zeros = {name: jnp.zeros(result.shape, jnp.float32) for name, result in zip(wanted, results, strict=True)}
        sums = jax.lax.fori_loop(0, q.shape[1], one_head, zeros)
        for number, (name, result) in enumerate(zip(wanted, results, strict=True)):
            total = sums[name] * scale if name == "dk" else sums[name]
            result[...] = before[number][...] + total if before else total
