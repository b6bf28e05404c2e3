"""Gemma 4's per-layer embeddings: each token has a small vector for each layer, which is added through a gate."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxcp.models.embedding import look_up, without_gradient_at
from jaxcp.models.layers import Hidden, Linear, RMSNorm
from jaxcp.models.spec import LayerEmbeddingSpec, ModelSpec, NormSpec
from jaxcp.models.weights import ParameterFactory


class LayerEmbeddings(nnx.Module):
    def __init__(self, params: ParameterFactory, model: ModelSpec, spec: LayerEmbeddingSpec) -> None:
        self.table = params.weight(("vocab", "embed"), (spec.vocab, spec.layers * spec.dim))
        self.projection = Linear(params, ("embed", model.width), (None, spec.layers * spec.dim), bias=False)
        self.norm = RMSNorm(params, spec.dim, model.norm)
        self.spec, self.pad_id = spec, model.pad_id

    def __call__(self, embeddings: Hidden, input_ids: Int[Array, "batch seq"]) -> tuple[Hidden, ...]:
        """One for each layer: the token's own row of the table, plus a projection of its main embedding."""
        shape = *input_ids.shape, self.spec.layers, self.spec.dim
        own = without_gradient_at(self.pad_id, input_ids, look_up(self.table, input_ids)).astype(jnp.float32)
        projected = self.projection(embeddings).astype(jnp.float32) * embeddings.shape[2] ** -0.5
        both = (self.norm(projected.reshape(shape)) + own.reshape(shape) * self.spec.dim**0.5) * 2**-0.5
        return jnp.unstack(both.astype(embeddings.dtype), axis=2)


class EmbeddingGate(nnx.Module):
    def __init__(self, params: ParameterFactory, width: int, dim: int, norm: NormSpec) -> None:
        self.narrow = Linear(params, ("embed", width), (None, dim), bias=False)
        self.widen = Linear(params, (None, dim), ("embed", width), bias=False)
        self.widened_norm = RMSNorm(params, width, norm)

    def __call__(self, x: Hidden, embedding: Hidden) -> Hidden:
        gate = jax.nn.gelu(self.narrow(x).astype(jnp.float32), approximate=True)
        return self.widened_norm(self.widen((gate * embedding).astype(x.dtype)))
