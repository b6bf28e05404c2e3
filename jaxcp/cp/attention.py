"""Attention over sharded rows: the context's style under `shard_map`, with its own gradient."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxcp.cp.context import CPContext
from jaxcp.cp.style import Style
from jaxcp.cp.ulysses import Ulysses
from jaxcp.kernels.attention.interface import Keys, PerQuery, Queries, delta_of
from jaxcp.kernels.attention.latent import LatentQueries
from jaxcp.kernels.attention.mask import Mask, Ranges, TreeRanges, causal_ranges, within_window
from jaxcp.kernels.base import ATTENTION, PROJECTION
from jaxcp.runtime.sharding import BY_HEAD, BY_TOKEN, mesh_axes, partition_spec, per_device

Sinks = Float[Array, " heads"] | None
_Residuals = tuple[Queries, Keys, Keys, Mask, Sinks, Queries, PerQuery]


def attend(
    cp: CPContext, q: Queries | LatentQueries, k: Keys, v: Keys, offsets: Int[Array, "batch seq"], scale: float,
    window: int | None = None, sinks: Sinks = None, earlier: tuple[Ranges, ...] = (),
) -> Queries:  # fmt: skip
    """All arrays are in the order of the shards. `offsets` count from 0 in each document, and are -1 for padding.

    `earlier` gives each token further ranges of the row, which it sees as if they directly preceded its document.
    """
    return attend_within(cp, q, k, v, causal_mask(cp, offsets, window, earlier), scale, window, sinks)


def attend_within(
    cp: CPContext, q: Queries | LatentQueries, k: Keys, v: Keys, mask: Mask, scale: float,
    window: int | None = None, sinks: Sinks = None,
) -> Queries:  # fmt: skip
    """For a mask that is not causal, the context's kernels must take any ranges."""
    copies = cp.whole_kv_heads(k.shape[2]) // k.shape[2]
    if copies > 1:
        k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    return attend_in_style(cp.mesh, cp.on_device(scale, window, q.shape[2], k.shape[2]), BY_HEAD, q, k, v, mask, sinks)


def causal_mask(
    cp: CPContext, offsets: Int[Array, "batch seq"], window: int | None, earlier: tuple[Ranges, ...]
) -> Mask:
    own = causal_ranges(cp.index(), offsets, cp.short_window(window))
    return TreeRanges(own, within_window(earlier, offsets, cp.short_window(window))) if earlier else own


def _query_spec(q: Queries | LatentQueries) -> Any:
    return LatentQueries(BY_HEAD, partition_spec("heads")) if isinstance(q, LatentQueries) else BY_HEAD  # type: ignore[arg-type]


def _arranged(mesh: Mesh, style: Style, q: Any, k: Keys, v: Keys, mask: Mask) -> tuple[Any, Keys, Keys, Mask]:
    """What Ulysses has exchanged is kept as a projection's result is. Each device's part is its own affair."""
    if not isinstance(style, Ulysses):
        return q, k, v, mask
    specs, latent = (BY_HEAD, BY_HEAD, BY_HEAD, BY_TOKEN), isinstance(q, LatentQueries)
    arranged = per_device(mesh, style.arrange, specs, specs)(q.q if latent else q, k, v, mask)
    queries, k, v, mask = jax.tree.map(partial(checkpoint_name, name=PROJECTION), arranged)
    return q._replace(q=queries) if latent else queries, k, v, mask


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def attend_in_style(
    mesh: Mesh, style: Style, key_spec: PartitionSpec, q: Any, k: Any, v: Any, mask: Any, sinks: Sinks
) -> Queries:
    return _forward(mesh, style, key_spec, q, k, v, mask, sinks)[0]


def _forward(
    mesh: Mesh, style: Style, key_spec: PartitionSpec, q: Queries, k: Keys, v: Keys, mask: Mask, sinks: Sinks
) -> tuple[Queries, _Residuals]:
    q, k, v, mask = _arranged(mesh, style, q, k, v, mask)
    out, lse = per_device(mesh, style.forward, (_query_spec(q), key_spec, key_spec, BY_TOKEN), BY_HEAD)(q, k, v, mask)
    if sinks is not None:  # a sink is a key whose value is 0, and joins last
        out = out.astype(jnp.float32) * jax.nn.sigmoid(lse - sinks[None, None])[..., None]
        lse = jnp.logaddexp(lse, sinks[None, None])
    out, lse = checkpoint_name(out.astype(q.dtype), ATTENTION), checkpoint_name(lse, ATTENTION)
    return out, (q, k, v, mask, sinks, out, lse)


def _backward(mesh: Mesh, style: Style, key_spec: PartitionSpec, saved: _Residuals, dout: Queries) -> tuple[Any, ...]:
    q, k, v, mask, sinks, out, lse = saved
    delta = delta_of(dout, out)

    def local(*given: Any) -> tuple[Any, Keys, Keys]:
        dq, dk, dv = style.backward(*given)
        if isinstance(dq, LatentQueries):
            return dq._replace(up=jax.lax.psum(dq.up, mesh_axes("batch", "seq"))), dk, dv
        return dq, dk, dv

    specs = (_query_spec(q), key_spec, key_spec, BY_TOKEN, BY_HEAD, BY_HEAD, BY_HEAD)
    found = per_device(mesh, local, specs, specs[:3])(q, k, v, mask, dout, lse, delta)
    dq, dk, dv = jax.tree.map(lambda gradient, x: gradient.astype(x.dtype), found, (q, k, v))
    dsinks = None if sinks is None else -(jnp.exp(sinks[None, None] - lse) * delta).sum((0, 1))
    return dq, dk, dv, None, dsinks


attend_in_style.defvjp(_forward, _backward)
