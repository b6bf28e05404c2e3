"""Grouped-query attention, with the options that families differ in."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcp.models.layers import Hidden, Linear, RMSNorm
from jaxcp.models.row import RowContext
from jaxcp.models.spec import AttentionSpec, NormSpec
from jaxcp.models.weights import ParameterFactory


class Attention(nnx.Module):
    def __init__(self, params: ParameterFactory, width: int, spec: AttentionSpec, norm: NormSpec) -> None:
        outer, queries, keys = ("embed", width), spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.widths = (queries * (1 + spec.gated), keys, keys)
        self.q, self.k, self.v = (
            None if spec.fused else Linear(params, outer, ("heads", size), spec.qkv_bias) for size in self.widths
        )
        self.q_k_v = Linear(params, outer, ("heads", sum(self.widths)), spec.qkv_bias) if spec.fused else None
        self.o = Linear(params, ("heads", queries), outer, spec.out_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(params, size if spec.wide_qk_norm else spec.head_dim, norm)
            if spec.qk_norm or spec.wide_qk_norm
            else None
            for size in (queries, keys)
        )
        self.sinks = params.weight(("heads",), (spec.heads,)) if spec.sinks else None
        self.spec = spec

    def __call__(self, x: Hidden, row: RowContext) -> Hidden:
        rows, dim = x.shape[:2], self.spec.head_dim
        if self.q_k_v is None:
            q, k, v = (project(x) for project in (self.q, self.k, self.v) if project is not None)
        else:
            q, k, v = jax.lax.split(self.q_k_v(x), self.widths, axis=2)
        q, gate = jnp.split(q.reshape(*rows, self.spec.heads, -1), [dim], axis=-1)
        k, v = k.reshape(*rows, -1, dim), v.reshape(*rows, -1, dim)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = _normed(self.q_norm, q), _normed(self.k_norm, k)
        if self.spec.rope is not None:
            rotation = row.rotations[self.spec.rope, self.spec.rotated_dim]
            q, k = rotation.apply(q), rotation.apply(k)
        sinks = None if self.sinks is None else self.sinks.fetch()
        mixed = row.attend(q, k, v, self.spec.scale or dim**-0.5, sinks)
        if self.spec.gated:
            mixed = (mixed.astype(jnp.float32) * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)
        return self.o(mixed.reshape(*rows, -1))


def _normed(norm: RMSNorm, x: jax.Array) -> jax.Array:
    """The norm spans as many heads as its weight does: one, or all."""
    return norm(x.reshape(*x.shape[:2], -1, norm.weight.spec.shape[0])).reshape(x.shape)
