"""A mixture of experts: which ones each token chooses, and the layer round them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxcp.kernels.base import ALWAYS_KEPT, contract
from jaxcp.kernels.experts.interface import Choices, ExpertKernel, ExpertWeights, RoutingWeights
from jaxcp.models.adapters.lora import Adapter
from jaxcp.models.initializers import DistinctExperts
from jaxcp.models.layers import FeedForward, Hidden, Linear, RMSNorm, project, unit_rms
from jaxcp.models.moe.mixing import Mixture, mix_experts
from jaxcp.models.spec import ExpertsSpec, FeedForwardSpec, RouterSpec
from jaxcp.models.weights import ParameterFactory
from jaxcp.runtime.sharding import BY_TOKEN

# Summed over a row's tokens: whether each expert was chosen, and its score.
Load = Float[Array, "2 batch experts"]
TokenIds = Int[Array, "batch seq"] | None

_SCORES = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jnp.maximum(jax.nn.softplus(logits), 1e-30)),  # at 0 it has no gradient
}


class Router(nnx.Module):
    """It works in float32: a near tie that rounding turns sends the token another way."""

    def __init__(self, params: ParameterFactory, width: int, spec: RouterSpec) -> None:
        self.weight = params.weight((None, None), (spec.experts, width))
        self.bias = params.weight((None,), (spec.experts,)) if spec.bias else None
        self.correction_bias = (
            params.weight((None,), (spec.experts,), "zeros", buffer=True) if spec.has_correction_bias else None
        )
        table = (None, None), (spec.hashed, spec.top_k), DistinctExperts(spec.experts)
        self.expert_table = params.weight(*table, buffer=True) if spec.hashed else None
        self.scale, self.per_expert_scale = (
            params.weight((None,), (size,), "ones") if spec.norm_eps else None for size in (width, spec.experts)
        )
        self.adapter: Adapter | None = nnx.data(None)
        self.spec = spec

    def __call__(
        self, x: Hidden, real: Bool[Array, "batch seq"], input_ids: TokenIds = None
    ) -> tuple[RoutingWeights, Choices, Load]:
        """Padding chooses no expert."""
        if self.scale is not None and self.spec.norm_eps:
            x = unit_rms(x, self.spec.norm_eps) * self.scale.fetch()[None, None] * x.shape[2] ** -0.5
        logits = project(x.astype(jnp.float32), self.weight)
        if self.adapter is not None:
            logits += self.adapter(x.astype(jnp.float32))
        if self.bias is not None:
            logits += self.bias.fetch()[None, None]
        probs = _SCORES[self.spec.scores](logits)
        best = self._choose(logits, probs, input_ids)
        # Kept, so that the backward pass can't choose differently.
        choices = checkpoint_name(jnp.where(real[..., None], best, self.spec.experts), ALWAYS_KEPT)
        chosen = _marked(choices, self.spec.experts)
        routing = jnp.where(chosen, probs, 0)
        if self.spec.normalized:
            times = _matches(choices, self.spec.experts).sum(2, dtype=jnp.float32) if self.spec.hashed else 1
            routing /= jnp.where(real[..., None], (routing * times).sum(-1, keepdims=True), 1) + 1e-20
        load = jnp.stack([chosen.sum(1, dtype=jnp.float32), jnp.where(real[..., None], probs, 0).sum(1)])
        if self.per_expert_scale is not None:
            routing *= self.per_expert_scale.fetch()[None, None]
        return routing * self.spec.scale, choices, load

    def _choose(self, logits: RoutingWeights, probs: RoutingWeights, input_ids: TokenIds) -> Choices:
        """A table may name an expert twice for a token. It then counts twice."""
        if self.expert_table is not None:
            assert input_ids is not None
            return jnp.take(self.expert_table.fetch().astype(jnp.int32), input_ids, axis=0, mode="clip")
        scores = logits if self.correction_bias is None else probs + self.correction_bias.fetch()[None, None]
        best = jax.shard_map(self._best, mesh=self.weight.spec.mesh, in_specs=BY_TOKEN, out_specs=BY_TOKEN)
        return best(jax.lax.stop_gradient(scores))

    def _best(self, scores: RoutingWeights) -> Choices:
        """A group's score is the sum of its two best experts' scores."""
        groups, kept = self.spec.groups
        if kept < groups:
            grouped = scores.reshape(*scores.shape[:2], groups, -1)
            allowed = _marked(jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), kept)[1], groups)
            scores = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return jax.lax.top_k(scores, self.spec.top_k)[1]


def _matches(numbers: Choices, count: int) -> Bool[Array, "batch seq top_k count"]:
    return numbers[..., None] == jnp.arange(count).reshape(1, 1, 1, -1)


def _marked(numbers: Choices, count: int) -> Bool[Array, "batch seq count"]:
    return _matches(numbers, count).any(2)


class Routed(nnx.Module):
    """An activation's inputs have an axis of their own, so that `tp` splits them alike."""

    def __init__(self, params: ParameterFactory, width: int, count: int, spec: FeedForwardSpec) -> None:
        wide, expert = (count, spec.activation.inputs, spec.width), params.placement.expert_axis
        self.ups = params.weight((expert, None, "mlp", "embed"), (*wide, width))
        self.downs = params.weight((expert, "embed", "mlp"), (count, width, spec.width))
        self.ups_bias = params.weight((expert, None, "mlp"), wide, "zeros") if spec.bias else None
        self.downs_bias = params.weight(("expert", None), (count, width), "zeros") if spec.bias else None
        self.activation = spec.activation
        self.adapter: nnx.Dict = nnx.Dict()  # of `ExpertAdapter`, by "ups" and "downs"

    def __call__(self, x: Hidden, routing: RoutingWeights, choices: Choices, kernel: ExpertKernel) -> Hidden:
        up, down = (self.adapter.get(name) for name in ("ups", "downs"))
        weights = self.ups, self.ups_bias, self.downs, up and up.a, up and up.b, down and down.a, down and down.b
        weight_specs = ExpertWeights(*(None if weight is None else weight.spec.one_layer() for weight in weights))
        stored = ExpertWeights(*(None if weight is None else weight.get_value() for weight in weights))
        # The scale goes on the half that has no model's width, which `fsdp` therefore never gathers.
        stored = stored._replace(up_b=up and up.scale * stored.up_b, down_a=down and down.scale * stored.down_a)
        y = mix_experts(Mixture(kernel, weight_specs, self.activation), x, routing, choices, stored)
        if self.downs_bias is None:
            return y
        return (y.astype(jnp.float32) + contract("bse,ew->bsw", routing, self.downs_bias.fetch())).astype(x.dtype)


class Experts(nnx.Module):
    def __init__(self, params: ParameterFactory, width: int, spec: ExpertsSpec) -> None:
        outer, latent = ("embed", width), (None, spec.latent or width)
        self.router = Router(params, width, spec.router)
        self.routed = Routed(params, latent[1], spec.router.experts, spec.expert)
        self.to_latent = Linear(params, outer, latent, spec.latent_bias) if spec.latent else None
        self.from_latent = Linear(params, latent, outer, spec.latent_bias) if spec.latent else None
        self.shared = FeedForward(params, width, spec.shared) if spec.shared else None
        self.shared_gate = Linear(params, outer, (None, 1), bias=False) if spec.shared_gate else None
        self.routed_norm, self.routed_out_norm, self.shared_norm, self.shared_out_norm = (
            RMSNorm(params, width, spec.norm) if spec.norm else None for _ in range(4)
        )

    def __call__(
        self, x: Hidden, real: Bool[Array, "batch seq"], kernel: ExpertKernel, input_ids: TokenIds = None
    ) -> tuple[Hidden, Load]:
        routing, choices, load = self.router(x, real, input_ids)
        if self.shared and self.routed_norm and self.routed_out_norm and self.shared_norm and self.shared_out_norm:
            y = self.routed_out_norm(self.routed(self.routed_norm(x), routing, choices, kernel))
            return y + self.shared_out_norm(self.shared(self.shared_norm(x))), load
        if self.to_latent is None or self.from_latent is None:
            y = self.routed(x, routing, choices, kernel)
        else:
            y = self.from_latent(self.routed(self.to_latent(x), routing, choices, kernel))
        if self.shared is not None:
            y += self.shared(x) * (1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x)))
        return y, load


def imbalance(load: Load, tokens: Float[Array, " batch"]) -> Float[Array, " batch"]:
    """Each row's load-balancing loss, from the mean of the layers' loads, as in `transformers`."""
    chosen, probs = load / jnp.maximum(tokens, 1)[None, :, None]
    return load.shape[-1] * (chosen * probs).sum(-1)
