"""Attention over dealt rows: the context's style under `shard_map`, with its own gradient."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxcp.cp.context import CPContext
from jaxcp.kernels.base import Keys, PerQuery, Queries
from jaxcp.kernels.mask import Ranges
from jaxcp.runtime.sharding import spec

# A remat policy that saves this name keeps `out` and `lse`, so that attention runs forward only once.
ATTENTION_OUTPUT = "attention_output"

_HEADS = spec("batch", "seq", "heads")
_TOKENS = spec("batch", "seq")

Saved = tuple[Queries, Keys, Keys, Ranges, Queries, PerQuery]


def attend(cp: CPContext, q: Queries, k: Keys, v: Keys, ranges: Ranges, scale: float) -> Queries:
    """All arrays are in dealt order. `ranges` count in the order of the text."""
    kv_heads = k.shape[2]
    copies = math.lcm(kv_heads, cp.mesh.shape["tp"]) // kv_heads  # the fewest that give each tp rank whole heads
    if copies > 1:
        k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    return _attend(cp, scale, q, k, v, ranges)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(cp: CPContext, scale: float, q: Queries, k: Keys, v: Keys, ranges: Ranges) -> Queries:
    return _forward(cp, scale, q, k, v, ranges)[0]


def _forward(cp: CPContext, scale: float, q: Queries, k: Keys, v: Keys, ranges: Ranges) -> tuple[Queries, Saved]:
    specs = (_HEADS, _HEADS, _HEADS, _TOKENS)
    out, lse = jax.shard_map(
        cp.on_device(scale).forward, mesh=cp.mesh, in_specs=specs, out_specs=_HEADS, check_vma=False
    )(q, k, v, ranges)
    out, lse = checkpoint_name(out.astype(q.dtype), ATTENTION_OUTPUT), checkpoint_name(lse, ATTENTION_OUTPUT)
    return out, (q, k, v, ranges, out, lse)


def _backward(cp: CPContext, scale: float, saved: Saved, dout: Queries) -> tuple[Array, Array, Array, None]:
    q, k, v, ranges, out, lse = saved
    delta = (dout.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)
    specs = (_HEADS, _HEADS, _HEADS, _TOKENS, _HEADS, _HEADS, _HEADS)
    dq, dk, dv = jax.shard_map(
        cp.on_device(scale).backward, mesh=cp.mesh, in_specs=specs, out_specs=_HEADS, check_vma=False
    )(q, k, v, ranges, dout, lse, delta)
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None


_attend.defvjp(_forward, _backward)
