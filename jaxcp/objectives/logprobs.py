"""From the last hidden states to each label's log-probability, on the mesh.

`token_logprobs` is differentiable, and its backward pass computes the softmax again. `cross_entropy` is the fast case:
its weights are known beforehand, so it makes the gradients in the same pass, and saves one product with the head.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.kernels.base import contract
from jaxcp.models.embedding import Head
from jaxcp.models.layers import Hidden
from jaxcp.models.weights import ParameterSpec
from jaxcp.objectives.softmax import VOCAB_AXES, HeadShard, Targets, with_rows
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import BY_TOKEN, mesh_axes, partition_spec, per_device

Scalar = Float[Array, ""]
TokenValues = Float[Array, "batch seq"]
Stored = tuple[Array, Array | None]  # the head, and any trained rows of it
HeadGradients = tuple[Hidden, tuple[Array | None, Array | None]]  # of the hidden states and those; None if frozen


class _HeadSpec(NamedTuple):
    table: ParameterSpec
    row_ids: tuple[int, ...]
    temperature: float
    cap: float | None

    def fetch(self, stored: Stored, like: Array) -> Stored:
        table, rows = stored
        return self.table.fetch_for_shards(table, like.dtype), rows


def _split(head: Head, temperature: float) -> tuple[_HeadSpec, Stored]:
    ids, rows = ((), None) if head.rows is None else (head.rows.ids, head.rows.adapter.fetch())
    return _HeadSpec(head.weight.spec, ids, temperature, head.cap), (head.weight.get_value(), rows)


_IN_USE = partition_spec("vocab"), partition_spec()


def token_logprobs(hidden: Hidden, head: Head, targets: Targets, temperature: float = 1.0) -> TokenValues:
    """In float32, and 0 where there is no label."""
    spec, stored = _split(head, temperature)
    return _token_logprobs(spec, hidden, stored, targets)


def logprobs_and_predictions(
    hidden: Hidden, head: Head, targets: Targets, temperature: float = 1.0
) -> tuple[TokenValues, Int[Array, "batch seq"]]:
    """For evaluation: also the likeliest id at each label. It has no gradient."""
    spec, stored = _split(head, temperature)
    return _score(spec, hidden, stored, targets)


def cross_entropy(hidden: Hidden, head: Head, targets: Targets, weights: TokenValues) -> Scalar:
    """`-(weights * token_logprobs(hidden, head, targets)).sum()`, with no gradient for the weights."""
    spec, stored = _split(head, 1.0)
    return _cross_entropy(spec, hidden, stored, targets, weights)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _token_logprobs(spec: _HeadSpec, hidden: Hidden, stored: Stored, targets: Targets) -> TokenValues:
    return _score(spec, hidden, stored, targets)[0]


def _compute_gradients(spec: _HeadSpec, inputs: tuple[Array, Stored, Array], dlogprobs: Array) -> tuple[Any, ...]:
    return *_loss_and_gradients(spec, *inputs, -dlogprobs)[1], None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(spec: _HeadSpec, hidden: Hidden, stored: Stored, targets: Targets, weights: Array) -> Scalar:
    return _loss_and_gradients(spec, hidden, stored, targets, weights)[0]


def _scale_gradients(_: _HeadSpec, gradients: HeadGradients, dloss: Scalar) -> tuple[Any, ...]:
    return *jax.tree.map(lambda gradient: dloss.astype(gradient.dtype) * gradient, gradients), None, None


def _score(spec: _HeadSpec, hidden: Hidden, stored: Stored, targets: Targets) -> tuple[Array, Array]:
    def on_device(hidden: Hidden, weight: Stored, targets: Targets) -> tuple[Array, Array]:
        head = HeadShard(spec.table, hidden, with_rows(*weight, spec.row_ids), targets, spec.temperature, spec.cap)

        def add_chunk(number: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            chunk = head.chunk(number)
            softmax = head.softmax(chunk)
            new = softmax.logprobs[:, 0], head.likeliest(softmax)
            return jax.tree.map(lambda old, new: old.at[chunk.places].set(new, mode="drop"), found, new)

        nothing = jnp.zeros(targets.size), jnp.zeros(targets.size, jnp.int32)
        logprobs, predictions = jax.lax.fori_loop(0, head.chunk_count, add_chunk, nothing)
        return logprobs.reshape(targets.shape), predictions.reshape(targets.shape)

    specs = BY_TOKEN, _IN_USE, BY_TOKEN
    return per_device(spec.table.mesh, on_device, specs, BY_TOKEN)(hidden, spec.fetch(stored, hidden), targets)


def _loss_and_gradients(
    spec: _HeadSpec, hidden: Hidden, stored: Stored, targets: Targets, weights: TokenValues
) -> tuple[Scalar, HeadGradients]:
    local, in_specs = partial(_loss_and_gradients_on_device, spec), (BY_TOKEN, _IN_USE, BY_TOKEN, BY_TOKEN)
    out_specs = partition_spec(), (BY_TOKEN, (spec.table.sharding.spec, partition_spec()))
    return per_device(spec.table.mesh, local, in_specs, out_specs)(hidden, spec.fetch(stored, hidden), targets, weights)


def _loss_and_gradients_on_device(
    spec: _HeadSpec, hidden: Hidden, weight: Stored, targets: Targets, weights: TokenValues
) -> tuple[Scalar, HeadGradients]:
    head = HeadShard(spec.table, hidden, with_rows(*weight, spec.row_ids), targets, spec.temperature, spec.cap)
    # A CPU would copy each block of logits to transpose it, so there the head's gradient is built transposed instead.
    transposed = any_device(spec.table.mesh).platform == "cpu"

    def add_chunk(number: Array, sums: tuple[Any, ...]) -> tuple[Any, ...]:
        (loss, dhidden, dblocks, drows), chunk = sums, head.chunk(number)
        scale = weights.reshape(-1).at[chunk.places].get(mode="fill", fill_value=0)[:, None]
        softmax = head.softmax(chunk)
        dlogits = [(x * scale).astype(hidden.dtype) for x in head.logit_gradients(chunk, softmax)]
        dchunk = sum(contract("tv,vd->td", x, block.weight) for x, block in zip(dlogits, head.blocks, strict=True))
        dhidden = dhidden.at[chunk.places].set(jax.lax.psum(dchunk, VOCAB_AXES).astype(hidden.dtype), mode="drop")
        if dblocks is not None:
            left = jax.lax.optimization_barrier(chunk.hidden.T) if transposed else chunk.hidden
            pattern = "dt,tv->dv" if transposed else "td,tv->vd"
            dblocks = [total + contract(pattern, left, x) for total, x in zip(dblocks, dlogits, strict=True)]
        if drows is not None:
            drows += contract("tv,td->vd", head.columns(dlogits, spec.row_ids), chunk.hidden)
        return loss - (scale * softmax.logprobs).sum(), dhidden, dblocks, drows

    def turned(x: Array) -> Array:
        return x.T if transposed else x

    dblocks = None if spec.table.frozen else [turned(jnp.zeros(block.weight.shape)) for block in head.blocks]
    zeros = jnp.zeros(()), jnp.zeros_like(head.hidden), dblocks, jax.tree.map(jnp.zeros_like, weight[1])
    loss, dhidden, dblocks, drows = jax.lax.fori_loop(0, head.chunk_count, add_chunk, zeros)
    dhead = None if dblocks is None else spec.table.sum_gradient(jnp.concatenate([turned(x) for x in dblocks]))
    drows = jax.lax.psum(drows, mesh_axes("batch", "seq", "vocab"))
    return jax.lax.psum(loss, mesh_axes("batch", "seq")), (dhidden.reshape(hidden.shape), (dhead, drows))


_token_logprobs.defvjp(lambda spec, *inputs: (_token_logprobs(spec, *inputs), inputs), _compute_gradients)
_cross_entropy.defvjp(_loss_and_gradients, _scale_gradients)
