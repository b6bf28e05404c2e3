"""The one softmax over the vocabulary, as a device computes it inside `shard_map`. The logits never exist whole.

A device moves its labelled tokens to the front, so that the others cost nothing, and takes them a chunk at a time
through its part of the vocabulary:

    for each block of the vocabulary:   logits → exp(logits − the block's largest), kept for this chunk only
    across blocks and devices:          the softmax's denominator, and so each label's log-probability
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxcp.data.tokenized import IGNORE
from jaxcp.kernels.base import contract, even_parts
from jaxcp.models.embedding import capped
from jaxcp.models.layers import Hidden
from jaxcp.models.weights import ParameterSpec
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import mesh_axes

Targets = Int[Array, "batch seq"]
VOCAB_AXES = mesh_axes("vocab")

# Tokens in a chunk. A GPU wants enough of them to outweigh the traffic of adding to the head's gradient.
_CPU_CHUNK, _GPU_CHUNK = 512, 4096
# A GPU takes the vocabulary in one product. A CPU takes it in blocks, which its cores work on side by side. The blocks
# are unrolled, since a loop would copy each one in and out on every turn, so compile time limits their number.
_CPU_BLOCK, _MOST_BLOCKS = 4096, 8
_LOWEST = -1e30  # the largest logit of a block that is all padding; with -∞, differences would be NaN


class VocabBlock(NamedTuple):
    start: int  # in this device's part of the vocabulary
    weight: Float[Array, "vocab width"]

    def ids(self) -> Int[Array, "1 vocab"]:
        return self.start + jnp.arange(len(self.weight))[None]


class TokenChunk(NamedTuple):
    places: Int[Array, " tokens"]  # among the device's tokens; past their end for those that fill the last chunk
    hidden: Float[Array, "tokens width"]
    targets: Int[Array, "tokens 1"]  # in this device's part of the vocabulary; -1 if another device has that id


class Softmax(NamedTuple):
    """A block's probabilities are `exp_logits[block] * factors[block]`. XLA leaves out what a caller doesn't use."""

    logits: list[Float[Array, "tokens vocab"]]
    exp_logits: list[Float[Array, "tokens vocab"]]
    factors: Float[Array, "blocks tokens 1"]
    is_highest: Array  # [blocks, tokens, 1]: whether the block has the largest logit of the whole vocabulary
    logprobs: Float[Array, "tokens 1"]  # of the targets


class HeadShard:
    """Devices that share the vocabulary hold the same tokens, so they take the same number of chunks."""

    def __init__(
        self,
        spec: ParameterSpec,
        hidden: Hidden,
        weight: Array,
        targets: Targets,
        temperature: float,
        cap: float | None,
    ) -> None:
        self._temperature, self._cap = temperature, cap
        self.hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
        self._vocab, own = spec.shape[0], len(weight)
        self._first_id = jax.lax.axis_index(VOCAB_AXES) * own
        self._padded = self._vocab < own * jax.lax.axis_size(VOCAB_AXES)
        size = _block_size(spec.mesh, own)
        self.blocks = [VocabBlock(start, weight[start : start + size]) for start in range(0, own, size)]
        is_own = (self._first_id <= targets) & (targets < self._first_id + own)
        self._targets = jnp.where(is_own, targets - self._first_id, -1)

        most, chunk_size = even_parts(len(targets), _chunk_size(spec.mesh))
        (labelled,) = jnp.nonzero(targets != IGNORE, size=most * chunk_size, fill_value=len(targets))
        self._places = labelled.reshape(most, chunk_size)
        self.chunk_count = -(-(targets != IGNORE).sum() // chunk_size)

    def chunk(self, number: Array) -> TokenChunk:
        at = self._places[number]
        return TokenChunk(at, self.hidden.at[at].get(mode="fill", fill_value=0), self._targets[at][:, None])

    def softmax(self, chunk: TokenChunk) -> Softmax:
        logits, of_targets = zip(*(self._logits(chunk, block) for block in self.blocks), strict=True)
        peaks = [x.max(-1, keepdims=True, initial=_LOWEST) for x in logits]
        exp_logits = [jnp.exp(x - peak) for x, peak in zip(logits, peaks, strict=True)]
        sums = jnp.stack([x.sum(-1, keepdims=True) for x in exp_logits])

        highest = jax.lax.pmax(jnp.stack(peaks).max(0), VOCAB_AXES)
        below = jnp.stack(peaks) - highest[None]
        total, of_target = jax.lax.psum(((jnp.exp(below) * sums).sum(0), sum(of_targets)), VOCAB_AXES)
        logprobs = (of_target - highest) - jnp.log(total)
        return Softmax(list(logits), exp_logits, jnp.exp(below) / total[None], below == 0, logprobs)

    def likeliest(self, softmax: Softmax) -> Int[Array, " tokens"]:
        """The id with the largest logit; of equals, the first."""
        best = jnp.stack([block.start + x.argmax(-1) for block, x in zip(self.blocks, softmax.logits, strict=True)])
        candidates = jnp.where(softmax.is_highest[..., 0], self._first_id + best, self._vocab)
        return jax.lax.pmin(candidates.min(0), VOCAB_AXES)

    def logit_gradients(self, chunk: TokenChunk, softmax: Softmax) -> list[Float[Array, "tokens vocab"]]:
        """For each block, the gradient of −log p(target): the probabilities, less 1 at the target."""
        parts = zip(softmax.exp_logits, softmax.factors, self.blocks, strict=True)
        found = [
            self._over_temperature(exps * factor - (block.ids() == chunk.targets)) for exps, factor, block in parts
        ]
        if self._cap is None:
            return found
        slopes = (jnp.maximum(1 - jnp.square(x * (self._temperature / self._cap)), 0) for x in softmax.logits)
        return [x * slope for x, slope in zip(found, slopes, strict=True)]

    def columns(self, blocks: list[Float[Array, "tokens vocab"]], ids: tuple[int, ...]) -> Float[Array, "tokens ids"]:
        """The values at these ids, from an array for each block; 0 where another device has the id."""
        found = (
            jnp.take(x, _places(ids, self._first_id + block.start, x.shape[1]), axis=1, mode="fill", fill_value=0)
            for x, block in zip(blocks, self.blocks, strict=True)
        )
        return sum(found, start=next(found))

    def _over_temperature(self, x: Array) -> Array:
        return x if self._temperature == 1 else x / self._temperature

    def _logits(self, chunk: TokenChunk, block: VocabBlock) -> tuple[Array, Float[Array, "tokens 1"]]:
        """The block's logits, with -∞ for padding, and each target's logit, or 0 where it is in another block."""
        logits = self._over_temperature(capped(contract("td,vd->tv", chunk.hidden, block.weight), self._cap))
        column = chunk.targets - block.start
        inside = (column >= 0) & (column < len(block.weight))
        of_target = jnp.where(inside, jnp.take_along_axis(logits, column, axis=1, mode="clip"), 0)
        if self._padded:
            logits = jnp.where(self._first_id + block.ids() < self._vocab, logits, -jnp.inf)
        return logits, of_target


def with_rows(weight: Float[Array, "vocab width"], rows: Array | None, ids: tuple[int, ...]) -> Array:
    """This device's part of the head, with trained rows in place of its own."""
    if rows is None:
        return weight
    places = _places(ids, jax.lax.axis_index(VOCAB_AXES) * len(weight), len(weight))
    return weight.at[places].set(rows.astype(weight.dtype), mode="drop")


def _places(ids: tuple[int, ...], first: Array, count: int) -> Int[Array, " ids"]:
    """Where each id is among the `count` that start at `first`, or else past their end."""
    places = jnp.array(ids) - first
    return jnp.where(places < 0, count, places)


def most_chunks(mesh: Mesh, tokens: int) -> int:
    """How many chunks a device takes when all its `tokens` have labels."""
    return even_parts(tokens, _chunk_size(mesh))[0]


def _chunk_size(mesh: Mesh) -> int:
    return _CPU_CHUNK if any_device(mesh).platform == "cpu" else _GPU_CHUNK


def _block_size(mesh: Mesh, vocab: int) -> int:
    if any_device(mesh).platform != "cpu":
        return vocab
    return even_parts(vocab, max(_CPU_BLOCK, -(-vocab // _MOST_BLOCKS)))[1]
