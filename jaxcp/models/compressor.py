"""One key for each group of a document's tokens, pooled with learned weights."""

from flax import nnx

from jaxcp.cp.pooling import Pooling
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.sparse.interface import SharedKeys
from jaxcp.models.layers import Hidden, Linear, RMSNorm
from jaxcp.models.row import RowContext
from jaxcp.models.spec import CompressedAttentionSpec, NormSpec
from jaxcp.models.weights import ParameterFactory


class Compressor(nnx.Module):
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
