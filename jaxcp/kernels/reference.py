"""Dense attention, and how far a kernel is from it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxcp.kernels.base import NO_KEYS, Kernel, Keys, PerQuery, Queries, contract
from jaxcp.kernels.mask import Ranges, causal_ranges

# Several times the rounding of each type, and far below what one lost tile or key does.
TOLERANCE = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 1.5e-2}


def dense_attention(q: Queries, k: Keys, v: Keys, ranges: Ranges, scale: float) -> tuple[Queries, PerQuery]:
    """(out, lse), with every score in memory."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    seen = ranges.sees(jnp.arange(k.shape[1]))[:, :, None]
    scores = jnp.where(seen, contract("bqhd,bkhd->bqhk", q, k) * scale, NO_KEYS)
    return contract("bqhk,bkhd->bqhd", jax.nn.softmax(scores) * seen, v), jax.nn.logsumexp(scores, axis=-1)


def kernel_errors(kernel: Kernel, head_dim: int, dtype: DTypeLike, group: int = 2) -> dict[str, float]:
    """The relative error of each of the kernel's results against float32 dense attention.

    The rows have documents, a window, padding and grouped queries, at a length that no tile divides.
    """
    positions = np.stack([np.arange(421), np.r_[0:150, 0:3, 0:200, [-1] * 68]])
    ranges = causal_ranges(jnp.arange(421)[None], jnp.asarray(positions), window=330)
    random, scale = np.random.default_rng(0), head_dim**-0.5
    inputs = [jnp.asarray(random.standard_normal((2, 421, n, head_dim)), dtype) for n in (2 * group, 2, 2, 2 * group)]

    @jax.jit
    def errors(q: Array, k: Array, v: Array, dout: Array, ranges: Ranges) -> list[Array]:
        out, lse = kernel.forward(q, k, v, ranges, scale)
        got = (out, lse, *kernel.backward(q, k, v, ranges, scale, dout, lse, (dout.astype(out.dtype) * out).sum(-1)))
        q, k, v, dout = (x.astype(jnp.float32) for x in (q, k, v, dout))
        out, pullback, lse = jax.vjp(partial(dense_attention, ranges=ranges, scale=scale), q, k, v, has_aux=True)
        want = (out, lse, *pullback(dout))
        return [
            jnp.linalg.norm(a - b) / jnp.linalg.norm(jnp.where(b == NO_KEYS, 0, b))
            for a, b in zip(got, want, strict=True)
        ]

    return dict(zip(("out", "lse", "dq", "dk", "dv"), map(float, errors(*inputs, ranges)), strict=True))
