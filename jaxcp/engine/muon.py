"""Muon on a mesh: optax's momentum and Newton-Schulz iteration, with each matrix brought whole to one device.

A stack holds many matrices, and each device has a shard of all of them, or a copy. An all-to-all gives it a share of
them, whole, and another sends them back. So no matrix is worked on twice, and each crosses the links twice.
"""

import math
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcp.kernels.base import pad_axis, pad_to_multiple
from jaxcp.models.weights import ParameterSpec, Weights, map_weights, named_weights
from jaxcp.runtime.sharding import per_device

MOMENTUM = 0.95
ADAMS_RMS = 0.2  # the usual size of AdamW's update, so that its learning rate and decay carry over


class MuonState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: Weights


def is_hidden_matrix(spec: ParameterSpec) -> bool:
    return spec.is_matrix and spec.layers is not None and not spec.constant


def scale_by_sharded_muon(dtype: str) -> optax.GradientTransformation:
    """Nesterov's momentum as `optax.contrib.muon` has it. Matrices travel, and are orthogonalized, in `dtype`."""

    def init(weights: Weights) -> MuonState:
        return MuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(weights))

    def update(grads: Weights, state: MuonState, _: object = None) -> tuple[Weights, MuonState]:
        count, mu = state.count + 1, optax.tree.update_moment(grads, state.mu, MOMENTUM, 1)
        past, now = (optax.tree.bias_correction(x, MOMENTUM, at) for x, at in ((mu, count + 1), (grads, count)))
        ahead = named_weights(optax.tree.update_moment(now, past, MOMENTUM, 1))

        def of_weight(path: str, spec: ParameterSpec) -> object:
            return jax.tree.map(partial(_orthogonalized, spec, dtype), ahead[path].get_raw_value())

        return map_weights(of_weight, grads), MuonState(count, mu)

    return optax.GradientTransformation(init, update)


def _orthogonalized(spec: ParameterSpec, dtype: str, stack: Array) -> Array:
    mesh, split = spec.mesh, spec.sharding.spec
    *of_stack, rows, columns = ((each,) if isinstance(each, str) else each or () for each in split)
    copies = tuple(name for name in mesh.axis_names if not any(name in each for each in (*of_stack, rows, columns)))
    rows, columns, copies = (tuple(name for name in each if mesh.shape[name] > 1) for each in (rows, columns, copies))
    workers = math.prod(mesh.shape[name] for name in (*rows, *columns, *copies))
    exchanges = [(over, axis) for over, axis in ((rows, 1), (columns, 2)) if over]

    def local(shard: Array) -> Array:
        count = math.prod(shard.shape[:-2])
        x = pad_to_multiple(shard.reshape(count, *shard.shape[-2:]), 0, workers)
        if copies:
            share = len(x) // jax.lax.axis_size(copies)
            x = jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(copies) * share, share)
        for over, axis in exchanges:
            x = jax.lax.all_to_all(x, over, 0, axis, tiled=True)
        x = jax.vmap(partial(_of_projections, spec))(x)
        for over, axis in reversed(exchanges):
            x = jax.lax.all_to_all(x, over, axis, 0, tiled=True)
        if copies:
            x = jax.lax.all_gather(x, copies, tiled=True)
        return x[:count].reshape(shard.shape)

    return per_device(mesh, local, split, split)(stack.astype(dtype)).astype(stack.dtype)


def _of_projections(spec: ParameterSpec, stored: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Each projection that the matrix holds, on its own. The padding stays 0."""
    rows, columns = spec.shape[-2:]
    edges = pairwise(accumulate(spec.fused_rows or (rows,), initial=0))
    updates = jnp.concatenate([_newton_schulz(stored[start:stop, :columns]) for start, stop in edges])
    return pad_axis(pad_axis(updates, 0, stored.shape[0]), 1, stored.shape[1])


def _newton_schulz(matrix: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    axes = optax.contrib.MuonDimensionNumbers()
    alone = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=axes)
    with jax.default_matmul_precision("highest" if matrix.dtype == jnp.float32 else "default"):
        orthogonal, _ = alone.update(matrix, alone.init(matrix))
    return ADAMS_RMS * math.sqrt(max(matrix.shape)) * orthogonal
