"""Ring attention, as one device runs it inside `shard_map`.

Queries stay. Blocks of keys and values, with their heads unrepeated, go round: at hop `h`, rank `r` holds the block of
rank `r - h`. Each transfer starts before the work that hides it, and at most two blocks are alive.
"""

from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxcp.cp.layout import Layout
from jaxcp.kernels.base import NO_KEYS, Kernel, Keys, PerQuery, Queries
from jaxcp.kernels.mask import Ranges

Block = tuple[Keys, Keys]
Partial = tuple[Queries, PerQuery]
T = TypeVar("T")


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the keys of both, from the float32 (out, lse) of each."""
    (out_a, lse_a), (out_b, lse_b) = a, b
    share = jax.nn.sigmoid(lse_b - lse_a)[..., None]
    return out_a + share * (out_b - out_a), jnp.logaddexp(lse_a, lse_b)


@dataclass(frozen=True)
class Ring:
    axis: str
    layout: Layout
    kernel: Kernel
    scale: float

    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Ranges) -> Partial:
        def attend(hop: ArrayLike, block: Block) -> Partial:
            return self.kernel.forward(q, *block, self._on_block(ranges, hop), self.scale)

        def one_hop(hop: Array, carry: tuple[Block, Partial]) -> tuple[Block, Partial]:
            block, partial = carry
            return self._pass_on(block), merge(partial, attend(hop, block))

        last = self.layout.ranks - 1
        if last == 0:
            return attend(0, (k, v))
        nothing = jnp.zeros(q.shape, jnp.float32), jnp.full(q.shape[:-1], NO_KEYS, jnp.float32)
        block, partial = jax.lax.fori_loop(0, last, one_hop, ((k, v), nothing))
        return merge(partial, attend(last, block))

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Ranges, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> tuple[Queries, Keys, Keys]:
        """A block's float32 gradient follows it round, one hop behind, and so comes home one transfer after it.

        The rank's work on its own block is done in two parts, to hide the first transfer and that last one.
        """

        def gradients(hop: ArrayLike, block: Block, ranges: Ranges) -> tuple[Queries, Keys, Keys]:
            return self.kernel.backward(q, *block, self._on_block(ranges, hop), self.scale, dout, lse, delta)

        def add(so_far: tuple[Array, ...], more: tuple[Array, ...]) -> tuple[Queries, Keys, Keys]:
            dq, (dk, dv) = so_far[0], self._pass_on(so_far[1:])
            return dq + more[0], dk + more[1], dv + more[2]

        def one_hop(hop: Array, carry: tuple[Block, tuple[Array, ...]]) -> tuple[Block, tuple[Array, ...]]:
            block, so_far = carry
            return self._pass_on(block), add(so_far, gradients(hop, block, ranges))

        if self.layout.ranks == 1:
            return gradients(0, (k, v), ranges)
        early = jnp.arange(q.shape[1])[None] < self.layout.rounds * 2 // 3 * self.layout.chunk  # about half the work
        carry = self._pass_on((k, v)), gradients(0, (k, v), ranges.only(early))
        own, so_far = jax.lax.fori_loop(1, self.layout.ranks, one_hop, carry)
        return add(so_far, gradients(0, own, ranges.only(~early)))

    def _pass_on(self, arrays: T) -> T:
        ranks = self.layout.ranks
        return jax.lax.ppermute(arrays, self.axis, [(rank, (rank + 1) % ranks) for rank in range(ranks)])

    def _on_block(self, ranges: Ranges, hop: ArrayLike) -> Ranges:
        """Ranges of the row, as ranges of the block that is here at `hop`."""
        owner = (jax.lax.axis_index(self.axis) - hop) % self.layout.ranks
        return Ranges(*(self.layout.count_before(bound, owner) for bound in ranges))
