"""Indexers, which choose each query's keys by a cheap score. A choice has no gradient, so they are never trained."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxcp.kernels.attention.interface import Queries
from jaxcp.kernels.base import ALWAYS_KEPT
from jaxcp.kernels.sparse.interface import Chosen
from jaxcp.models.layers import Hidden, LayerNorm, Linear
from jaxcp.models.row import RowContext, SharedKeySet
from jaxcp.models.spec import CompressedAttentionSpec, LatentAttentionSpec
from jaxcp.models.weights import ParameterFactory


class Indexer(nnx.Module):
    def __init__(
        self, params: ParameterFactory, width: int, spec: LatentAttentionSpec | CompressedAttentionSpec
    ) -> None:
        assert spec.indexer and spec.query_rank and spec.top_k
        heads, self.dim, self.top_k = spec.indexer.heads, spec.indexer.head_dim, spec.top_k
        self.index_q = Linear(params, ("embed", spec.query_rank), (None, heads * self.dim), bias=False)
        self.head_weights = Linear(params, ("embed", width), (None, heads), bias=False)
        self.rope, self.interleaved = (spec.rope, spec.rotated_dim), spec.indexer.interleaved

    def _queries(self, narrow: Hidden) -> Queries:
        return self.index_q(narrow).reshape(*narrow.shape[:2], -1, self.dim)

    def _choose(self, x: Hidden, q: Queries, keys: SharedKeySet, row: RowContext) -> Chosen:
        """The scores' constant factors change no order, and are left out."""
        weights = self.head_weights(x).astype(jnp.float32)
        chosen = row.choose(q, weights, keys, self.top_k)
        return checkpoint_name(chosen, ALWAYS_KEPT)  # so that the backward pass can't choose differently


class TokenIndexer(Indexer):
    """It chooses among the tokens of the query's document."""

    def __init__(self, params: ParameterFactory, width: int, spec: LatentAttentionSpec) -> None:
        super().__init__(params := replace(params, constant=True), width, spec)
        self.index_k = Linear(params, ("embed", width), (None, self.dim), bias=False)
        self.k_norm = LayerNorm(params, self.dim, 1e-6)

    def __call__(self, x: Hidden, narrow: Hidden, row: RowContext) -> Chosen:
        (x, narrow), rotation = jax.lax.stop_gradient((x, narrow)), row.rotations[self.rope]
        q = rotation.apply(self._queries(narrow), self.interleaved)
        keys = rotation.apply(self.k_norm(self.index_k(x))[:, :, None], self.interleaved)[:, :, 0]
        return self._choose(x, q, row.token_keys(keys), row)
