"""DeepSeek-V4's attention. All heads share one key for each token, which is also its value.

A query attends to a window of tokens, to a sink, and in most layers to keys pooled from its document so far: to all of
them, or to those that an indexer chooses.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcp.cp.pooling import Pooling
from jaxcp.cp.sparse import attend_sparsely
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.sparse.interface import NONE, Chosen, Selection, SharedKeys
from jaxcp.models.layers import GroupedLinear, Hidden, Linear, RMSNorm, unit_rms
from jaxcp.models.mixers.indexer import Indexer
from jaxcp.models.row import RowContext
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
        keys, selection = self._with_pooled(row.cp.unshard_replicated(tokens), x, narrow, row)
        mixed = attend_sparsely(row.cp.mesh, row.sparse, dim**-0.5, dim, q, keys, selection, self.sinks.fetch())
        # The values were rotated with the keys. Turning the output back leaves only relative positions in it.
        return self.o_b(self.o_a(rotation.inverse().apply_to_last(mixed).reshape(*x.shape[:2], -1)))

    def _with_pooled(
        self, tokens: SharedKeys, x: Hidden, narrow: Hidden, row: RowContext
    ) -> tuple[SharedKeys, Selection]:
        """The pooled keys are numbered on from the tokens'."""
        if self.compressor is None:
            return tokens, Selection(row.ranges())
        (pooled, visible), first = self.compressor(x, row), tokens.shape[1]
        keys = jnp.concatenate([tokens, pooled], axis=1)
        if self.indexer is None:
            return keys, Selection((*row.ranges(), Ranges(first + visible.start, first + visible.end)))
        chosen = self.indexer(x, narrow, row)
        return keys, Selection(row.ranges(), jnp.where(chosen == NONE, NONE, first + chosen))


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

    def __call__(self, x: Hidden, row: RowContext) -> tuple[SharedKeys, Ranges]:
        """The whole row's keys, and those that each token sees. A key has the position of its group's first token."""
        pooling = Pooling(row.cp, self.size, self.overlap)
        values, gates = (row.cp.to_contiguous(project(x)) for project in (self.kv, self.gate))
        keys, positions = pooling.pool(values, gates, self.position_bias.fetch(), row.contiguous_offsets)
        keys = self.rope.rotation(positions, self.rotated_dim).apply_to_last(self.kv_norm(keys)[:, :, None])
        return pooling.gather(keys[:, :, 0]), pooling.visible(row.offsets)


class PooledIndexer(Indexer):
    """It chooses among the pooled keys of the query's document, and pools keys of its own for that."""

    def __init__(self, params: ParameterFactory, width: int, spec: CompressedAttentionSpec, norm: NormSpec) -> None:
        super().__init__(params := replace(params, constant=True), width, spec)
        self.keys = Compressor(params, width, self.dim, spec, norm)

    def __call__(self, x: Hidden, narrow: Hidden, row: RowContext) -> Chosen:
        x, narrow = jax.lax.stop_gradient((x, narrow))
        q, (keys, candidates) = row.rotations[self.rope].apply_to_last(self._queries(narrow)), self.keys(x, row)
        return self._choose(x, q, keys, (candidates,), row)
