"""Ring attention, as one device runs it inside `shard_map`.

Queries stay. Blocks of keys and values, with their heads unrepeated, go round: at hop `h`, rank `r` holds the block of
rank `r - h`. Each transfer starts before the work that hides it, and at most two blocks are alive.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxcp.cp.style import Style
from jaxcp.kernels.base import NO_KEYS, Keys, PerQuery, Queries
from jaxcp.kernels.mask import Ranges

Arrays = list[Array]
Gradients = tuple[Queries, Keys, Keys]
Partial = tuple[Queries, PerQuery]
T = TypeVar("T")


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the keys of both, from the float32 (out, lse) of each."""
    (out_a, lse_a), (out_b, lse_b) = a, b
    share = jax.nn.sigmoid(lse_b - lse_a)[..., None]
    return out_a + share * (out_b - out_a), jnp.logaddexp(lse_a, lse_b)


class Ring(Style):
    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Ranges) -> Partial:
        def attend(hop: ArrayLike, block: Arrays) -> Partial:
            return self.kernel.forward(q, block[0], block[1], self._on_block(ranges, hop), self.scale)

        def one_hop(hop: Array, carry: tuple[Arrays, Partial]) -> tuple[Arrays, Partial]:
            block, partial = carry
            block, more = self._pass_on(block, meanwhile=attend(hop, block))
            return block, merge(partial, more)

        last = self.layout.ranks - 1
        if last == 0:
            return attend(0, [k, v])
        nothing = jnp.zeros(q.shape, jnp.float32), jnp.full(q.shape[:-1], NO_KEYS, jnp.float32)
        block, partial = jax.lax.fori_loop(0, last, one_hop, ([k, v], nothing))
        return merge(partial, attend(last, block))

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Ranges, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> Gradients:
        """A block's float32 gradient follows it round, one hop behind, and so comes home one transfer after it.

        The rank's work on its own block is done in two parts, to hide the first transfer and that last one.
        """

        def gradients(hop: ArrayLike, block: Arrays, ranges: Ranges) -> Gradients:
            on_block = self._on_block(ranges, hop)
            return self.kernel.backward(q, block[0], block[1], on_block, self.scale, dout, lse, delta)

        def one_hop(hop: Array, carry: tuple[Arrays, Gradients]) -> tuple[Arrays, Gradients]:
            block, (dq, dk, dv) = carry
            (*block, dk, dv), more = self._pass_on([*block, dk, dv], meanwhile=gradients(hop, block, ranges))
            return block, (dq + more[0], dk + more[1], dv + more[2])

        if self.layout.ranks == 1:
            return gradients(0, [k, v], ranges)
        early = jnp.arange(q.shape[1])[None] < self.layout.rounds * 2 // 3 * self.layout.chunk  # about half the work
        carry = self._pass_on([k, v], meanwhile=gradients(0, [k, v], ranges.only(early)))
        own, (dq, dk, dv) = jax.lax.fori_loop(1, self.layout.ranks, one_hop, carry)
        (dk, dv), more = self._pass_on([dk, dv], meanwhile=gradients(0, own, ranges.only(~early)))
        return dq + more[0], dk + more[1], dv + more[2]

    def _pass_on(self, arrays: Arrays, meanwhile: T) -> tuple[Arrays, T]:
        """Send `arrays` to the next rank, and take the last rank's, while `meanwhile` is computed.

        XLA keeps one collective in flight at a time, so they travel as one parcel of raw bits. The barrier keeps
        it from waiting for the parcel any sooner than for the work.
        """
        ranks, word = self.layout.ranks, jnp.dtype(f"uint{8 * min(x.dtype.itemsize for x in arrays)}")
        parts = [x.view(word) for x in arrays]
        onward = [(rank, (rank + 1) % ranks) for rank in range(ranks)]
        parcel = jax.lax.ppermute(jnp.concatenate(parts, axis=-1), self.axis, onward)
        parcel, meanwhile = jax.lax.optimization_barrier((parcel, meanwhile))
        arrived = jax.lax.split(parcel, [part.shape[-1] for part in parts], axis=parcel.ndim - 1)
        return [part.view(x.dtype) for part, x in zip(arrived, arrays, strict=True)], meanwhile

    def _on_block(self, ranges: Ranges, hop: ArrayLike) -> Ranges:
        """Ranges of the row, as ranges of the block that is here at `hop`."""
        owner = (jax.lax.axis_index(self.axis) - hop) % self.layout.ranks
        return Ranges(*(self.layout.count_before(bound, owner) for bound in ranges))
