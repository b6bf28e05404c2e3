"""Sparse attention over sharded rows. A query may choose any key of its document, so no ring would serve.

    every device gathers the row's keys      one small vector for each token, which all heads share
    its own queries choose among those, and attend to them
    the keys' gradients are summed back

Queries and outputs, which are many times larger, stay sharded. So this one method serves every style.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array

from jaxcp.cp.attention import Sinks, attend_in_style
from jaxcp.cp.context import CPContext
from jaxcp.kernels.attention.interface import Partial, PerQuery, Queries
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.base import pad_axis
from jaxcp.kernels.sparse.interface import Chosen, Matrices, Selection, SharedKeys, SparseKernel
from jaxcp.runtime.sharding import BY_TOKEN, mesh_axes, partition_spec, per_device, shard_count

_WHOLE_ROWS = partition_spec("batch")


def choose_keys(
    cp: CPContext, kernel: SparseKernel, q: Queries, weights: PerQuery, keys: SharedKeys,
    candidates: tuple[Ranges, ...], top_k: int,
) -> Chosen:  # fmt: skip
    """`keys` are whole rows. A score sums over all heads, so the `tp` ranks share the queries and not the heads."""
    peers, tp = shard_count(cp.mesh, "heads"), mesh_axes("heads")
    share = -(-cp.local_len // peers)

    def own_share(x: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(pad_axis(x, 1, peers * share), jax.lax.axis_index(tp) * share, share, 1)

    def local(q: Queries, weights: PerQuery, keys: SharedKeys, candidates: tuple[Ranges, ...]) -> Chosen:
        q, weights, candidates = jax.tree.map(own_share, (q, weights, candidates))
        chosen = kernel.choose(q, weights, keys, candidates, min(top_k, keys.shape[1]))
        return jax.lax.all_gather(chosen, tp, axis=1, tiled=True)[:, : cp.local_len]

    specs = BY_TOKEN, BY_TOKEN, _WHOLE_ROWS, BY_TOKEN
    return per_device(cp.mesh, local, specs, BY_TOKEN)(*jax.lax.stop_gradient((q, weights, keys)), candidates)


def balance(mesh: Mesh, kernel: SparseKernel, matrices: Matrices, rounds: int, eps: float) -> Matrices:
    local, spec = partial(kernel.balance, rounds=rounds, eps=eps), partition_spec(None, None, "batch", "seq")
    return per_device(mesh, local, spec, spec)(matrices)


def attend_sparsely(
    mesh: Mesh, kernel: SparseKernel, scale: float, value_dim: int,
    q: Queries, keys: SharedKeys, selection: Selection, sinks: Sinks,
) -> Queries:  # fmt: skip
    """`keys` are whole rows, and their first `value_dim` features are the values."""
    return attend_in_style(mesh, _OnWholeRows(kernel, scale, value_dim), _WHOLE_ROWS, q, keys, None, selection, sinks)


@dataclass(frozen=True)
class _OnWholeRows:
    """A `Style` that has no values apart from its keys."""

    kernel: SparseKernel
    scale: float
    value_dim: int

    def forward(self, q: Queries, k: SharedKeys, v: Any, ranges: Any) -> Partial:
        return self.kernel.forward(q, k, ranges, self.scale, self.value_dim)

    def backward(
        self, q: Queries, k: SharedKeys, v: Any, ranges: Any, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> Any:
        dq, dk = self.kernel.backward(q, k, ranges, self.scale, dout, lse, delta)
        return dq, jax.lax.psum(dk, mesh_axes("seq", "heads")).astype(k.dtype), None
