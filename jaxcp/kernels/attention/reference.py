"""Dense attention, and how far a kernel is from it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxcp.kernels.attention.interface import NO_KEYS, Kernel, Keys, PerQuery, Queries, nothing_seen
from jaxcp.kernels.attention.mask import Mask, Ranges, TreeRanges, all_ranges, causal_ranges
from jaxcp.kernels.base import contract

# Several times the rounding of each type, and far below what one lost tile or key does.
TOLERANCE = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 1.5e-2}


def dense_attention(q: Queries, k: Keys, v: Keys, mask: Mask, scale: float) -> tuple[Queries, PerQuery]:
    """(out, lse), with every score in memory."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    seen = jnp.stack([ranges.sees(jnp.arange(k.shape[1])) for ranges in all_ranges(mask)]).any(0)[:, :, None]
    scores = jnp.where(seen, contract("bqhd,bkhd->bqhk", q, k) * scale, NO_KEYS)
    return contract("bqhk,bkhd->bqhd", jax.nn.softmax(scores) * seen, v), jax.nn.logsumexp(scores, axis=-1)


def attention_error(got: Array, want: Array) -> Array:
    """A relative error, to whose scale queries that see no keys add nothing. If all are such, it is absolute."""
    return jnp.linalg.norm(got.astype(jnp.float32) - want) / jnp.maximum(
        jnp.linalg.norm(jnp.where(want == NO_KEYS, 0, want)), 1
    )


def kernel_errors(
    kernel: Kernel, head_dim: int, dtype: DTypeLike, group: int = 2, value_dim: int | None = None
) -> dict[str, float]:
    """The relative error of each of the kernel's results against float32 dense attention, the worst of several calls.

    The rows have long and short documents, padding and grouped queries, at a length that no tile divides. The second
    call is like a hop of the ring: it has a window, its keys lag its queries by one, and it adds to running sums.
    The next have one document, and none, since cuDNN is then given documents of no tokens. In another, later documents
    share the first as their prompt. A kernel for any ranges gets a last one, in which tokens see those after them too,
    as an image's patches do.
    """
    packed = np.r_[0:150, 0:3, np.tile(np.arange(5), 8), 0:200, [-1] * 28]
    index, offsets = jnp.arange(421)[None], jnp.asarray(np.stack([np.arange(421), packed]))
    whole, lagging = causal_ranges(index, offsets), causal_ranges(index - 1, offsets - 1, 130)
    random, scale, value_dim = np.random.default_rng(0), head_dim**-0.5, value_dim or head_dim
    sizes = (2 * group, head_dim), (2, head_dim), (2, value_dim), (2 * group, value_dim)
    inputs = [jnp.asarray(random.standard_normal((2, 421, *size)), dtype) for size in sizes]

    @partial(jax.jit, static_argnums=5)
    def errors(q: Array, k: Array, v: Array, dout: Array, mask: Mask, window: int | None) -> list[Array]:
        into, sums = (nothing_seen(q, v), jnp.zeros(q.shape)) if window else (None, None)
        options: dict[str, Any] = {"window": window, "rounded": not window}
        out, lse = kernel.forward(q, k, v, mask, scale, into=into, **options)
        delta = (dout.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)
        got = (out, lse, *kernel.backward(q, k, v, mask, scale, dout, lse, delta, into=(sums, None, None), **options))
        q, k, v, dout = (x.astype(jnp.float32) for x in (q, k, v, dout))
        out, pullback, lse = jax.vjp(partial(dense_attention, mask=mask, scale=scale), q, k, v, has_aux=True)
        return [*map(attention_error, got, (out, lse, *pullback(dout)))]

    first_row = jnp.array([[True], [False]])
    calls: list[tuple[Mask, int | None]] = [(whole, None), (lagging, 130)]
    calls += [(whole.only(first_row), None), (whole.only(first_row & False), None)]
    prompt = Ranges(jnp.zeros_like(offsets), jnp.where(whole.start >= 150, 150, 0)).only(offsets >= 0)
    calls.append((TreeRanges(whole, (prompt,)), None))
    if kernel.for_any_ranges is kernel:
        same_document = whole.start[:, :, None] == whole.start[:, None]
        calls.append((Ranges(whole.start, whole.start + same_document.sum(-1)).only(offsets >= 0), None))
    worst = np.max([errors(*inputs, *call) for call in calls], axis=0)
    return dict(zip(("out", "lse", "dq", "dk", "dv"), worst.tolist(), strict=True))
