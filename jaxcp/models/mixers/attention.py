"""Grouped-query attention, with the options that families differ in."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcp.kernels.attention.interface import Keys, Queries
from jaxcp.kernels.base import pad_to_multiple
from jaxcp.kernels.sparse.interface import Chosen
from jaxcp.models.layers import Hidden, Linear, RMSNorm, unit_rms
from jaxcp.models.mixers.indexer import GroupIndexer
from jaxcp.models.row import RowContext
from jaxcp.models.spec import AttentionSpec, NormSpec
from jaxcp.models.weights import ParameterFactory
from jaxcp.runtime.sharding import shard_count

KeptKeys = dict[int, tuple[Any, Any]]  # by `AttentionSpec.shared_keys`, what `RowContext.keep` gave


class Attention(nnx.Module):
    def __init__(self, params: ParameterFactory, width: int, spec: AttentionSpec, norm: NormSpec) -> None:
        outer, queries, keys = ("embed", width), spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.widths = (queries * (1 + spec.gated), keys, keys)
        count = 0 if spec.fused else 1 if spec.reuses_keys else 2 if spec.keys_as_values else 3
        self.q, self.k, self.v = (
            Linear(params, outer, ("heads", size), spec.qkv_bias) if number < count else None
            for number, size in enumerate(self.widths)
        )
        self.q_k_v = Linear(params, outer, ("heads", sum(self.widths)), spec.qkv_bias) if spec.fused else None
        if self.q_k_v is not None:
            self.q_k_v.weight.redescribe(fused_rows=self.widths)
        self.o = Linear(params, ("heads", queries), outer, spec.out_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(params, size if spec.wide_qk_norm else spec.head_dim, norm)
            if size and (spec.qk_norm or spec.wide_qk_norm)
            else None
            for size in (queries, 0 if spec.reuses_keys else keys)
        )
        self.sinks = params.weight(("heads",), (spec.heads,)) if spec.sinks else None
        self.indexer = GroupIndexer(params, width, spec, norm) if spec.indexer else None
        self.spec, self.eps = spec, norm.eps

    def __call__(self, x: Hidden, row: RowContext, kept: KeptKeys) -> tuple[Hidden, KeptKeys]:
        spec, rows, dim = self.spec, x.shape[:2], self.spec.head_dim
        if self.q_k_v is None:
            q, *own = (project(x) for project in (self.q, self.k, self.v) if project is not None)
        else:
            q, *own = jax.lax.split(self.q_k_v(x), self.widths, axis=2)
        q, gate = jnp.split(q.reshape(*rows, spec.heads, -1), [dim], axis=-1)
        q, scale = self._grown(self._placed(self.q_norm, q, row), row), spec.scale or dim**-0.5
        if self.indexer is not None:
            mixed = _attend_to_chosen(q, *self._keys_and_values(own, row), self.indexer(x, row), scale, row)
        else:
            k, v = row.keep(*self._keys_and_values(own, row)) if own else kept[spec.shared_keys or 0]
            kept = kept if spec.shared_keys is None else kept | {spec.shared_keys: (k, v)}
            mixed = row.attend(q, k, v, scale, None if self.sinks is None else self.sinks.fetch())
        if spec.gated:
            mixed = (mixed.astype(jnp.float32) * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)
        return self.o(mixed.reshape(*rows, -1)), kept

    def _keys_and_values(self, projected: list[Hidden], row: RowContext) -> tuple[Keys, Keys]:
        k, v = (x.reshape(*x.shape[:2], -1, self.spec.head_dim) for x in (projected[0], projected[-1]))
        return self._placed(self.k_norm, k, row), unit_rms(v, self.eps).astype(v.dtype) if self.spec.value_norm else v

    def _placed(self, norm: RMSNorm | None, x: jax.Array, row: RowContext) -> jax.Array:
        """Normed and rotated. The norm spans as many heads as its weight does: one, or all."""
        if norm is not None:
            x = norm(x.reshape(*x.shape[:2], -1, norm.weight.spec.shape[0])).reshape(x.shape)
        return x if self.spec.rope is None else row.rotations[self.spec.rope, self.spec.rotated_dim].apply(x)

    def _grown(self, q: Queries, row: RowContext) -> Queries:
        if self.spec.growth is None or row.position_ids is None:
            return q
        beta, positions = self.spec.growth
        return (q * (1 + beta * jnp.log1p(jnp.maximum(row.position_ids, 0) // positions))[..., None, None]).astype(
            q.dtype
        )


def _attend_to_chosen(q: Queries, k: Keys, v: Keys, chosen: Chosen, scale: float, row: RowContext) -> Queries:
    """The sparse kernels take one key for all heads, which begins with its value. So each group has a call of its own,
    with a value and a key side by side, and queries that begin with zeros."""
    mixed, dim = [], q.shape[3]
    for number, group in enumerate(jnp.split(q, k.shape[2], axis=2)):
        keys = row.token_keys(jnp.concatenate([v[:, :, number], k[:, :, number]], axis=2))
        wide = jnp.concatenate([jnp.zeros_like(group), group], axis=3)
        wide = pad_to_multiple(wide, 2, shard_count(row.cp.mesh, "heads"))
        mixed.append(row.attend_shared(wide, (keys,), chosen, scale, dim)[:, :, : group.shape[2]])
    return jnp.concatenate(mixed, axis=2)
