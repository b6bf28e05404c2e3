"""Attention over sharded rows: the context's style under `shard_map`, with its own gradient."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxcp.cp.context import CPContext
from jaxcp.cp.style import Style
from jaxcp.cp.ulysses import Ulysses
from jaxcp.kernels.attention.interface import Keys, Partial, PerQuery, Queries
from jaxcp.kernels.attention.latent import LatentQueries
from jaxcp.kernels.attention.mask import Mask, Ranges, TreeRanges, causal_ranges, prompt_ranges
from jaxcp.kernels.base import ATTENTION, PROJECTION
from jaxcp.runtime.sharding import BY_HEAD, BY_TOKEN, mesh_axes, partition_spec

Sinks = Float[Array, " heads"] | None
_Residuals = tuple[Queries, Keys, Keys, Mask, Sinks, Queries, PerQuery]


def attend(
    cp: CPContext, q: Queries | LatentQueries, k: Keys, v: Keys, offsets: Int[Array, "batch seq"], scale: float,
    window: int | None = None, sinks: Sinks = None, prompts: Ranges | None = None,
) -> Queries:  # fmt: skip
    """All arrays are in the order of the shards. `offsets` count from 0 in each document, and are -1 for padding.

    `prompts` gives each token a further range of the row, which it sees as if that directly preceded its document.
    """
    return attend_within(cp, q, k, v, causal_mask(cp, offsets, window, prompts), scale, window, sinks)


def attend_within(
    cp: CPContext, q: Queries | LatentQueries, k: Keys, v: Keys, mask: Mask, scale: float,
    window: int | None = None, sinks: Sinks = None,
) -> Queries:  # fmt: skip
    """For a mask that is not causal, the context's kernels must take any ranges."""
    copies = cp.whole_kv_heads(k.shape[2]) // k.shape[2]
    if copies > 1:
        k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    return _attend(cp.mesh, cp.on_device(scale, window, q.shape[2], k.shape[2]), q, k, v, mask, sinks)


def causal_mask(cp: CPContext, offsets: Int[Array, "batch seq"], window: int | None, prompts: Ranges | None) -> Mask:
    own = causal_ranges(cp.index(), offsets, cp.short_window(window))
    return own if prompts is None else TreeRanges(own, (prompt_ranges(prompts, offsets, cp.short_window(window)),))


def keep_with_sinks(out: Queries, lse: PerQuery, sinks: Sinks, dtype: DTypeLike) -> Partial:
    """Attention's results, named for the backward pass to keep. A sink is a key whose value is 0, and joins last."""
    if sinks is not None:
        out = out.astype(jnp.float32) * jax.nn.sigmoid(lse - sinks[None, None])[..., None]
        lse = jnp.logaddexp(lse, sinks[None, None])
    return checkpoint_name(out.astype(dtype), ATTENTION), checkpoint_name(lse, ATTENTION)


def sink_gradients(sinks: Sinks, lse: PerQuery, delta: PerQuery) -> Sinks:
    return None if sinks is None else -(jnp.exp(sinks[None, None] - lse) * delta).sum((0, 1))


def _query_spec(q: Queries | LatentQueries) -> Any:
    return LatentQueries(BY_HEAD, partition_spec("heads")) if isinstance(q, LatentQueries) else BY_HEAD  # type: ignore[arg-type]


def _arranged(mesh: Mesh, style: Style, q: Any, k: Keys, v: Keys, mask: Mask) -> tuple[Any, Keys, Keys, Mask]:
    """What Ulysses has exchanged is kept as a projection's result is. Each device's part is its own affair."""
    if not isinstance(style, Ulysses):
        return q, k, v, mask
    specs, latent = (BY_HEAD, BY_HEAD, BY_HEAD, BY_TOKEN), isinstance(q, LatentQueries)
    on_mesh = jax.shard_map(style.arrange, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    arranged = on_mesh(q.q if latent else q, k, v, mask)
    queries, k, v, mask = jax.tree.map(partial(checkpoint_name, name=PROJECTION), arranged)
    return q._replace(q=queries) if latent else queries, k, v, mask


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(mesh: Mesh, style: Style, q: Any, k: Keys, v: Keys, ranges: Mask, sinks: Sinks) -> Queries:
    return _forward(mesh, style, q, k, v, ranges, sinks)[0]


def _forward(
    mesh: Mesh, style: Style, q: Queries, k: Keys, v: Keys, ranges: Mask, sinks: Sinks
) -> tuple[Queries, _Residuals]:
    q, k, v, ranges = _arranged(mesh, style, q, k, v, ranges)
    specs = (_query_spec(q), BY_HEAD, BY_HEAD, BY_TOKEN)
    on_mesh = jax.shard_map(style.forward, mesh=mesh, in_specs=specs, out_specs=BY_HEAD, check_vma=False)
    out, lse = keep_with_sinks(*on_mesh(q, k, v, ranges), sinks, q.dtype)
    return out, (q, k, v, ranges, sinks, out, lse)


def _backward(mesh: Mesh, style: Style, saved: _Residuals, dout: Queries) -> tuple[Array, Array, Array, None, Sinks]:
    q, k, v, ranges, sinks, out, lse = saved
    delta = (dout.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)

    def local(*given: Any) -> tuple[Any, Keys, Keys]:
        dq, dk, dv = style.backward(*given)
        if isinstance(dq, LatentQueries):
            return dq._replace(up=jax.lax.psum(dq.up, mesh_axes("batch", "seq"))), dk, dv
        return dq, dk, dv

    specs = (_query_spec(q), BY_HEAD, BY_HEAD, BY_TOKEN, BY_HEAD, BY_HEAD, BY_HEAD)
    on_mesh = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs[:3], check_vma=False)
    found = on_mesh(q, k, v, ranges, dout, lse, delta)
    dq, dk, dv = jax.tree.map(lambda gradient, x: gradient.astype(x.dtype), found, (q, k, v))
    return dq, dk, dv, None, sink_gradients(sinks, lse, delta)


_attend.defvjp(_forward, _backward)
