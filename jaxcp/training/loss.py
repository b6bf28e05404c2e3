"""Cross-entropy through the output head, without the logits ever being whole.

Each device moves its labelled tokens to the front, and takes them through its part of the vocabulary a chunk at a
time. Unlabelled tokens cost nothing. The gradients are made in the same pass, while a chunk's logits exist.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.data.formats import IGNORE
from jaxcp.kernels.base import contract, pad_axis
from jaxcp.models.layers import Hidden
from jaxcp.models.weights import Slot, Weight
from jaxcp.runtime.sharding import spec

Targets = Int[Array, "batch seq"]
Scalar = Float[Array, ""]

# Tokens in a chunk. Each chunk adds to the head's whole gradient, and needs this much work to outweigh that traffic.
_CHUNK = {"cpu": 512, "gpu": 4096}


def head_loss(hidden: Hidden, head: Weight, targets: Targets, scale: Float[Array, " dp"]) -> Scalar:
    """The sum over labels of the token's loss times `scale[its dp rank]`."""
    return _head_loss(head.slot, hidden, head.get_value(), targets, scale)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _head_loss(slot: Slot, hidden: Hidden, stored: Array, targets: Targets, scale: Array) -> Scalar:
    return _on_mesh(slot, hidden, stored, targets, scale, gradients=False)[0]


def _forward(
    slot: Slot, hidden: Hidden, stored: Array, targets: Targets, scale: Array
) -> tuple[Scalar, tuple[Array, Array]]:
    loss, dhidden, dhead = _on_mesh(slot, hidden, stored, targets, scale, gradients=True)
    return loss, (dhidden, slot.store(dhead[: slot.shape[0]]))


def _backward(_: Slot, saved: tuple[Array, Array], dloss: Scalar) -> tuple[Array, Array, None, None]:
    dhidden, dstored = saved
    return dloss.astype(dhidden.dtype) * dhidden, dloss * dstored, None, None


_head_loss.defvjp(_forward, _backward)


def _on_mesh(
    slot: Slot, hidden: Hidden, stored: Array, targets: Targets, scale: Array, gradients: bool
) -> tuple[Array, ...]:
    mesh, vocab = slot.placement.mesh, slot.shape[0]
    head = pad_axis(slot.fetch(stored, hidden.dtype), 0, slot.stored_shape[0])
    local = _LocalLoss(vocab, len(head), _CHUNK.get(mesh.devices.flat[0].platform, _CHUNK["gpu"]), gradients)
    tokens, table = spec("batch", "seq"), spec("vocab")
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(tokens, table, tokens, spec("batch")),
        out_specs=(spec(), tokens, table) if gradients else (spec(),),
        check_vma=False,
    )(hidden, head, targets, scale)


@dataclass(frozen=True)
class _LocalLoss:
    """One device's part. Its `tp` peers hold the same tokens, so they take the same number of chunks."""

    vocab: int
    padded_vocab: int
    chunk: int
    gradients: bool

    def __call__(self, hidden: Hidden, head: Array, targets: Targets, scale: Array) -> tuple[Array, ...]:
        x, targets, tokens = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1), targets.size
        chunks = -(-tokens // self.chunk)
        size = -(-tokens // chunks)
        labelled = targets != IGNORE
        order = jnp.nonzero(labelled, size=chunks * size, fill_value=tokens)[0].reshape(chunks, size)

        def one_chunk(chunk: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            at = order[chunk]
            rows, weights = x.at[at].get(mode="fill", fill_value=0), jnp.where(at < tokens, scale[0], 0)
            loss, dlogits = self._cross_entropy(contract("td,vd->tv", rows, head), targets[at], weights)
            if not self.gradients:
                return (sums[0] + loss,)
            dlogits = dlogits.astype(x.dtype)
            drows = jax.lax.psum(contract("tv,vd->td", dlogits, head), "tp").astype(x.dtype)
            return (
                sums[0] + loss,
                sums[1].at[at].set(drows, mode="drop"),
                sums[2] + contract("tv,td->vd", dlogits, rows),
            )

        zeros = (jnp.zeros(()), jnp.zeros_like(x), jnp.zeros(head.shape, jnp.float32))
        loss, *rest = jax.lax.fori_loop(
            0, -(-labelled.sum() // size), one_chunk, zeros if self.gradients else zeros[:1]
        )
        loss = jax.lax.psum(loss, ("dp", "cp"))
        if not self.gradients:
            return (loss,)
        return loss, rest[0].reshape(hidden.shape), jax.lax.psum(rest[1], ("dp", "cp"))

    def _cross_entropy(
        self, logits: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"], weights: Float[Array, " tokens"]
    ) -> tuple[Scalar, Float[Array, "tokens vocab"]]:
        """The weighted sum of losses, and its gradient in these logits."""
        width = logits.shape[1]
        first = jax.lax.axis_index("tp") * width
        columns, own = jnp.arange(width)[None], (targets - first)[:, None]
        if self.padded_vocab > self.vocab:
            logits = jnp.where(first + columns < self.vocab, logits, -jnp.inf)
        peak = jax.lax.pmax(logits.max(-1, keepdims=True), "tp")
        odds = jnp.exp(logits - peak)
        picked = jnp.where((own >= 0) & (own < width), jnp.take_along_axis(logits, own, 1, mode="clip") - peak, 0)
        total, picked = jax.lax.psum((odds.sum(-1, keepdims=True), picked), "tp")
        weights = weights[:, None]
        return (weights * (jnp.log(total) - picked)).sum(), odds * (weights / total) - jnp.where(
            columns == own, weights, 0
        )
