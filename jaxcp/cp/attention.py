"""Attention over dealt rows: the context's style under `shard_map`, with its own gradient."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxcp.cp.context import CPContext
from jaxcp.kernels.base import ALWAYS_KEPT, Keys, PerQuery, Queries
from jaxcp.kernels.mask import Ranges
from jaxcp.runtime.sharding import BY_HEAD, BY_TOKEN

Sinks = Float[Array, " heads"] | None
Saved = tuple[Queries, Keys, Keys, Ranges, Sinks, Queries, PerQuery]


def attend(cp: CPContext, q: Queries, k: Keys, v: Keys, ranges: Ranges, scale: float, sinks: Sinks = None) -> Queries:
    """All arrays are in dealt order. `ranges` count in the order of the text."""
    kv_heads = k.shape[2]
    copies = math.lcm(kv_heads, cp.mesh.shape["tp"]) // kv_heads  # the fewest that give each tp rank whole heads
    if copies > 1:
        k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    return _attend(cp, scale, q, k, v, ranges, sinks)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(cp: CPContext, scale: float, q: Queries, k: Keys, v: Keys, ranges: Ranges, sinks: Sinks) -> Queries:
    return _forward(cp, scale, q, k, v, ranges, sinks)[0]


def _forward(
    cp: CPContext, scale: float, q: Queries, k: Keys, v: Keys, ranges: Ranges, sinks: Sinks
) -> tuple[Queries, Saved]:
    specs = (BY_HEAD, BY_HEAD, BY_HEAD, BY_TOKEN)
    out, lse = jax.shard_map(
        cp.on_device(scale).forward, mesh=cp.mesh, in_specs=specs, out_specs=BY_HEAD, check_vma=False
    )(q, k, v, ranges)
    if sinks is not None:  # a key whose value is 0, which joins once, after all the others
        out = out.astype(jnp.float32) * jax.nn.sigmoid(lse - sinks[None, None])[..., None]
        lse = jnp.logaddexp(lse, sinks[None, None])
    out, lse = checkpoint_name(out.astype(q.dtype), ALWAYS_KEPT), checkpoint_name(lse, ALWAYS_KEPT)
    return out, (q, k, v, ranges, sinks, out, lse)


def _backward(cp: CPContext, scale: float, saved: Saved, dout: Queries) -> tuple[Array, Array, Array, None, Sinks]:
    q, k, v, ranges, sinks, out, lse = saved
    delta = (dout.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)
    specs = (BY_HEAD, BY_HEAD, BY_HEAD, BY_TOKEN, BY_HEAD, BY_HEAD, BY_HEAD)
    dq, dk, dv = jax.shard_map(
        cp.on_device(scale).backward, mesh=cp.mesh, in_specs=specs, out_specs=BY_HEAD, check_vma=False
    )(q, k, v, ranges, dout, lse, delta)
    dsinks = None if sinks is None else -(jnp.exp(sinks[None, None] - lse) * delta).sum((0, 1))
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None, dsinks


_attend.defvjp(_forward, _backward)
