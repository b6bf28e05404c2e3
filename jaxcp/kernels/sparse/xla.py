"""Sparse attention in plain XLA loops, which run on any device.

    choosing     for each tile of queries: score a block of keys, and merge it into the running top-k
    attending    for a few queries at a time: gather their chosen keys, and take one softmax over them

Ranges of keys go to the dense kernel, whose tiles share them among many queries.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.kernels.attention.interface import NO_KEYS, Partial, PerQuery, Queries
from jaxcp.kernels.attention.mask import Ranges, TreeRanges, key_tiles
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.base import Tiling, contract, even_parts, pad_axis, pad_to_multiple
from jaxcp.kernels.sparse.interface import NONE, Chosen, Matrices, Selection, SharedKeys


@dataclass(frozen=True)
class XlaSparse:
    name: ClassVar[str] = "xla"
    tile: int = 128  # of queries, and of keys, for scores and for ranges
    tiles_in_block: int = 64  # of keys, between two merges of the top-k
    gathered: int = 2**20  # numbers of gathered keys at a time

    def choose(
        self, q: Queries, weights: PerQuery, keys: SharedKeys, candidates: tuple[Ranges, ...], top_k: int
    ) -> Chosen:
        tiles, size = _tiling(q, self.tile), min(self.tile, keys.shape[1])
        in_block = min(self.tiles_in_block, -(-keys.shape[1] // size))
        keys = pad_to_multiple(keys, 1, size)

        def query_tile(inputs: tuple[Array, Array, Array, tuple[Ranges, ...]]) -> Array:
            row, q, weights, candidates = inputs
            together = jax.tree.map(lambda *bounds: jnp.concatenate(bounds), *candidates)
            (first,), (stop,) = key_tiles(together, len(together.start), size)

            def one_block(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
                start = first + block * in_block

                def key_tile(tile: Array, scores: Array) -> Array:
                    own = jax.lax.dynamic_slice(keys, (row, tile * size, 0), (1, size, keys.shape[2]))[0]
                    seen = reduce(jnp.logical_or, (each.sees(tile * size + jnp.arange(size)) for each in candidates))
                    unseen = jnp.full(seen.shape, -jnp.inf)  # between a tree's ranges, whole tiles are
                    more = jax.lax.cond(
                        seen.any(), lambda: jnp.where(seen, index_scores(q, weights, own), unseen), lambda: unseen
                    )
                    return jax.lax.dynamic_update_slice_in_dim(scores, more, top_k + (tile - start) * size, 1)

                scores = pad_axis(best[0], 1, top_k + in_block * size, -jnp.inf)
                scores = jax.lax.fori_loop(start, jnp.minimum(start + in_block, stop), key_tile, scores)
                highest, at = jax.lax.top_k(scores, top_k)  # of equals it takes the first
                kept = jnp.take_along_axis(best[1], jnp.minimum(at, top_k - 1), 1, mode="promise_in_bounds")
                return highest, jnp.where(at < top_k, kept, start * size + at - top_k)

            nothing = jnp.full((len(q), top_k), -jnp.inf), jnp.full((len(q), top_k), NONE)
            return jax.lax.fori_loop(0, -((first - stop) // in_block), one_block, nothing)[1]

        inputs = tiles.rows(), *jax.tree.map(tiles.cut, (q, weights, candidates))
        return tiles.join(jax.lax.map(query_tile, inputs))

    def forward(self, q: Queries, keys: SharedKeys, selection: Selection, scale: float, value_dim: int) -> Partial:
        found = None if selection.chosen is None else self._on_chosen(q, keys, selection.chosen, scale, value_dim)
        if selection.ranges:
            found = self._dense.forward(q, *_one_head(keys, value_dim), _as_mask(selection), scale, into=found)
        assert found is not None
        return found[0].astype(q.dtype), found[1]

    def backward(
        self, q: Queries, keys: SharedKeys, selection: Selection, scale: float,
        dout: Queries, lse: PerQuery, delta: PerQuery,
    ) -> tuple[Queries, SharedKeys]:  # fmt: skip
        if selection.chosen is None:
            dq, dkeys = jnp.zeros(q.shape), jnp.zeros(keys.shape)
        else:
            dq, dkeys = self._of_chosen(q, keys, selection.chosen, scale, dout, lse, delta)
        if selection.ranges:
            given = q, *_one_head(keys, dout.shape[3]), _as_mask(selection), scale, dout, lse, delta
            dq, dk, dv = self._dense.backward(*given, into=(dq, None, None))
            dkeys += (dk + pad_axis(dv, 3, dk.shape[3]))[:, :, 0]
        return dq.astype(q.dtype), dkeys

    def balance(self, matrices: Matrices, rounds: int, eps: float) -> Matrices:
        @partial(jax.checkpoint, prevent_cse=False)
        def both_ways(matrices: Matrices, _: None) -> tuple[Matrices, None]:
            return normalized(normalized(matrices, 1, eps), 0, eps), None

        return jax.lax.scan(both_ways, matrices, length=rounds)[0]

    @property
    def _dense(self) -> XlaKernel:
        return XlaKernel(self.tile)

    def _on_chosen(self, q: Queries, keys: SharedKeys, chosen: Chosen, scale: float, value_dim: int) -> Partial:
        tiles, table = self._gathering(q, keys, chosen), keys.reshape(-1, keys.shape[2])

        def attend(inputs: tuple[Array, Array, Array]) -> Partial:
            row, q, chosen = inputs
            own = _take(table, row * keys.shape[1] + jnp.maximum(chosen, 0))
            scores = jnp.where(chosen[:, None] == NONE, -jnp.inf, contract("thd,tkd->thk", q, own) * scale)
            peak = jnp.maximum(scores.max(2), NO_KEYS)
            weights = jnp.exp(scores - peak[..., None])
            total = jnp.maximum(weights.sum(2), 1)  # the peak's own weight is 1
            out = contract("thk,tkd->thd", weights.astype(q.dtype), own)[..., :value_dim]
            return out / total[..., None], peak + jnp.log(total)

        out, lse = jax.lax.map(attend, (tiles.rows(), tiles.cut(q), tiles.cut(chosen, NONE)))
        return tiles.join(out), tiles.join(lse)

    def _of_chosen(
        self, q: Queries, keys: SharedKeys, chosen: Chosen, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> tuple[Queries, SharedKeys]:
        tiles, table = self._gathering(q, keys, chosen), keys.reshape(-1, keys.shape[2])

        def add_gradients(dtable: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
            row, chosen, q, dout, lse, delta = inputs
            at = row * keys.shape[1] + jnp.maximum(chosen, 0)
            # Keys are also values, so `q` and `dout` meet them in one product, here and on the way back.
            own, both = _take(table, at), jnp.concatenate([q, pad_axis(dout, 2, q.shape[2])], axis=1)
            scores, dweights = jnp.split(contract("thd,tkd->thk", both, own), 2, axis=1)
            weights = jnp.exp(jnp.where(chosen[:, None] == NONE, -jnp.inf, scores * scale - lse[..., None]))
            dscores = (weights * (dweights - delta[..., None]) * scale).astype(q.dtype)
            down = contract("thk,thd->tkd", jnp.concatenate([dscores, weights.astype(q.dtype)], axis=1), both)
            dtable = dtable.at[at].add(down, mode="promise_in_bounds", wrap_negative_indices=False)
            return dtable, contract("thk,tkd->thd", dscores, own)

        inputs = tiles.rows(), tiles.cut(chosen, NONE), *map(tiles.cut, (q, dout, lse, delta))
        dtable, dq = jax.lax.scan(add_gradients, jnp.zeros(table.shape), inputs)
        return tiles.join(dq), dtable.reshape(keys.shape)

    def _gathering(self, q: Queries, keys: SharedKeys, chosen: Chosen) -> Tiling:
        return _tiling(q, max(self.gathered // (chosen.shape[2] * keys.shape[2]), 1))


def normalized(matrices: Matrices, axis: int, eps: float) -> Matrices:
    return matrices / (sum(jnp.split(matrices, len(matrices), axis)) + eps)


def index_scores(q: Array, weights: Array, keys: Array) -> Array:
    """[queries, keys]. A weight below 0 can make a score -0, which a sort would tell from 0."""
    scores = (jax.nn.relu(contract("qhd,kd->qhk", q, keys)) * weights[..., None]).sum(1)
    return jnp.where(scores == 0, 0, scores)


def _tiling(q: Queries, largest: int) -> Tiling:
    return Tiling(len(q), q.shape[1], *even_parts(q.shape[1], largest))


def _as_mask(selection: Selection) -> TreeRanges:
    return TreeRanges(selection.ranges[-1], selection.ranges[:-1])


def _one_head(keys: SharedKeys, value_dim: int) -> tuple[Array, Array]:
    return keys[:, :, None], keys[:, :, None, :value_dim]


def _take(table: Array, at: Array) -> Array:
    return table.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
