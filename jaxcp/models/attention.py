"""The one attention module."""

from flax import nnx

from jaxcp.cp.attention import attend
from jaxcp.cp.context import CPContext
from jaxcp.kernels.mask import Ranges
from jaxcp.models.layers import Hidden, Linear, RMSNorm
from jaxcp.models.rope import Rotation
from jaxcp.models.spec import AttentionSpec
from jaxcp.models.weights import Shapes


class Attention(nnx.Module):
    def __init__(self, shapes: Shapes, width: int, spec: AttentionSpec, norm_eps: float) -> None:
        outer = ("embed", width)
        queries, keys = ("heads", spec.heads * spec.head_dim), ("heads", spec.kv_heads * spec.head_dim)
        self.q = Linear(shapes, outer, queries, spec.qkv_bias)
        self.k = Linear(shapes, outer, keys, spec.qkv_bias)
        self.v = Linear(shapes, outer, keys, spec.qkv_bias)
        self.out = Linear(shapes, queries, outer, spec.out_bias)
        self.q_norm = RMSNorm(shapes, spec.head_dim, norm_eps) if spec.qk_norm else None
        self.k_norm = RMSNorm(shapes, spec.head_dim, norm_eps) if spec.qk_norm else None
        self.head_dim = spec.head_dim

    def __call__(self, x: Hidden, rotation: Rotation, ranges: Ranges, cp: CPContext) -> Hidden:
        rows = x.shape[:2]
        q, k, v = (project(x).reshape(*rows, -1, self.head_dim) for project in (self.q, self.k, self.v))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        mixed = attend(cp, rotation.apply(q), rotation.apply(k), v, ranges, self.head_dim**-0.5)
        return self.out(mixed.reshape(*rows, -1))
