"""Flash attention in plain XLA loops, which run on any device.

    for each tile of queries:                  the heads of a group are folded into the tile's rows,
        for each key tile that it touches:     so that one matrix product serves them all
            scores → running softmax

The inner loop's bounds come from the ranges, so a tile that no query sees costs nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcp.kernels.attention.interface import (
    NO_KEYS,
    NO_SUMS,
    Gradients,
    Kernel,
    Keys,
    Partial,
    PerQuery,
    Queries,
    Sums,
    add_gradients,
    merge,
)
from jaxcp.kernels.attention.mask import Mask, Ranges, all_ranges, key_tiles
from jaxcp.kernels.base import Tiling, contract, even_parts, pad_axis

T = TypeVar("T")


@dataclass(frozen=True)
class _Tiling(Tiling):
    """With a group's heads folded into a tile's rows: [batch, tokens, heads, …] ⇄ [tiles, kv_heads, rows, …]."""

    kv_heads: int

    @classmethod
    def of(cls, x: Array, kv_heads: int, largest: int) -> "_Tiling":
        count, size = even_parts(x.shape[1], largest)
        return cls(len(x), x.shape[1], count, min(largest, size + -size % 8), kv_heads)

    def cut(self, x: Array, fill: int = 0) -> Array:
        return super().cut(x, fill).swapaxes(1, 2).reshape(self.batch * self.count, self.kv_heads, -1, *x.shape[3:])

    def join(self, tiles: Array) -> Array:
        return super().join(tiles.reshape(len(tiles), -1, self.size, *tiles.shape[3:]).swapaxes(1, 2))


def _plan(mask: Mask, queries: _Tiling, keys: _Tiling) -> tuple[Ranges, Ranges]:
    """For each query tile and range: its queries' keys, and its key tiles. Both count through the rows of the batch."""
    row = jnp.arange(queries.batch)[None, :, None] * (keys.count * keys.size)
    ranges = jax.tree.map(lambda *bounds: jnp.stack(bounds), *all_ranges(mask))
    flat = Ranges(*((pad_axis(x, 2, queries.count * queries.size) + row).reshape(len(x), -1) for x in ranges))
    by_tile = Ranges(*(bound.reshape(len(bound), -1, queries.size) for bound in flat))
    return jax.tree.map(lambda x: x.swapaxes(0, 1), (by_tile, key_tiles(flat, queries.size, keys.size)))


def _over_key_tiles(step: Callable[[Ranges, Array, T], T], ranges: Ranges, visits: Ranges, carry: T) -> T:
    """One loop goes through the tiles of all the ranges, so that more ranges make no more code."""
    if len(visits.start) == 1:
        ranges, visits = jax.tree.map(lambda x: x[0], (ranges, visits))
        return jax.lax.fori_loop(visits.start, visits.end, partial(step, ranges), carry)
    ends = jnp.cumsum(visits.end - visits.start)

    def visit(turn: Array, carry: T) -> T:
        own, stop, end = jax.tree.map(partial(_at, index=(ends <= turn).sum()), (ranges, visits.end, ends))
        return step(own, stop - (end - turn), carry)

    return jax.lax.fori_loop(0, ends[-1], visit, carry)


def _visible(ranges: Ranges, tile: Array, scores: Float[Array, "kv_heads rows keys"]) -> Bool[Array, "1 rows keys"]:
    _, rows, keys = scores.shape
    folded = Ranges(*(jnp.tile(bound, rows // len(bound)) for bound in ranges))
    return folded.sees(tile * keys + jnp.arange(keys))[None]


def _at(tiles: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(tiles, index, keepdims=False, allow_negative_indices=False)


def _add_at(tiles: Array, index: Array, more: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(tiles, _at(tiles, index) + more, index, 0, allow_negative_indices=False)


@dataclass(frozen=True)
class XlaKernel(Kernel):
    name = "xla"
    tile: int = 256

    def forward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float,
        *, window: int | None = None, into: Partial | None = None, rounded: bool = False,
    ) -> Partial:  # fmt: skip
        return merge(into, self._forward(q, k, v, mask, scale))

    def backward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery,
        *, window: int | None = None, into: Sums = NO_SUMS, rounded: bool = False,
    ) -> Gradients:  # fmt: skip
        return add_gradients(into, self._backward(q, k, v, mask, scale, dout, lse, delta))

    def _forward(self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float) -> Partial:
        queries, keys = (_Tiling.of(x, k.shape[2], self.tile) for x in (q, k))
        k, v = keys.cut(k), keys.cut(v)

        def query_tile(inputs: tuple[Array, Ranges, Ranges]) -> tuple[Array, Array]:
            q, ranges, visits = inputs

            def key_tile(ranges: Ranges, tile: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                out, peak, total = carry
                scores = contract("hqd,hkd->hqk", q, _at(k, tile)) * scale
                scores = jnp.where(_visible(ranges, tile, scores), scores, -jnp.inf)
                higher = jnp.maximum(peak, scores.max(-1))
                weights, shrink = jnp.exp(scores - higher[..., None]), jnp.exp(peak - higher)
                out = out * shrink[..., None] + contract("hqk,hkd->hqd", weights.astype(v.dtype), _at(v, tile))
                return out, higher, total * shrink + weights.sum(-1)

            out = jnp.zeros((*q.shape[:-1], v.shape[-1]), jnp.float32)
            out, peak, total = _over_key_tiles(key_tile, ranges, visits, (out, out[..., 0] + NO_KEYS, out[..., 0]))
            total = jnp.where(total == 0, 1, total)
            return out / total[..., None], peak + jnp.log(total)

        out, lse = jax.lax.map(query_tile, (queries.cut(q), *_plan(mask, queries, keys)))
        return queries.join(out), queries.join(lse)

    def _backward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> Gradients:
        queries, keys = (_Tiling.of(x, k.shape[2], self.tile) for x in (q, k))
        k, v = keys.cut(k), keys.cut(v)

        def query_tile(
            dkv: tuple[Array, Array], inputs: tuple[list[Array], Ranges, Ranges]
        ) -> tuple[tuple[Array, Array], Array]:
            (q, dout, lse, delta), ranges, visits = inputs
            # dk and dv are built transposed: these two are turned once here, or each tile's scores would have to be.
            q_t, dout_t = jax.lax.optimization_barrier((q.mT, dout.mT))

            def key_tile(ranges: Ranges, tile: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                dq, dk, dv = carry
                scores = contract("hqd,hkd->hqk", q, _at(k, tile)) * scale
                weights = jnp.exp(jnp.where(_visible(ranges, tile, scores), scores - lse[..., None], -jnp.inf))
                dweights = contract("hqd,hkd->hqk", dout, _at(v, tile))
                dscores = (weights * (dweights - delta[..., None]) * scale).astype(q.dtype)
                return (
                    dq + contract("hqk,hkd->hqd", dscores, _at(k, tile)),
                    _add_at(dk, tile, contract("hdq,hqk->hdk", q_t, dscores)),
                    _add_at(dv, tile, contract("hdq,hqk->hdk", dout_t, weights.astype(dout.dtype))),
                )

            dq, dk, dv = _over_key_tiles(key_tile, ranges, visits, (jnp.zeros(q.shape, jnp.float32), *dkv))
            return (dk, dv), dq

        zeros = jnp.zeros(k.mT.shape, jnp.float32), jnp.zeros(v.mT.shape, jnp.float32)
        tiles = [queries.cut(x) for x in (q, dout, lse, delta)]
        (dk, dv), dq = jax.lax.scan(query_tile, zeros, (tiles, *_plan(mask, queries, keys)))
        return queries.join(dq), keys.join(dk.mT), keys.join(dv.mT)
