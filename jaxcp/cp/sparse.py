"""Sparse attention over sharded rows. A query may choose any key of its document, so no ring would serve.

    every device gathers the row's keys      one small vector for each token, which all heads share
    its own queries choose among those, and attend to them
    the keys' gradients are summed back

Queries and outputs, which are many times larger, stay sharded. So this one method serves every style.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxcp.cp.attention import Sinks, keep_with_sinks, sink_gradients
from jaxcp.cp.context import CPContext
from jaxcp.kernels.attention.interface import PerQuery, Queries
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.base import pad_axis
from jaxcp.kernels.sparse.interface import Chosen, Matrices, Selection, SharedKeys, SparseKernel
from jaxcp.runtime.sharding import BY_HEAD, BY_TOKEN, mesh_axes, partition_spec, shard_count

_WHOLE_ROWS = partition_spec("batch")
_Residuals = tuple[Queries, SharedKeys, Selection, Sinks, Queries, PerQuery]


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
    on_mesh = jax.shard_map(local, mesh=cp.mesh, in_specs=specs, out_specs=BY_TOKEN, check_vma=False)
    return on_mesh(*jax.lax.stop_gradient((q, weights, keys)), candidates)


def balance(mesh: Mesh, kernel: SparseKernel, matrices: Matrices, rounds: int, eps: float) -> Matrices:
    local, spec = partial(kernel.balance, rounds=rounds, eps=eps), partition_spec(None, None, "batch", "seq")
    return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(matrices)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def attend_sparsely(
    mesh: Mesh, kernel: SparseKernel, scale: float, value_dim: int,
    q: Queries, keys: SharedKeys, selection: Selection, sinks: Sinks,
) -> Queries:  # fmt: skip
    """`keys` are whole rows, and their first `value_dim` features are the values."""
    return _forward(mesh, kernel, scale, value_dim, q, keys, selection, sinks)[0]


def _forward(
    mesh: Mesh, kernel: SparseKernel, scale: float, value_dim: int,
    q: Queries, keys: SharedKeys, selection: Selection, sinks: Sinks,
) -> tuple[Queries, _Residuals]:  # fmt: skip
    local, specs = partial(kernel.forward, scale=scale, value_dim=value_dim), (BY_HEAD, _WHOLE_ROWS, BY_TOKEN)
    out, lse = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=BY_HEAD, check_vma=False)(q, keys, selection)
    out, lse = keep_with_sinks(out, lse, sinks, q.dtype)
    return out, (q, keys, selection, sinks, out, lse)


def _backward(
    mesh: Mesh, kernel: SparseKernel, scale: float, _: int, saved: _Residuals, dout: Queries
) -> tuple[Queries, SharedKeys, None, Sinks]:
    q, keys, selection, sinks, out, lse = saved
    delta = (dout.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)

    def local(q: Queries, keys: SharedKeys, selection: Selection, *rest: Array) -> tuple[Queries, SharedKeys]:
        dq, dkeys = kernel.backward(q, keys, selection, scale, *rest)
        return dq, jax.lax.psum(dkeys, mesh_axes("seq", "heads")).astype(keys.dtype)

    specs = BY_HEAD, _WHOLE_ROWS, BY_TOKEN, BY_HEAD, BY_HEAD, BY_HEAD
    on_mesh = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=(BY_HEAD, _WHOLE_ROWS), check_vma=False)
    dq, dkeys = on_mesh(q, keys, selection, dout, lse, delta)
    return dq, dkeys, None, sink_gradients(sinks, lse, delta)


attend_sparsely.defvjp(_forward, _backward)
