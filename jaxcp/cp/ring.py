"""Ring attention, as one device runs it inside `shard_map`.

Queries stay. Blocks of keys and values, with their heads unrepeated, go round: at hop `h`, rank `r` holds the block of
rank `r - h`. Each transfer starts before the work that hides it, and at most two blocks are alive. A short window
reaches only the nearest ranks on both sides, and so takes only the hops from `-reach` to `reach`.
"""

from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxcp.cp.layout import Layout
from jaxcp.cp.style import LayerAttention
from jaxcp.kernels.attention.interface import NO_SUMS, Gradients, Keys, Partial, PerQuery, Queries, Sums
from jaxcp.kernels.attention.latent import no_keys_yet
from jaxcp.kernels.attention.mask import Mask, Ranges

Arrays = list[Array]
T = TypeVar("T")


def hops(layout: Layout, window: int | None) -> range:
    reach = layout.reach(window)
    return range(-reach, reach + 1) if 0 < reach < layout.ranks / 2 - 1 else range(layout.ranks)


@dataclass(frozen=True)
class Ring:
    axis: str
    layout: Layout  # under the hybrid style, each of its ranks is a group of devices
    layer: LayerAttention

    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Mask) -> Partial:
        kernel, route = self.layer.kernel(q, k, v, self.layout.ranks), self._route(ranges)

        def attend(hop: ArrayLike, block: Arrays, into: Partial) -> Partial:
            on_block = self._on_block(ranges, hop)
            return kernel.forward(q, block[0], block[1], on_block, self.layer.scale, window=self._window, into=into)

        def one_hop(hop: Array, carry: tuple[Arrays, Partial]) -> tuple[Arrays, Partial]:
            return self._pass_on(carry[0], meanwhile=attend(hop, *carry))

        if self.layout.ranks == 1:
            return kernel.forward(q, k, v, ranges, self.layer.scale, window=self._window, rounded=True)
        block, _ = self._pass_on([k, v], None, steps=route[0])
        return attend(route[-1], *jax.lax.fori_loop(route[0], route[-1], one_hop, (block, no_keys_yet(q, v))))

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Mask, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> Gradients:
        """The kernel adds to dq in place. A block's float32 gradient follows the block round, one hop behind.

        It arrives only while that block's work is done, so the two are added afterwards, and it comes home one transfer
        after the last hop. The work on the first block is done in two parts, to hide the first transfer and that one.
        """
        kernel, route = self.layer.kernel(q, k, v, self.layout.ranks), self._route(ranges)

        def gradients(hop: ArrayLike, block: Arrays, ranges: Mask, into: Sums = NO_SUMS) -> Gradients:
            given = q, block[0], block[1], self._on_block(ranges, hop), self.layer.scale, dout, lse, delta
            return kernel.backward(*given, window=self._window, into=into)

        def one_hop(hop: Array, carry: tuple[Arrays, Gradients]) -> tuple[Arrays, Gradients]:
            block, (dq, dk, dv) = carry
            work = gradients(hop, block, ranges, (dq, None, None))
            (*block, dk, dv), (dq, more_dk, more_dv) = self._pass_on([*block, dk, dv], meanwhile=work)
            return block, (dq, dk + more_dk, dv + more_dv)

        if self.layout.ranks == 1:
            return kernel.backward(
                q, k, v, ranges, self.layer.scale, dout, lse, delta, window=self._window, rounded=True
            )
        # Half a causal block is no causal block, and a short window has too little work to hide anything.
        in_parts = not kernel.needs_stripes and route[0] == 0
        first_part = self.layout.rounds * 2 // 3 * self.layout.chunk if in_parts else q.shape[1]  # half the work
        early = jnp.arange(q.shape[1])[None] < first_part
        block, _ = self._pass_on([k, v], None, steps=route[0])
        carry = self._pass_on(block, meanwhile=gradients(route[0], block, ranges.only(early)))
        own, (dq, dk, dv) = jax.lax.fori_loop(route[1], route.stop, one_hop, carry)
        if not in_parts:
            (dk, dv), dq = self._pass_on([dk, dv], dq, steps=-route[-1])
            return dq, dk, dv
        work = gradients(0, own, ranges.only(~early), (dq, None, None))
        (dk, dv), (dq, more_dk, more_dv) = self._pass_on([dk, dv], meanwhile=work)
        return dq, dk + more_dk, dv + more_dv

    def _pass_on(self, arrays: Arrays, meanwhile: T, steps: int = 1) -> tuple[Arrays, T]:
        """Send `arrays` so many ranks onward, and take those that arrive, while `meanwhile` is computed.

        They travel as one parcel of raw bits, since by default XLA keeps one collective in flight. The barrier keeps
        it from waiting for the parcel any sooner than for the work.
        """
        if steps == 0:
            return arrays, meanwhile
        devices, word = jax.lax.axis_size(self.axis), jnp.dtype(f"uint{8 * min(x.dtype.itemsize for x in arrays)}")
        parts = [x.view(word) for x in arrays]
        onward = [(device, (device + steps * self._stride) % devices) for device in range(devices)]
        parcel = jax.lax.ppermute(jnp.concatenate(parts, axis=-1), self.axis, onward)
        parcel, meanwhile = jax.lax.optimization_barrier((parcel, meanwhile))
        arrived = jax.lax.split(parcel, [part.shape[-1] for part in parts], axis=parcel.ndim - 1)
        return [part.view(x.dtype) for part, x in zip(arrived, arrays, strict=True)], meanwhile

    def _route(self, ranges: Mask) -> range:
        """A fork may lie any distance before its branch, whatever the window."""
        return hops(self.layout, self.layer.window if isinstance(ranges, Ranges) else None)

    def _on_block(self, ranges: Mask, hop: ArrayLike) -> Mask:
        """Ranges of the row, as ranges of the block that is here at `hop`."""
        owner = (jax.lax.axis_index(self.axis) // self._stride - hop) % self.layout.ranks
        return jax.tree.map(lambda bound: self.layout.count_before(bound, owner), ranges)

    @property
    def _stride(self) -> int:
        """The devices from one rank of the ring to the next."""
        return jax.lax.axis_size(self.axis) // self.layout.ranks

    @property
    def _window(self) -> int | None:
        """What a window holds of each block, in stripes."""
        return self.layer.window and -(-self.layer.window // self.layout.ranks)
