"""Ulysses attention: devices trade tokens for heads, attend over the whole row, and trade back.

    [own tokens, all heads]  ── all-to-all ──▶  [all tokens, own heads]

Where `cp` doesn't divide the key/value heads, they are repeated, and then empty heads are added until it does.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.cp.style import Style
from jaxcp.kernels.base import Keys, PerQuery, Queries, pad_axis
from jaxcp.kernels.mask import Ranges


def share_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, int, int]:
    """(copies of each kv head, padded query heads, padded kv heads): the least work a rank, with the fewest copies."""
    group = heads // kv_heads

    def padded(copies: int) -> tuple[int, int, int]:
        keys = kv_heads * copies + -(kv_heads * copies) % ranks
        return copies, keys * (group // copies), keys

    return min((padded(copies) for copies in range(1, group + 1) if group % copies == 0), key=lambda way: way[1])


class Ulysses(Style):
    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Ranges) -> tuple[Queries, PerQuery]:
        heads = q.shape[2]
        k, v, q = self._spread(k, v, q)
        out, lse = self.kernel.forward(q, k, v, self._whole(ranges), self.scale)
        return self._bring_home(out.astype(q.dtype), heads), self._bring_home(lse, heads)

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Ranges, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> tuple[Queries, Keys, Keys]:
        heads, (batch, tokens, kv_heads, dim) = q.shape[2], k.shape
        copies = share_heads(heads, kv_heads, self.layout.ranks)[0]

        def sum_copies(x: Array) -> Array:
            x = self._bring_home(x if copies > 1 else x.astype(k.dtype), kv_heads * copies)
            return x.reshape(batch, tokens, kv_heads, copies, dim).sum(3)

        k, v, q, dout, lse, delta = self._spread(k, v, q, dout, lse, delta)
        dq, dk, dv = self.kernel.backward(q, k, v, self._whole(ranges), self.scale, dout, lse, delta)
        return self._bring_home(dq.astype(q.dtype), heads), sum_copies(dk), sum_copies(dv)

    def _spread(self, k: Keys, v: Keys, q: Queries, *like_q: Array) -> list[Array]:
        """Each with all tokens and this rank's heads."""
        copies, heads, kv_heads = share_heads(q.shape[2], k.shape[2], self.layout.ranks)
        keys = [pad_axis(jnp.repeat(x, copies, axis=2), 2, kv_heads) for x in (k, v)]
        padded = [*keys, *(pad_axis(x, 2, heads) for x in (q, *like_q))]
        return [self.in_text_order(jax.lax.all_to_all(x, self.axis, 2, 1, tiled=True)) for x in padded]

    def _bring_home(self, x: Array, heads: int) -> Array:
        return jax.lax.all_to_all(self.in_dealt_order(x), self.axis, 1, 2, tiled=True)[:, :, :heads]

    def _whole(self, ranges: Ranges) -> Ranges:
        return Ranges(*(self.in_text_order(jax.lax.all_gather(x, self.axis, axis=1, tiled=True)) for x in ranges))
