"""Multi-head latent attention, dense or sparse. Each token has one small latent, from which every head's key comes."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxcp.kernels.attention.interface import Queries
from jaxcp.kernels.attention.latent import LatentQueries
from jaxcp.kernels.sparse.interface import Chosen
from jaxcp.models.adapters.lora import Adapter
from jaxcp.models.layers import Hidden, Linear, RMSNorm, project_groups
from jaxcp.models.mixers.indexer import TokenIndexer
from jaxcp.models.row import RowContext
from jaxcp.models.spec import LatentAttentionSpec, NormSpec
from jaxcp.models.weights import ParameterFactory

_LATENT_NORM = NormSpec(1e-6)  # in `transformers`, whatever the config says


class LatentAttention(nnx.Module):
    def __init__(self, params: ParameterFactory, width: int, spec: LatentAttentionSpec, _: NormSpec) -> None:
        outer, queries, rank = ("embed", width), ("heads", spec.heads * spec.head_dim), spec.query_rank
        self.q = None if rank else Linear(params, outer, queries, bias=False)
        self.q_a = Linear(params, outer, (None, rank), spec.bias) if rank else None
        self.q_a_norm = RMSNorm(params, rank, _LATENT_NORM) if rank else None
        self.q_b = Linear(params, ("embed", rank), queries, bias=False) if rank else None
        self.kv_a = Linear(params, outer, (None, spec.latent_rank + spec.rotated_dim), spec.bias)
        self.kv_a_norm = RMSNorm(params, spec.latent_rank, _LATENT_NORM)
        expanded = "heads", spec.heads * (spec.unrotated_dim + spec.value_dim)
        self.kv_b = Linear(params, ("embed", spec.latent_rank), expanded, bias=False)
        self.o = Linear(params, ("heads", spec.heads * spec.value_dim), outer, spec.bias)
        self.indexer = TokenIndexer(params, width, spec) if spec.indexer else None
        self.spec = spec

    def __call__(self, x: Hidden, row: RowContext, chosen: Chosen | None) -> tuple[Hidden, Chosen | None]:
        """A sparse layer with no indexer attends to the keys `chosen` by the layer before."""
        spec, rotation = self.spec, row.rotations[self.spec.rope, self.spec.rotated_dim]
        narrow = self.q_a_norm(self.q_a(x)) if self.q_a and self.q_a_norm else x
        q = next(filter(None, (self.q, self.q_b)))(narrow).reshape(*x.shape[:2], spec.heads, -1)
        q, rotated_q = jnp.split(q, [spec.unrotated_dim], axis=3)
        latents, rotated_k = jnp.split(self.kv_a(x), [spec.latent_rank], axis=2)
        rotated_q, rotated_k = (rotation.apply(each, spec.interleaved) for each in (rotated_q, rotated_k[:, :, None]))
        latents, up = self._with_adapter(self.kv_a_norm(latents))
        if self.indexer is not None:
            chosen = self.indexer(x, narrow, row)
        if spec.top_k is None:
            queries = LatentQueries(jnp.concatenate([q, rotated_q], axis=3), up)
            mixed = row.attend(queries, latents[:, :, None], rotated_k, spec.scale)
        else:
            mixed = self._sparse(q, rotated_q, jnp.concatenate([latents, rotated_k[:, :, 0]], axis=2), up, row, chosen)
        return self.o(mixed.reshape(*x.shape[:2], -1)), chosen

    def _sparse(
        self, q: Queries, rotated_q: Queries, keys: Hidden, up: Array, row: RowContext, chosen: Chosen | None
    ) -> Queries:
        """`up` is applied to the queries and the outputs instead, so that all heads attend to the latents."""
        for_keys, for_values = jnp.split(up, [self.spec.unrotated_dim], axis=1)
        q = jnp.concatenate([project_groups(q, for_keys.mT), rotated_q], axis=3)
        mixed = row.attend_shared(q, (row.token_keys(keys),), chosen, self.spec.scale, up.shape[2])
        return project_groups(mixed, for_values)

    def _with_adapter(self, latents: Hidden) -> tuple[Hidden, Float[Array, "heads unrotated+value rank"]]:
        """The latents, and the matrix that expands them. LoRA widens both, since `W x + B y` is `[W B] [x y]`."""
        up, adapter = self.kv_b.weight.fetch(), self.kv_b.adapter
        if isinstance(adapter, Adapter):
            latents = jnp.concatenate([latents, adapter.narrow(latents)], axis=2)
            up = jnp.concatenate([up, adapter.b.weight.fetch()], axis=1)
        return latents, up.reshape(self.spec.heads, -1, latents.shape[2])
