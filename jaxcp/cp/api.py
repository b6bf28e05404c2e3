"""Ring attention for people who have their own JAX model."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxcp.cp.attention import attend
from jaxcp.cp.context import CPContext
from jaxcp.errors import UserError
from jaxcp.kernels.attention.interface import Keys, Queries
from jaxcp.kernels.attention.mask import document_offsets
from jaxcp.runtime.sharding import shard_count


@partial(jax.jit, static_argnames=("cp", "window", "scale", "sharded"))
def ring_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    cp: CPContext,
    *,
    segment_ids: Int[Array, "batch seq"] | None = None,
    window: int | None = None,
    scale: float | None = None,
    sharded: bool = False,
) -> Queries:
    """Exact causal attention, with rows over `dp`, tokens over `cp` and heads over `tp`. It is differentiable.

    Args:
        q: `[batch, seq, heads, dim]`.
        k, v: `[batch, seq, kv_heads, dim]`, where `kv_heads` divides `heads`.
        cp: From `make_context`.
        segment_ids: `[batch, seq]`, always in the order of the text. Each run of equal ids is a document that sees
            no other. 0 is padding, whose output is 0.
        window: A token sees at most this many tokens, itself included.
        scale: Multiplies the scores. Defaults to `dim ** -0.5`.
        sharded: `q`, `k` and `v` have been through `cp.shard`, and the output stays in that order. A model that
            shards its tokens once saves the exchanges that each call otherwise makes.
    """
    _check(q, k, v, cp, sharded)
    rows = (len(q), cp.seq_len)
    if segment_ids is not None and segment_ids.shape != rows:
        raise UserError(f"segment_ids has the shape {segment_ids.shape}. It must be {rows}.")
    if window is not None and window < 1:
        raise UserError(f"window is {window}. It must be 1 or more, or None.")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if segment_ids is None:
        segment_ids = jnp.ones(rows, jnp.int32)
    offsets = cp.shard_replicated(document_offsets(segment_ids), fill=-1)
    if sharded:
        return attend(cp, q, k, v, offsets, scale, window)
    return cp.unshard(attend(cp, cp.shard(q), cp.shard(k), cp.shard(v), offsets, scale, window))


def _check(q: Queries, k: Keys, v: Keys, cp: CPContext, sharded: bool) -> None:
    tokens, dp, tp = (
        cp.layout.padded_len if sharded else cp.seq_len,
        shard_count(cp.mesh, "batch"),
        shard_count(cp.mesh, "heads"),
    )
    if not (q.ndim == k.ndim == 4 and k.shape == v.shape == (len(q), tokens, k.shape[2], q.shape[3])) or (
        q.shape[1] != tokens or q.shape[2] % k.shape[2]
    ):
        raise UserError(
            f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}. They must be "
            f"[batch, {tokens}, heads, dim] and twice [batch, {tokens}, kv_heads, dim], where kv_heads divides heads."
        )
    if not q.dtype == k.dtype == v.dtype:
        raise UserError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. They must have one type.")
    if len(q) % dp or q.shape[2] % tp:
        raise UserError(f"dp={dp} must divide the {len(q)} rows, and tp={tp} must divide the {q.shape[2]} query heads.")
