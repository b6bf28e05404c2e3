"""Cross-entropy through the output head, without the logits ever being whole.

Each device moves its labelled tokens to the front, so that the others cost nothing, and takes them a chunk at a time
through its part of the vocabulary:

    for each block of the vocabulary:   logits → exp(logits − the block's peak), kept for this chunk only
    across blocks and tp peers:         the softmax's denominator, and so the loss
    for each block of the vocabulary:   the logits' gradient → those of the hidden states and the head
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.kernels.base import NO_KEYS, contract
from jaxcp.models.layers import Hidden
from jaxcp.models.weights import Slot, Weight
from jaxcp.runtime.sharding import BY_TOKEN, spec
from jaxcp.training.head import PerToken, Targets, Tiles

Scalar = Float[Array, ""]


def head_loss(hidden: Hidden, head: Weight, targets: Targets, scale: Float[Array, " dp"]) -> Scalar:
    """The sum over labels of the token's loss times `scale[its dp rank]`."""
    return _head_loss(head.slot, hidden, head.get_value(), targets, scale)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _head_loss(slot: Slot, hidden: Hidden, stored: Array, targets: Targets, scale: Array) -> Scalar:
    return _forward(slot, hidden, stored, targets, scale)[0]


def _forward(slot: Slot, hidden: Hidden, stored: Array, targets: Targets, scale: Array) -> tuple[Scalar, list[Array]]:
    loss, *gradients = jax.shard_map(
        partial(_on_device, slot),
        mesh=slot.placement.mesh,
        in_specs=(BY_TOKEN, spec("vocab"), BY_TOKEN, spec("batch")),
        out_specs=(spec(), BY_TOKEN, slot.sharding.spec),
        check_vma=False,
    )(hidden, slot.fetch_for_shards(stored, hidden.dtype), targets, scale)
    return loss, gradients


def _backward(slot: Slot, gradients: list[Array], dloss: Scalar) -> tuple[Array, Array | None, None, None]:
    dhidden, dstored = gradients
    return dloss.astype(dhidden.dtype) * dhidden, None if slot.frozen else dloss * dstored, None, None


_head_loss.defvjp(_forward, _backward)


class _Softmax(NamedTuple):
    """A chunk's probabilities are `odds[block] * share[block]`."""

    odds: Float[Array, "blocks tokens words"]
    share: Float[Array, "blocks tokens 1"]
    loss: PerToken


def _on_device(slot: Slot, hidden: Hidden, head: Array, targets: Targets, scale: Array) -> tuple[Any, ...]:
    """The loss, and the gradients of `hidden` and, unless it is frozen, of the head."""
    tiles = Tiles(slot, hidden, head, targets)

    def one_chunk(number: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        (loss, odds, dx, dhead), (at, rows, wanted) = carry, tiles.chunk(number)
        weights = jnp.where(at < targets.size, scale[0], 0)[:, None]
        softmax = _softmax(rows, tiles, wanted, odds)
        drows, dhead = _gradients(rows, tiles.blocks, wanted, weights, softmax, dhead)
        dx = dx.at[at].set(jax.lax.psum(drows, "tp").astype(dx.dtype), mode="drop")
        return loss + (weights * softmax.loss).sum(), softmax.odds, dx, dhead

    # One buffer of odds serves every chunk: clearing a new one each time is slow on a CPU.
    blocks, block, width = tiles.blocks.shape
    dhead = None if slot.frozen else jnp.zeros((blocks, width, block))
    zeros = jnp.zeros(()), jnp.zeros((blocks, tiles.chunk_size, block)), jnp.zeros_like(tiles.x), dhead
    loss, _, dx, dhead = jax.lax.fori_loop(0, tiles.chunks, one_chunk, zeros)
    if dhead is not None:
        dhead = slot.sum_gradient(dhead.mT.reshape(blocks * block, -1)[: len(head)])
    return jax.lax.psum(loss, ("dp", "cp")), dx.reshape(hidden.shape), dhead


def _softmax(rows: Array, tiles: Tiles, wanted: Int[Array, "tokens 1"], odds: Array) -> _Softmax:
    def one_block(odds: Array, block: Array) -> tuple[Array, tuple[PerToken, ...]]:
        logits, picked = tiles.logits(rows, wanted, block)
        peak = logits.max(-1, keepdims=True, initial=NO_KEYS)
        found = jnp.exp(logits - peak)
        odds = jax.lax.dynamic_update_index_in_dim(odds, found, block, 0)
        return odds, (peak, found.sum(-1, keepdims=True), picked)

    odds, per_block = jax.lax.scan(one_block, odds, jnp.arange(len(tiles.blocks)))
    peaks, totals, picked = per_block
    peak = jax.lax.pmax(peaks.max(0), "tp")
    shrink = jnp.exp(peaks - peak[None])
    total, picked = jax.lax.psum(((shrink * totals).sum(0), picked.sum(0)), "tp")
    return _Softmax(odds, shrink / total[None], jnp.log(total) + (peak - picked))


def _gradients(
    rows: Array, head: Array, wanted: Int[Array, "tokens 1"], weights: PerToken, softmax: _Softmax, dhead: Any
) -> tuple[Array, Any]:
    """The gradient of `rows` from this device's words, and `dhead` with this chunk's part added.

    The blocks of `dhead` are transposed: turning `rows` once is cheaper than multiplying by each `dlogits` turned.
    """
    size, rows_t = head.shape[1], jax.lax.optimization_barrier(rows.T)

    def one_block(block: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        drows, dhead = carry
        hit = block * size + jnp.arange(size)[None] == wanted
        dlogits = ((softmax.odds[block] * softmax.share[block] - hit) * weights).astype(rows.dtype)
        if dhead is not None:
            dblock = dhead[block] + contract("dt,tv->dv", rows_t, dlogits)
            dhead = jax.lax.dynamic_update_index_in_dim(dhead, dblock, block, 0)
        return drows + contract("tv,vd->td", dlogits, head[block]), dhead

    return jax.lax.fori_loop(0, len(head), one_block, (jnp.zeros(rows.shape), dhead))
