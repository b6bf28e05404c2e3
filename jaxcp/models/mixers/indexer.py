"""Indexers, which choose each query's keys by a cheap score. A choice has no gradient, so they are never trained."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxcp.cp.pooling import Pooling
from jaxcp.kernels.attention.interface import Queries
from jaxcp.kernels.base import ALWAYS_KEPT
from jaxcp.kernels.sparse.interface import NONE, Chosen
from jaxcp.models.layers import Hidden, LayerNorm, Linear, RMSNorm
from jaxcp.models.row import RowContext, SharedKeySet
from jaxcp.models.spec import AttentionSpec, CompressedAttentionSpec, LatentAttentionSpec, NormSpec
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


class GroupIndexer(nnx.Module):
    """It chooses whole groups of tokens, by the means of their keys. A query also gets its own unfinished group."""

    def __init__(self, params: ParameterFactory, width: int, spec: AttentionSpec, norm: NormSpec) -> None:
        assert spec.indexer and spec.group_size and spec.top_k and spec.rope
        params, self.dim = replace(params, constant=True), spec.indexer.head_dim
        self.index_qk = Linear(params, ("embed", width), (None, (spec.indexer.heads + 1) * self.dim), bias=False)
        self.index_q_norm, self.index_k_norm = RMSNorm(params, self.dim, norm), RMSNorm(params, self.dim, norm)
        self.size, self.top_k, self.rope, self.rotated_dim = spec.group_size, spec.top_k, spec.rope, spec.rotated_dim

    def __call__(self, x: Hidden, row: RowContext) -> Chosen:
        def finish(keys: Hidden, positions: jax.Array) -> Hidden:
            return self.rope.rotation(positions, self.rotated_dim).apply(self.index_k_norm(keys)[:, :, None])[:, :, 0]

        both = self.index_qk(jax.lax.stop_gradient(x)).reshape(*x.shape[:2], -1, self.dim)
        q, k = row.rotations[self.rope, self.rotated_dim].apply(self.index_q_norm(both[:, :, :-1])), both[:, :, -1]
        pooling = Pooling(row.cp, self.size, overlap=False)
        keys = row.pooled_keys(pooling, k, jnp.zeros_like(k), jnp.zeros((self.size, self.dim)), finish)
        groups = checkpoint_name(row.choose(q, jnp.ones(q.shape[:3]), keys, self.top_k), ALWAYS_KEPT)
        return self._tokens(groups, row.offsets, *row.first_numbers(pooling))

    def _tokens(
        self, groups: Chosen, offsets: jax.Array, first_group: jax.Array | int, first: jax.Array | int
    ) -> Chosen:
        """The unfinished group's come first, so that no gap precedes a token."""
        size, seen = self.size, (offsets + 1)[..., None]
        place = jnp.arange((groups.shape[2] + 1) * size - 1)[None, None] - seen % size
        group = jnp.take_along_axis(groups, jnp.maximum(place, 0) // size, axis=2, mode="fill", fill_value=NONE)
        first_group, first = (jnp.broadcast_to(x, offsets.shape)[..., None] for x in (first_group, first))
        tokens = first + jnp.where(place < 0, seen + place, (group - first_group) * size + place % size)
        return jnp.where((place < 0) | (group != NONE), tokens, NONE)
