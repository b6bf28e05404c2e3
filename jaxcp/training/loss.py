"""Cross-entropy through the output head, without the logits ever being whole.

Each device moves its labelled tokens to the front, so that the others cost nothing, and takes them a chunk at a time
through its part of the vocabulary:

    for each block of the vocabulary:   logits → exp(logits − the block's peak), kept for this chunk only
    across blocks and tp peers:         the softmax's denominator, and so the loss
    for each block of the vocabulary:   the logits' gradient → those of the hidden states and the head
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxcp.data.formats import IGNORE
from jaxcp.kernels.base import NO_KEYS, contract, pad_axis
from jaxcp.models.layers import Hidden
from jaxcp.models.weights import Slot, Weight
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import spec

Targets = Int[Array, "batch seq"]
Scalar = Float[Array, ""]
Blocks = Float[Array, "blocks words width"]
PerToken = Float[Array, "tokens 1"]

# (tokens in a chunk, words in a block). A CPU wants a block's logits to stay in its cache. A GPU wants one large
# product, with enough tokens to outweigh the traffic of adding to the head's gradient.
_CPU_TILE, _GPU_TILE = (512, 1024), (4096, 2**20)


def head_loss(hidden: Hidden, head: Weight, targets: Targets, scale: Float[Array, " dp"]) -> Scalar:
    """The sum over labels of the token's loss times `scale[its dp rank]`."""
    return _head_loss(head.slot, hidden, head.get_value(), targets, scale)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _head_loss(slot: Slot, hidden: Hidden, stored: Array, targets: Targets, scale: Array) -> Scalar:
    return _Head(slot, gradients=False).on_mesh(hidden, stored, targets, scale)[0]


def _forward(slot: Slot, hidden: Hidden, stored: Array, targets: Targets, scale: Array) -> tuple[Scalar, list[Array]]:
    loss, *gradients = _Head(slot, gradients=True).on_mesh(hidden, stored, targets, scale)
    return loss, gradients


def _backward(_: Slot, gradients: list[Array], dloss: Scalar) -> tuple[Array, Array, None, None]:
    dhidden, dstored = gradients
    return dloss.astype(dhidden.dtype) * dhidden, dloss * dstored, None, None


_head_loss.defvjp(_forward, _backward)


class _Softmax(NamedTuple):
    """A chunk's probabilities are `odds[block] * share[block]`."""

    odds: Float[Array, "blocks tokens words"]
    share: Float[Array, "blocks tokens 1"]
    loss: PerToken


@dataclass(frozen=True)
class _Head:
    slot: Slot
    gradients: bool

    def on_mesh(self, hidden: Hidden, stored: Array, targets: Targets, scale: Array) -> tuple[Array, ...]:
        """The loss, and with `gradients` those of `hidden` and `stored`."""
        head = pad_axis(self.slot.fetch(stored, hidden.dtype), 0, self.slot.stored_shape[0])
        tokens = spec("batch", "seq")
        return jax.shard_map(
            self._on_device,
            mesh=self.slot.placement.mesh,
            in_specs=(tokens, spec("vocab"), tokens, spec("batch")),
            out_specs=(spec(), tokens, self.slot.sharding.spec) if self.gradients else (spec(),),
            check_vma=False,
        )(hidden, head, targets, scale)

    def _on_device(self, hidden: Hidden, head: Array, targets: Targets, scale: Array) -> tuple[Array, ...]:
        """`tp` peers hold the same tokens, so they take the same number of chunks."""
        x, targets, tokens, words = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1), targets.size, len(head)
        (chunks, chunk), (blocks, block) = map(_even_parts, (tokens, words), _tile(self.slot.placement.mesh))
        head = pad_axis(head, 0, blocks * block).reshape(blocks, block, -1)
        first = jax.lax.axis_index("tp") * words
        real = (
            None
            if self.slot.shape[0] == blocks * block * jax.lax.axis_size("tp")
            else jnp.minimum(self.slot.shape[0] - first, words)
        )
        own = jnp.where((first <= targets) & (targets < first + words), targets - first, -1)
        order = jnp.nonzero(targets != IGNORE, size=chunks * chunk, fill_value=tokens)[0].reshape(chunks, chunk)

        def one_chunk(number: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            (loss, odds, dx, dhead), at = carry, order[number]
            rows, wanted = x.at[at].get(mode="fill", fill_value=0), own[at][:, None]
            weights = jnp.where(at < tokens, scale[0], 0)[:, None]
            softmax = _softmax(rows, head, wanted, real, odds)
            if self.gradients:
                drows, dhead = _gradients(rows, head, wanted, weights, softmax, dhead)
                dx = dx.at[at].set(jax.lax.psum(drows, "tp").astype(x.dtype), mode="drop")
            return loss + (weights * softmax.loss).sum(), softmax.odds, dx, dhead

        # One buffer of odds serves every chunk: clearing a new one each time is slow on a CPU.
        zeros = jnp.zeros(()), jnp.zeros((blocks, chunk, block)), jnp.zeros_like(x), jnp.zeros(head.mT.shape)
        loss, _, dx, dhead = jax.lax.fori_loop(0, -(-(targets != IGNORE).sum() // chunk), one_chunk, zeros)
        loss = jax.lax.psum(loss, ("dp", "cp"))
        if not self.gradients:
            return (loss,)
        dhead = pad_axis(dhead.mT.reshape(blocks * block, -1)[:words], 1, self.slot.stored_shape[1])
        return loss, dx.reshape(hidden.shape), self.slot.placement.sum_gradient(dhead, self.slot.axes)


def most_chunks(mesh: Mesh, tokens: int) -> int:
    """How many chunks a device takes when all its `tokens` have labels."""
    return _even_parts(tokens, _tile(mesh)[0])[0]


def _tile(mesh: Mesh) -> tuple[int, int]:
    return _CPU_TILE if any_device(mesh).platform == "cpu" else _GPU_TILE


def _even_parts(total: int, largest: int) -> tuple[int, int]:
    """(how many parts, their size)"""
    count = -(-total // largest)
    return count, -(-total // count)


def _softmax(rows: Array, head: Blocks, wanted: Int[Array, "tokens 1"], real: Array | None, odds: Array) -> _Softmax:
    """`wanted` is -1 where a peer has the word. Words from `real` on are padding; None if no peer has any."""
    size = head.shape[1]

    def one_block(odds: Array, block: Array) -> tuple[Array, tuple[PerToken, ...]]:
        logits = contract("td,vd->tv", rows, head[block])
        picked = jnp.take_along_axis(logits, wanted % size, axis=1, mode="clip")
        if real is not None:
            logits = jnp.where(block * size + jnp.arange(size)[None] < real, logits, -jnp.inf)
        peak = logits.max(-1, keepdims=True, initial=NO_KEYS)
        found = jnp.exp(logits - peak)
        odds = jax.lax.dynamic_update_index_in_dim(odds, found, block, 0)
        return odds, (peak, found.sum(-1, keepdims=True), jnp.where(wanted // size == block, picked, 0))

    odds, per_block = jax.lax.scan(one_block, odds, jnp.arange(len(head)))
    peaks, totals, picked = per_block
    peak = jax.lax.pmax(peaks.max(0), "tp")
    shrink = jnp.exp(peaks - peak[None])
    total, picked = jax.lax.psum(((shrink * totals).sum(0), picked.sum(0)), "tp")
    return _Softmax(odds, shrink / total[None], jnp.log(total) + (peak - picked))


def _gradients(
    rows: Array, head: Blocks, wanted: Int[Array, "tokens 1"], weights: PerToken, softmax: _Softmax, dhead: Array
) -> tuple[Array, Array]:
    """The gradient of `rows` from this device's words, and `dhead` with this chunk's part added.

    The blocks of `dhead` are transposed: turning `rows` once is cheaper than multiplying by each `dlogits` turned.
    """
    size, rows_t = head.shape[1], jax.lax.optimization_barrier(rows.T)

    def one_block(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        drows, dhead = carry
        hit = block * size + jnp.arange(size)[None] == wanted
        dlogits = ((softmax.odds[block] * softmax.share[block] - hit) * weights).astype(rows.dtype)
        dblock = dhead[block] + contract("dt,tv->dv", rows_t, dlogits)
        drows += contract("tv,vd->td", dlogits, head[block])
        return drows, jax.lax.dynamic_update_index_in_dim(dhead, dblock, block, 0)

    return jax.lax.fori_loop(0, len(head), one_block, (jnp.zeros(rows.shape), dhead))
