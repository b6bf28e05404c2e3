"""Pooling each group of `size` tokens into one key, where every document starts a new group.

The row is cut into blocks of `size` tokens. At most one group ends in a block, and its key takes that block's number.
So the shapes are fixed, and a document's keys are a range. With a size of 4 and documents a and b:

    tokens   a a a a │ a a a a │ a b b b │ b b b b │ b b · ·
    groups   └─────┘   └─────┘     └───────┘ └───────┘
    key         0         1       none        3         4

Each rank takes a contiguous shard, and pools for the blocks that end in it. It gets the few tokens before its shard as
the short convolution does.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcp.cp.context import CPContext
from jaxcp.cp.recurrence import tokens_before
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.base import pad_axis
from jaxcp.runtime.sharding import BY_TOKEN, constrain, partition_spec, per_device

Series = Float[Array, "batch seq features"]
Pooled = Float[Array, "batch blocks dim"]


@dataclass(frozen=True)
class Pooling:
    cp: CPContext
    size: int
    overlap: bool  # a key also pools the group before, through the first half of the features

    def visible(self, offsets: Int[Array, "batch seq"]) -> Ranges:
        """The keys that each token sees: those of its document's groups that are complete."""
        first = (self.cp.index() - offsets + self.size - 1) // self.size
        return Ranges(first, first + (offsets + 1) // self.size)

    def pool(
        self, values: Series, gates: Series, bias: Float[Array, "size features"], offsets: Int[Array, "batch seq"]
    ) -> tuple[Pooled, Int[Array, "batch blocks"]]:
        """From contiguous shards to each rank's keys, and where in its document each one's group starts.

        Each feature is a mean of `values`, weighted by the softmax of `gates` plus the `bias` of its place.
        """
        specs = BY_TOKEN, BY_TOKEN, partition_spec(), BY_TOKEN
        return per_device(self.cp.mesh, self._pool, specs, BY_TOKEN)(values, gates, bias, offsets)

    @property
    def reach(self) -> int:
        """The tokens that a key pools."""
        return (1 + self.overlap) * self.size

    def pool_last(self, values: Array, gates: Array, bias: Array, starts: Int[Array, "batch slots"]) -> Pooled:
        """One key from each slot's last `reach` tokens, [batch, slots, reach, features]."""

        def members(x: Array) -> Array:
            x = x.astype(jnp.float32).reshape(*x.shape[:2], 1 + self.overlap, self.size, 1 + self.overlap, -1)
            return jnp.stack([x[:, :, half, :, half] for half in range(1 + self.overlap)], axis=2)

        return self._mean(members(values), members(gates), bias, starts).astype(values.dtype)

    def gather(self, keys: Pooled) -> Pooled:
        """From each rank's keys to the whole row's, on every rank."""
        ranks, tokens = self.cp.layout.ranks, self.cp.local_len
        block = np.arange(-(-self.cp.seq_len // self.size))
        rank = np.minimum(((block + 1) * self.size - 1) // tokens, ranks - 1)
        whole = constrain(keys, self.cp.mesh, "batch", None, None)
        whole = whole[:, rank * self._blocks + block - rank * tokens // self.size]
        return constrain(whole, self.cp.mesh, "batch", None, None)

    @property
    def _blocks(self) -> int:
        """On each rank. The last one also has the block that the row's end cuts short."""
        return -(-self.cp.local_len // self.size) + 1

    def _pool(self, values: Series, gates: Series, bias: Array, offsets: Array) -> tuple[Pooled, Array]:
        size, halves = self.size, 1 + self.overlap
        before, dim = (halves + 1) * size, values.shape[2] // halves
        first = before - jax.lax.axis_index(self.cp.axis) * self.cp.local_len % size  # of the first block, in `longer`

        def longer(x: Series) -> Series:
            x = jnp.concatenate([tokens_before(self.cp, x, before), x], axis=1)
            return pad_axis(x, 1, before + self._blocks * size)

        counts = longer(offsets[..., None] + 1)[..., 0]  # of a token and those before it in its document
        counts = jax.lax.dynamic_slice_in_dim(counts, first, self._blocks * size, 1).reshape(len(counts), -1, size)
        is_end = (counts > 0) & (counts % size == 0)
        starts = jnp.where(is_end, counts - size, 0).sum(2)
        own = first + (np.arange(self._blocks)[None] - 1) * size + is_end.argmax(2) + 1  # the group's first token

        def members(x: Series) -> Float[Array, "batch blocks halves size dim"]:
            at = own[..., None] + np.arange(size - halves * size, size)[None, None]
            at = at * halves + np.arange(halves).repeat(size)[None, None]
            taken = jax.vmap(lambda row, at: row[at])(longer(x).reshape(len(x), -1, dim), at)
            return taken.reshape(len(x), -1, halves, size, dim).astype(jnp.float32)

        return self._mean(members(values), members(gates), bias, starts).astype(values.dtype), starts

    def _mean(self, values: Array, gates: Array, bias: Array, starts: Array) -> Pooled:
        """Of [batch, keys, halves, size, dim], in float32."""
        halves = 1 + self.overlap
        scores = gates + bias.reshape(self.size, halves, -1).swapaxes(0, 1)[None, None]
        is_own = (np.arange(halves) == halves - 1)[None, None]
        exists = (starts[..., None] > 0) | is_own  # none precedes the first group
        return (values * jax.nn.softmax(jnp.where(exists[..., None, None], scores, -jnp.inf), axis=(2, 3))).sum((2, 3))
