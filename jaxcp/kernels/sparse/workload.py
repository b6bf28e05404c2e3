"""The work on which the kernel for sparse attention is tuned."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.gpu.tuning import Workload
from jaxcp.kernels.sparse.interface import Selection, SparseKernel

_MOST_QUERIES = 4096


class SparseSizes(NamedTuple):
    heads: int  # on one device
    key_dim: int
    value_dim: int
    index_heads: int
    index_dim: int
    top_k: int


def sparse_workload(queries: int, keys: int, sizes: SparseSizes, dtype: str) -> Workload:
    """Choosing, attending and balancing, forward and backward, for queries that are spread over one document."""
    queries, scale = min(queries, keys, _MOST_QUERIES), sizes.key_dim**-0.5

    def random(*shape: int) -> Array:
        return jax.random.normal(jax.random.key(shape[-1]), (1, *shape), dtype)

    def inputs() -> tuple[Any, ...]:
        weights = random(queries, sizes.index_heads).astype(jnp.float32)
        index = random(queries, sizes.index_heads, sizes.index_dim), weights, random(keys, sizes.index_dim)
        return index, random(queries, sizes.heads, sizes.key_dim), random(keys, sizes.key_dim)

    def run(kernel: SparseKernel, index: tuple[Array, Array, Array], q: Array, shared: Array) -> Any:
        ends = (jnp.arange(queries)[None] + 1) * (keys // queries)
        selection = Selection(chosen=kernel.choose(*index, (Ranges(0 * ends, ends),), min(sizes.top_k, keys)))
        out, lse = kernel.forward(q, shared, selection, scale, sizes.value_dim)
        balanced, pullback = jax.vjp(lambda x: kernel.balance(x, 19, 1e-6), jnp.ones((4, 4, 1, queries)))
        return kernel.backward(q, shared, selection, scale, out, lse, lse), pullback(balanced)

    return Workload(run, inputs)
