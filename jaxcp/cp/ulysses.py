"""Ulysses attention: a group of neighbouring ranks trades tokens for heads, attends, and trades back.

    [own tokens, all heads]  ── all-to-all ──▶  [the group's tokens, own heads]

A group of all the ranks then has the whole row. Smaller groups run the ring between them, which is the hybrid style:
each rank passes the keys of its own heads to its counterpart in the next group.

Where the group's size doesn't divide the key/value heads, they are repeated, and then empty heads are added until it
does.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcp.cp.layout import Layout
from jaxcp.cp.style import Style
from jaxcp.kernels.attention.interface import Gradients, Keys, Partial, PerQuery, Queries
from jaxcp.kernels.attention.latent import LatentQueries
from jaxcp.kernels.attention.mask import Mask
from jaxcp.kernels.base import pad_axis


def share_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, int, int]:
    """(copies of each kv head, padded query heads, padded kv heads): the least work a rank, with the fewest copies."""
    group = heads // kv_heads

    def padded(copies: int) -> tuple[int, int, int]:
        keys = kv_heads * copies + -(kv_heads * copies) % ranks
        return copies, keys * (group // copies), keys

    return min((padded(copies) for copies in range(1, group + 1) if group % copies == 0), key=lambda way: way[1])


@dataclass(frozen=True)
class Ulysses:
    axis: str
    layout: Layout  # of a group's tokens on its ranks
    inner: Style  # between the groups

    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Mask) -> Partial:
        heads = q.shape[2]
        k, v, q = self._spread(k, v, q)
        out, lse = self.inner.forward(q, k, v, self._of_group(ranges))
        return self._bring_home(out.astype(q.dtype), heads), self._bring_home(lse, heads)

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Mask, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> Gradients:
        heads, (batch, tokens, kv_heads, _) = q.shape[2], k.shape
        copies = share_heads(heads, kv_heads, self.layout.ranks)[0]

        def sum_copies(x: Array) -> Array:
            x = self._bring_home(x if copies > 1 else x.astype(k.dtype), kv_heads * copies)
            return x.reshape(batch, tokens, kv_heads, copies, -1).sum(3)

        k, v, q, dout, lse, delta = self._spread(k, v, q, dout, lse, delta)
        dq, dk, dv = self.inner.backward(q, k, v, self._of_group(ranges), dout, lse, delta)
        return self._query_gradient(dq, q.dtype, heads), sum_copies(dk), sum_copies(dv)

    def _query_gradient(self, dq: Any, dtype: Any, heads: int) -> Any:
        if not isinstance(dq, LatentQueries):
            return self._bring_home(dq.astype(dtype), heads)
        owned = len(dq.up)
        dup = jnp.zeros((self.layout.ranks * owned, *dq.up.shape[1:]))
        dup = jax.lax.dynamic_update_slice_in_dim(dup, dq.up, self._rank * owned, 0)
        return LatentQueries(self._query_gradient(dq.q, dtype, heads), dup[:heads])

    def _spread(self, k: Keys, v: Keys, q: Any, *like_q: Array) -> list[Any]:
        """Each with the group's tokens and this rank's heads."""
        copies, heads, kv_heads = share_heads(q.shape[2], k.shape[2], self.layout.ranks)
        if isinstance(q, LatentQueries):
            owned = heads // self.layout.ranks
            up = jax.lax.dynamic_slice_in_dim(pad_axis(q.up, 0, heads), self._rank * owned, owned)
            k, v, q, *rest = self._spread(k, v, q.q, *like_q)
            return [k, v, LatentQueries(q, up), *rest]
        keys = [pad_axis(jnp.repeat(x, copies, axis=2), 2, kv_heads) for x in (k, v)]
        padded = [*keys, *(pad_axis(x, 2, heads) for x in (q, *like_q))]
        return [self.layout.in_text_order(self._trade(x, 2, 1)) for x in padded]

    def _bring_home(self, x: Array, heads: int) -> Array:
        return self._trade(self.layout.in_shard_order(x), 1, 2)[:, :, :heads]

    def _trade(self, x: Array, split: int, joined: int) -> Array:
        return jax.lax.all_to_all(x, self.axis, split, joined, axis_index_groups=self._groups(), tiled=True)

    def _of_group(self, ranges: Mask) -> Mask:
        gathered = jax.lax.all_gather(ranges, self.axis, axis_index_groups=self._groups(), axis=1, tiled=True)
        return jax.tree.map(self.layout.in_text_order, gathered)

    @property
    def _rank(self) -> Array:
        """In its group."""
        return jax.lax.axis_index(self.axis) % self.layout.ranks

    def _groups(self) -> list[list[int]]:
        return np.arange(jax.lax.axis_size(self.axis)).reshape(-1, self.layout.ranks).tolist()
