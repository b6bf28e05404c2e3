"""The work on which the kernel for sparse attention is tuned and checked."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcp.kernels.attention.interface import delta_of
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.sparse.interface import NONE, Matrices, Selection, SparseKernel
from jaxcp.kernels.workload import Results, Sample, Workload, random_array

_MOST_QUERIES = 4096
_QUERIES, _KEYS, _TOP_K = 150, 700, 70  # in the check
_Index = tuple[Array, Array, Array, tuple[Ranges, ...]]  # what `choose` is given


class SparseSizes(NamedTuple):
    heads: int  # on one device
    key_dim: int
    value_dim: int
    index_heads: int
    index_dim: int
    top_k: int


def sparse_workload(queries: int, keys: int, sizes: SparseSizes, dtype: str) -> Workload:
    """Choosing, attending and balancing. It is timed on queries that are spread over one document."""
    queries, (heads, key_dim, value_dim, index_heads, index_dim, top_k) = min(queries, keys, _MOST_QUERIES), sizes

    def random(*shape: int) -> Array:
        return random_array(shape[-1], dtype, 1, *shape)

    def inputs() -> tuple[Any, ...]:
        ends, weights = (jnp.arange(queries)[None] + 1) * (keys // queries), random(queries, index_heads)
        index = random(queries, index_heads, index_dim), weights.astype(jnp.float32), random(keys, index_dim)
        q, dout = random(queries, heads, key_dim), random(queries, heads, value_dim)
        return (*index, (Ranges(0 * ends, ends),)), q, random(keys, key_dim), dout

    def run(kernel: SparseKernel, *given: Any) -> Any:
        found, matrices = _attend(kernel, *given, top_k=min(top_k, keys)), jnp.ones((4, 4, 1, queries))
        return found["dq"], found["dkeys"], _balance(kernel, matrices, matrices, rounds=19)

    samples = partial(_samples, min(queries, _QUERIES), sizes, dtype)
    return Workload("sparse", dtype, run, inputs, samples, lambda it: it.unsupported_reason(key_dim, index_dim, dtype))


def _attend(
    kernel: SparseKernel, index: _Index, q: Array, keys: Array, dout: Array, *near: Ranges, top_k: int = _TOP_K
) -> Results:
    chosen, scale = kernel.choose(*index, top_k), q.shape[3] ** -0.5
    out, lse = kernel.forward(q, keys, Selection(near, chosen), scale, dout.shape[3])
    dq, dkeys = kernel.backward(q, keys, Selection(near, chosen), scale, dout, lse, delta_of(dout, out))
    in_order = jnp.where(chosen == NONE, NONE, jnp.sort(chosen, descending=True))  # a NONE out of place shows
    return {"the choice": in_order, "out": out, "lse": lse, "dq": dq, "dkeys": dkeys}


def _balance(kernel: SparseKernel, x: Matrices, dy: Matrices, rounds: int = 3) -> Results:
    balanced, pullback = jax.vjp(partial(kernel.balance, rounds=rounds, eps=1e-6), x)
    return {"Sinkhorn": balanced, "its gradient": pullback(dy)[0] * x}


def _samples(queries: int, sizes: SparseSizes, dtype: str, _: SparseKernel) -> Iterator[Sample]:
    """The indexer's inputs are small whole numbers, so that its scores are exact in any order of summing, and many tie.

    Queries have two ranges of candidates, from none to many, and a third range that they attend to whole.
    """
    random, (heads, key_dim, value_dim, _heads, index_dim, _top_k) = np.random.default_rng(0), sizes
    bounds = np.sort(random.integers(_KEYS + 1, size=(6, 2, queries)), axis=0)
    bounds[:, 1, :9], bounds[:, 1, 9:20] = 5, bounds[:, 1, 9:20] // 20
    *candidates, near = (Ranges(*jnp.asarray(bounds[at : at + 2], jnp.int32)) for at in (0, 2, 4))
    index = [random.integers(-1, 2, size) for size in ((2, queries, 3, index_dim), (2, _KEYS, index_dim))]
    shapes = (2, queries, heads, key_dim), (2, _KEYS, key_dim), (2, queries, heads, value_dim)
    index_q, index_keys, *inputs = (jnp.asarray(x, dtype) for x in (*index, *map(random.standard_normal, shapes)))
    weights = jnp.asarray(random.integers(-1, 3, (2, queries, 3)), jnp.float32)
    yield _attend, ((index_q, weights, index_keys, tuple(candidates)), *inputs, near)
    logits, dy = np.random.default_rng(0).standard_normal((2, 4, 4, 2, 75), np.float32)
    yield _balance, (np.exp(4 * logits) + 1e-6, dy)  # entries range from `eps` to far above 1
