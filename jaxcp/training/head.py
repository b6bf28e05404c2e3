"""One device's way through the output head: its labelled tokens in chunks, and its part of the vocabulary in blocks."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxcp.data.formats import IGNORE
from jaxcp.kernels.base import contract, even_parts, pad_axis
from jaxcp.models.layers import Hidden
from jaxcp.models.weights import Slot
from jaxcp.runtime.mesh import any_device

Targets = Int[Array, "batch seq"]
PerToken = Float[Array, "tokens 1"]

# (tokens in a chunk, words in a block). A CPU wants a block's logits to stay in its cache. A GPU wants one large
# product, with enough tokens to outweigh the traffic of adding to the head's gradient.
_CPU_TILE, _GPU_TILE = (512, 1024), (4096, 2**20)


class Tiles:
    """Inside `shard_map`. `tp` peers hold the same tokens, so they take the same number of chunks."""

    def __init__(self, slot: Slot, hidden: Hidden, head: Array, targets: Targets) -> None:
        self.x, targets, words = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1), len(head)
        (most, self.chunk_size), (blocks, size) = map(even_parts, (len(targets), words), _tile(slot.placement.mesh))
        self.blocks = pad_axis(head, 0, blocks * size).reshape(blocks, size, -1)
        self.first_word = first = jax.lax.axis_index("tp") * words
        self.chunks = -(-(targets != IGNORE).sum() // self.chunk_size)
        padded = slot.shape[0] < blocks * size * jax.lax.axis_size("tp")
        self._real_words = jnp.minimum(slot.shape[0] - first, words) if padded else None
        self._own = jnp.where((first <= targets) & (targets < first + words), targets - first, -1)
        order = jnp.nonzero(targets != IGNORE, size=most * self.chunk_size, fill_value=len(targets))[0]
        self._order = order.reshape(most, self.chunk_size)

    def chunk(self, number: Array) -> tuple[Int[Array, " tokens"], Array, Int[Array, "tokens 1"]]:
        """Where its tokens are (past the end for filler), their states, and their words (-1 where a peer has it)."""
        at = self._order[number]
        return at, self.x.at[at].get(mode="fill", fill_value=0), self._own[at][:, None]

    def logits(self, rows: Array, wanted: Int[Array, "tokens 1"], block: Array) -> tuple[Array, PerToken]:
        """Those of a block, with -∞ for padding, and each wanted word's (0 where it is in another block)."""
        size, logits = self.blocks.shape[1], contract("td,vd->tv", rows, self.blocks[block])
        picked = jnp.where(wanted // size == block, jnp.take_along_axis(logits, wanted % size, axis=1, mode="clip"), 0)
        if self._real_words is not None:
            logits = jnp.where(block * size + jnp.arange(size)[None] < self._real_words, logits, -jnp.inf)
        return logits, picked


def most_chunks(mesh: Mesh, tokens: int) -> int:
    """How many chunks a device takes when all its `tokens` have labels."""
    return even_parts(tokens, _tile(mesh)[0])[0]


def _tile(mesh: Mesh) -> tuple[int, int]:
    return _CPU_TILE if any_device(mesh).platform == "cpu" else _GPU_TILE
