"""Experts on the mesh. Each `tp` rank has its part of every expert's inner width.

Tokens stay where they are and meet all the experts, unless the experts are placed for expert parallelism.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.cp.experts import TravellingTokens, plan_rounds
from jaxcp.kernels.experts.interface import Activation, Choices, ExpertKernel, ExpertWeights, Products, RoutingWeights
from jaxcp.models.layers import Hidden
from jaxcp.models.weights import gradient_of
from jaxcp.runtime.sharding import BY_TOKEN, mesh_axes, partition_spec, shard_count

TOKENS_IN_ROUND = 16384  # that a rank receives at a time under expert parallelism

_Inputs = tuple[Hidden, RoutingWeights, Choices, ExpertWeights]
_InputGradients = tuple[Hidden, RoutingWeights, ExpertWeights | None]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def mix_experts(
    kernel: ExpertKernel,
    weight_specs: ExpertWeights,
    activation: Activation,
    x: Hidden,
    routing: RoutingWeights,
    choices: Choices,
    stored: ExpertWeights,
) -> Hidden:
    """As in a projection, the weights' gradients are float32 before they are summed across devices."""

    def local(x: Hidden, routing: RoutingWeights, choices: Choices, weights: ExpertWeights) -> Hidden:
        y = _products(kernel, weight_specs, activation, choices).forward(
            _flat(x), _flat(routing), _flat(choices), weights
        )
        return _whole(y, x)

    specs = (BY_TOKEN, BY_TOKEN, BY_TOKEN, _in_use(weight_specs))
    on_mesh = jax.shard_map(local, mesh=weight_specs.up.mesh, in_specs=specs, out_specs=BY_TOKEN, check_vma=False)
    return on_mesh(x, routing, choices, _fetch(weight_specs, stored, x))


def _forward(
    kernel: ExpertKernel, weight_specs: ExpertWeights, activation: Activation, *saved: *_Inputs
) -> tuple[Hidden, _Inputs]:
    return mix_experts(kernel, weight_specs, activation, *saved), saved


def _backward(
    kernel: ExpertKernel, weight_specs: ExpertWeights, activation: Activation, saved: _Inputs, dy: Hidden
) -> tuple[Hidden, RoutingWeights, None, ExpertWeights | None]:
    (x, routing, choices, stored), frozen = saved, weight_specs.up.frozen

    def local(
        x: Hidden, routing: RoutingWeights, choices: Choices, weights: ExpertWeights, dy: Hidden
    ) -> _InputGradients:
        products = _products(kernel, weight_specs, activation, choices)
        dx, drouting, dweights = products.backward(_flat(x), _flat(routing), _flat(choices), weights, _flat(dy), frozen)
        summed = None if frozen else jax.tree.map(lambda spec, part: spec.sum_gradient(part), weight_specs, dweights)
        return _whole(dx, x), _whole(drouting, routing), summed

    dx, drouting, dstored = jax.shard_map(
        local,
        mesh=weight_specs.up.mesh,
        in_specs=(BY_TOKEN, BY_TOKEN, BY_TOKEN, _in_use(weight_specs), BY_TOKEN),
        out_specs=(BY_TOKEN, BY_TOKEN, None if frozen else jax.tree.map(lambda spec: spec.sharding.spec, weight_specs)),
        check_vma=False,
    )(x, routing, choices, _fetch(weight_specs, stored, x), dy)
    if dstored is not None:
        dstored = ExpertWeights(*map(gradient_of, stored, dstored))
    return dx, drouting, None, dstored


mix_experts.defvjp(_forward, _backward)


def _products(kernel: ExpertKernel, weight_specs: ExpertWeights, activation: Activation, choices: Choices) -> Products:
    (experts, *_), (axis, *_), top_k = weight_specs.up.shape, weight_specs.up.axes, choices.shape[-1]
    if (ranks := shard_count(weight_specs.up.mesh, axis)) == 1:
        return kernel.products(activation, choices.size // experts)
    rounds = plan_rounds(choices.size // top_k, top_k, experts, ranks, TOKENS_IN_ROUND)
    own = kernel.products(activation, ranks * choices.size // (experts * rounds.planned))
    return TravellingTokens(own, mesh_axes(axis), rounds)


def _fetch(weight_specs: ExpertWeights, stored: ExpertWeights, like: Array) -> ExpertWeights:
    return jax.tree.map(lambda spec, values: spec.fetch_for_shards(values, like.dtype), weight_specs, stored)


def _in_use(weight_specs: ExpertWeights) -> ExpertWeights:
    return jax.tree.map(lambda spec: partition_spec(*spec.axes), weight_specs)


def _flat(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _whole(part: Array, like: Array) -> Array:
    """The sum over the `tp` ranks, in float32."""
    if jax.lax.axis_size(mesh_axes("mlp")) > 1:
        part = jax.lax.psum(part.astype(jnp.float32), mesh_axes("mlp"))
    return part.astype(like.dtype).reshape(like.shape)
