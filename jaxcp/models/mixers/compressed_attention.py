"""DeepSeek-V4's attention. All heads share one key for each token, which is also its value.

A query attends to a window of tokens, to a sink, and in most layers to keys pooled from its document so far: to all of
them, or to those that an indexer chooses.
"""

from dataclasses import replace

import jax
from flax import nnx

from jaxcp.cp.pooling import Pooling
from jaxcp.kernels.sparse.interface import Chosen
from jaxcp.models.layers import GroupedLinear, Hidden, Linear, RMSNorm, unit_rms
from jaxcp.models.mixers.indexer import Indexer
from jaxcp.models.row import RowContext, SharedKeySet
from jaxcp.models.spec import CompressedAttentionSpec, NormSpec
from jaxcp.models.weights import ParameterFactory


class CompressedAttention(nnx.Module):
    def __init__(self, params: ParameterFactory, width: int, spec: CompressedAttentionSpec, norm: NormSpec) -> None:
        outer, queries = ("embed", width), spec.heads * spec.head_dim
        self.q_a = Linear(params, outer, (None, spec.query_rank), bias=False)
        self.q_a_norm = RMSNorm(params, spec.query_rank, norm)
        self.q_b = Linear(params, ("embed", spec.query_rank), ("heads", queries), bias=False)
        self.kv = Linear(params, outer, (None, spec.head_dim), bias=False)
        self.kv_norm = RMSNorm(params, spec.head_dim, norm)
        self.sinks = params.weight(("heads",), (spec.heads,), "zeros")
        self.compressor = Compressor(params, width, spec.head_dim, spec, norm) if spec.group_size else None
        self.indexer = PooledIndexer(params, width, spec, norm) if spec.indexer else None
        self.o_a = GroupedLinear(params, spec.out_groups, queries // spec.out_groups, spec.out_rank)
        self.o_b = Linear(params, ("heads", spec.out_groups * spec.out_rank), outer, bias=False)
        self.spec, self.eps = spec, norm.eps

    def __call__(self, x: Hidden, row: RowContext) -> Hidden:
        dim, rotation = self.spec.head_dim, row.rotations[self.spec.rope, self.spec.rotated_dim]
        narrow = self.q_a_norm(self.q_a(x))
        q = unit_rms(self.q_b(narrow).reshape(*x.shape[:2], -1, dim), self.eps)
        q = rotation.apply_to_last(q).astype(x.dtype)
        tokens = rotation.apply_to_last(self.kv_norm(self.kv(x))[:, :, None])[:, :, 0]
        sets = row.token_keys(tokens), *([self.compressor(x, row)] if self.compressor else [])
        chosen = self.indexer(x, narrow, row) if self.indexer else None
        mixed = row.attend_shared(q, sets, chosen, dim**-0.5, dim, self.sinks.fetch())
        # The values were rotated with the keys. Turning the output back leaves only relative positions in it.
        return self.o_b(self.o_a(rotation.inverse().apply_to_last(mixed).reshape(*x.shape[:2], -1)))


class Compressor(nnx.Module):
    """One key for each group of a document's tokens, pooled with learned weights."""

    def __init__(
        self, params: ParameterFactory, width: int, dim: int, spec: CompressedAttentionSpec, norm: NormSpec
    ) -> None:
        assert spec.group_size
        self.size, self.overlap = spec.group_size, spec.indexer is not None
        features = dim * (1 + self.overlap)
        self.kv = Linear(params, ("embed", width), (None, features), bias=False)
        self.gate = Linear(params, ("embed", width), (None, features), bias=False)
        self.position_bias = params.weight((None, None), (self.size, features), "zeros")
        self.kv_norm = RMSNorm(params, dim, norm)
        self.rope, self.rotated_dim = spec.rope, spec.rotated_dim

    def __call__(self, x: Hidden, row: RowContext) -> SharedKeySet:
        def finish(keys: Hidden, positions: jax.Array) -> Hidden:
            rotation = self.rope.rotation(positions, self.rotated_dim)
            return rotation.apply_to_last(self.kv_norm(keys)[:, :, None])[:, :, 0]

        pooling = Pooling(row.cp, self.size, self.overlap)
        return row.pooled_keys(pooling, self.kv(x), self.gate(x), self.position_bias.fetch(), finish)


class PooledIndexer(Indexer):
    """It chooses among the pooled keys of the query's document, and pools keys of its own for that."""

    def __init__(self, params: ParameterFactory, width: int, spec: CompressedAttentionSpec, norm: NormSpec) -> None:
        super().__init__(params := replace(params, constant=True), width, spec)
        self.keys = Compressor(params, width, self.dim, spec, norm)

    def __call__(self, x: Hidden, narrow: Hidden, row: RowContext) -> Chosen:
        x, narrow = jax.lax.stop_gradient((x, narrow))
        q, keys = row.rotations[self.rope].apply_to_last(self._queries(narrow)), self.keys(x, row)
        return self._choose(x, q, keys, row)
