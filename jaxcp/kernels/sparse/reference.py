"""Sparse attention through a dense mask, and how far a kernel is from it."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxcp.kernels.attention.interface import NO_KEYS, Partial, PerQuery, Queries
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.attention.reference import attention_error
from jaxcp.kernels.base import contract, relative_error
from jaxcp.kernels.sparse.interface import NONE, Chosen, Matrices, Selection, SharedKeys, SparseKernel

Seen = Bool[Array, "batch queries keys"]

_QUERIES, _KEYS, _TOP_K = 150, 700, 70


def dense_choice(q: Queries, weights: PerQuery, keys: SharedKeys, candidates: Seen, top_k: int) -> Seen:
    scores = (jax.nn.relu(contract("bqhd,bkd->bqhk", q, keys)) * weights[..., None]).sum(2)
    order = jnp.argsort(jnp.where(candidates, 0 - scores, jnp.inf), stable=True)
    return candidates & (jnp.argsort(order) < top_k)


def dense_sparse_attention(q: Queries, keys: SharedKeys, seen: Seen, scale: float, value_dim: int) -> Partial:
    scores = jnp.where(seen[:, :, None], contract("bqhd,bkd->bqhk", q, keys) * scale, NO_KEYS)
    weights = jax.nn.softmax(scores) * seen[:, :, None]
    return contract("bqhk,bkd->bqhd", weights, keys[..., :value_dim]), jax.nn.logsumexp(scores, axis=-1)


def balanced(matrices: Matrices, rounds: int, eps: float) -> Matrices:
    for axis in (1, 0) * rounds:
        matrices /= matrices.sum(axis, keepdims=True) + eps
    return matrices


def balance_errors(kernel: SparseKernel, side: int = 4, rounds: int = 3) -> dict[str, float]:
    """Entries range from `eps` to far above 1."""
    logits, dy = np.random.default_rng(0).standard_normal((2, side, side, 2, 75), np.float32)

    @jax.jit
    def errors(x: Matrices) -> list[Array]:
        got, want = (jax.vjp(partial(each, rounds=rounds, eps=1e-6), x) for each in (kernel.balance, balanced))
        return [relative_error(got[0], want[0]), relative_error(got[1](dy)[0] * x, want[1](dy)[0] * x)]

    return dict(zip(("Sinkhorn", "its gradient"), map(float, errors(np.exp(4 * logits) + 1e-6)), strict=True))


def marked(chosen: Chosen, keys: int) -> Seen:
    return (chosen[..., None] == jnp.arange(keys)[None, None, None]).any(2)


def sparse_errors(
    kernel: SparseKernel, heads: int, key_dim: int, value_dim: int, index_dim: int, dtype: DTypeLike,
    queries: int = _QUERIES,
) -> dict[str, float]:  # fmt: skip
    """The relative error of each result, and 1 for the choice unless it is exact.

    The indexer's inputs are small whole numbers, so that its scores are exact in any order of summing, and many tie.
    Queries have two ranges of candidates, from none to many, and a third range that they attend to whole.
    """
    random, scale = np.random.default_rng(0), key_dim**-0.5
    bounds = np.sort(random.integers(_KEYS + 1, size=(6, 2, queries)), axis=0)
    bounds[:, 1, :9], bounds[:, 1, 9:20] = 5, bounds[:, 1, 9:20] // 20
    *candidates, near = (Ranges(*jnp.asarray(bounds[at : at + 2], jnp.int32)) for at in (0, 2, 4))
    index = [random.integers(-1, 2, size) for size in ((2, queries, 3, index_dim), (2, _KEYS, index_dim))]
    sizes = (2, queries, heads, key_dim), (2, _KEYS, key_dim), (2, queries, heads, value_dim)
    inputs = [jnp.asarray(x, dtype) for x in (*index, *map(random.standard_normal, sizes))]
    weights = jnp.asarray(random.integers(-1, 3, (2, queries, 3)), jnp.float32)

    @jax.jit
    def errors(index_q: Array, index_keys: Array, q: Array, keys: Array, dout: Array) -> list[Array]:
        chosen = kernel.choose(index_q, weights, index_keys, tuple(candidates), _TOP_K)
        allowed = reduce(jnp.logical_or, (each.sees(jnp.arange(_KEYS)) for each in candidates))
        best = dense_choice(index_q.astype(jnp.float32), weights, index_keys.astype(jnp.float32), allowed, _TOP_K)
        filled = jnp.arange(_TOP_K)[None, None] < best.sum(2, keepdims=True)
        wrong = (marked(chosen, _KEYS) != best).any() | (filled != (chosen != NONE)).any()
        selection, seen = Selection((near,), chosen), best | near.sees(jnp.arange(_KEYS))
        out, lse = kernel.forward(q, keys, selection, scale, value_dim)
        delta = (dout.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)
        got = out, lse, *kernel.backward(q, keys, selection, scale, dout, lse, delta)
        q, keys, dout = (x.astype(jnp.float32) for x in (q, keys, dout))
        dense = partial(dense_sparse_attention, seen=seen, scale=scale, value_dim=value_dim)
        out, pullback, lse = jax.vjp(dense, q, keys, has_aux=True)
        return [wrong, *map(attention_error, got, (out, lse, *pullback(dout)))]

    found = dict(zip(("the choice", "out", "lse", "dq", "dkeys"), map(float, errors(*inputs)), strict=True))
    return found | balance_errors(kernel)
