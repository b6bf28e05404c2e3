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
    heads: int  # on a device, before they are traded
    kv_heads: int

    def arrange(self, q: Queries, k: Keys, v: Keys, ranges: Mask) -> tuple[Queries, Keys, Keys, Mask]:
        """With the group's tokens and this rank's heads, as both passes take them."""
        copies, heads, kv_heads = self._shared
        # The mask goes first. Left until attention needs it, it would wait behind the next layer's weights.
        k, ranges = jax.lax.optimization_barrier((k, self._of_group(ranges)))
        k, v = (self._spread(jnp.repeat(x, copies, axis=2), kv_heads) for x in (k, v))
        return self._spread(q, heads), k, v, ranges

    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Mask) -> Partial:
        out, lse = self.inner.forward(self._with_own_up(q), k, v, ranges)
        return self._bring_home(out.astype(q.dtype), self.heads), self._bring_home(lse, self.heads)

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Mask, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> Gradients:
        copies, heads, _ = self._shared

        def sum_copies(x: Array) -> Array:
            x = self._bring_home(x if copies > 1 else x.astype(k.dtype), self.kv_heads * copies)
            return x.reshape(*x.shape[:2], self.kv_heads, copies, -1).sum(3)

        given = self._spread(dout, heads), *jnp.unstack(self._spread(jnp.stack([lse, delta], -1), heads), axis=-1)
        dq, dk, dv = self.inner.backward(self._with_own_up(q), k, v, ranges, *given)
        return self._query_gradient(dq, q.dtype), sum_copies(dk), sum_copies(dv)

    def _query_gradient(self, dq: Any, dtype: Any) -> Any:
        if not isinstance(dq, LatentQueries):
            return self._bring_home(dq.astype(dtype), self.heads)
        owned = len(dq.up)
        dup = jnp.zeros((self.layout.ranks * owned, *dq.up.shape[1:]))
        dup = jax.lax.dynamic_update_slice_in_dim(dup, dq.up, self._rank * owned, 0)
        return LatentQueries(self._query_gradient(dq.q, dtype), dup[: self.heads])

    def _with_own_up(self, q: Any) -> Any:
        if not isinstance(q, LatentQueries):
            return q
        owned, up = q.shape[2], pad_axis(q.up, 0, self._shared[1])
        return q._replace(up=jax.lax.dynamic_slice_in_dim(up, self._rank * owned, owned))

    @property
    def _shared(self) -> tuple[int, int, int]:
        return share_heads(self.heads, self.kv_heads, self.layout.ranks)

    def _spread(self, x: Array, heads: int) -> Array:
        return self.layout.in_text_order(self._trade(pad_axis(x, 2, heads), 2, 1))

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
