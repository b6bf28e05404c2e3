"""Experts on the mesh. Each `tp` rank has its part of every expert's inner width.

Tokens stay where they are and meet all the experts, unless the experts are placed for expert parallelism.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.cp.experts import TravellingTokens, plan_rounds
from jaxcp.kernels.experts.interface import Activation, Choices, ExpertKernel, ExpertWeights, Products, RoutingWeights
from jaxcp.models.layers import Hidden
from jaxcp.models.weights import ParameterSpec, gradient_of
from jaxcp.runtime.sharding import BY_TOKEN, mesh_axes, partition_spec, per_device, shard_count

TOKENS_IN_ROUND = 16384  # that a rank receives at a time under expert parallelism

_Inputs = tuple[Hidden, RoutingWeights, Choices, ExpertWeights]


class Mixture(NamedTuple):
    kernel: ExpertKernel
    specs: ExpertWeights  # of one layer's weights
    activation: Activation

    def products(self, choices: Choices) -> Products:
        (experts, *_), (axis, *_), top_k = self.specs.up.shape, self.specs.up.axes, choices.shape[-1]
        if (ranks := shard_count(self.specs.up.mesh, axis)) == 1:
            return self.kernel.products(self.activation, choices.size // experts)
        rounds = plan_rounds(choices.size // top_k, top_k, experts, ranks, TOKENS_IN_ROUND)
        own = self.kernel.products(self.activation, ranks * choices.size // (experts * rounds.planned))
        return TravellingTokens(own, mesh_axes(axis), rounds)

    def run(self, local: Callable[..., Any], out_specs: Any, inputs: _Inputs, *by_token: Array) -> Any:
        """`local(*inputs, *by_token)` on each device, with the weights fetched in the type of the hidden states."""
        x, routing, choices, stored = inputs
        weights = jax.tree.map(lambda spec, values: spec.fetch_for_shards(values, x.dtype), self.specs, stored)
        in_use = jax.tree.map(lambda spec: partition_spec(*spec.axes), self.specs)
        in_specs = BY_TOKEN, BY_TOKEN, BY_TOKEN, in_use, *[BY_TOKEN] * len(by_token)
        return per_device(self.specs.up.mesh, local, in_specs, out_specs)(x, routing, choices, weights, *by_token)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def mix_experts(
    mixture: Mixture, x: Hidden, routing: RoutingWeights, choices: Choices, stored: ExpertWeights
) -> Hidden:
    """As in a projection, the weights' gradients are float32 before they are summed across devices."""

    def local(x: Hidden, routing: RoutingWeights, choices: Choices, weights: ExpertWeights) -> Hidden:
        return _whole(mixture.products(choices).forward(_flat(x), _flat(routing), _flat(choices), weights), x)

    return mixture.run(local, BY_TOKEN, (x, routing, choices, stored))


def _backward(mixture: Mixture, saved: _Inputs, dy: Hidden) -> tuple[Any, ...]:
    frozen = mixture.specs.up.frozen
    specs = mixture.specs.trained(frozen)

    def summed(spec: ParameterSpec, part: Array) -> Array:
        """An adapter's half that has no inner width is on every `tp` rank, and each has a part of its gradient."""
        return spec.sum_gradient(part if "mlp" in spec.axes else jax.lax.psum(part, mesh_axes("mlp")))

    def local(x: Hidden, routing: RoutingWeights, choices: Choices, weights: ExpertWeights, dy: Hidden) -> Any:
        products = mixture.products(choices)
        dx, drouting, dweights = products.backward(_flat(x), _flat(routing), _flat(choices), weights, _flat(dy), frozen)
        return _whole(dx, x), _whole(drouting, routing), jax.tree.map(summed, specs, dweights)

    as_stored = jax.tree.map(lambda spec: spec.sharding.spec, specs)
    dx, drouting, dstored = mixture.run(local, (BY_TOKEN, BY_TOKEN, as_stored), saved, dy)
    return dx, drouting, None, dstored and ExpertWeights(*map(gradient_of, saved[3], dstored))


mix_experts.defvjp(lambda mixture, *saved: (mix_experts(mixture, *saved), saved), _backward)


def _flat(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _whole(part: Array, like: Array) -> Array:
    """The sum over the `tp` ranks, in float32."""
    if jax.lax.axis_size(mesh_axes("mlp")) > 1:
        part = jax.lax.psum(part.astype(jnp.float32), mesh_axes("mlp"))
    return part.astype(like.dtype).reshape(like.shape)
