"""Hyper-connections: several residual streams in place of one, which lie side by side in the hidden state.

    streams ─ weighted sum ─▶ attention or feed-forward ─ a weight for each stream ─┐
       └──────────────── mixed by a doubly stochastic matrix ──────────────────────(+)─▶ streams

Each token computes those weights from its own streams, in float32. Gated streams skip the matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxcp.cp.sparse import balance
from jaxcp.kernels.sparse.interface import SparseKernel
from jaxcp.kernels.sparse.xla import normalized
from jaxcp.models.layers import Hidden, Linear, RMSNorm, project
from jaxcp.models.spec import GatedStreamsSpec, NormSpec, StreamsSpec
from jaxcp.models.weights import ParameterFactory

Gates = Float[Array, "*gates batch seq"]  # tokens come last, so that a sum over a few gates is a sum of whole arrays


class Mixing(NamedTuple):
    streams: list[Hidden]
    spread: Gates  # [streams]
    matrix: Gates  # [from, to]

    def add(self, y: Hidden) -> Hidden:
        mixed = [
            _weighted_sum([spread, *column], [y, *self.streams])
            for spread, column in zip(self.spread, self.matrix.swapaxes(0, 1), strict=True)
        ]
        return jnp.concatenate(mixed, axis=2)


class Collapse(nnx.Module):
    """From the streams to one vector, after the last layer."""

    def __init__(
        self, params: ParameterFactory, width: int, spec: StreamsSpec, norm: NormSpec, more: tuple[int, ...] = ()
    ) -> None:
        self.sizes = spec.count, *more
        self.fn = params.weight((None, None), (sum(self.sizes), spec.count * width))
        self.base = params.weight((None,), (sum(self.sizes),), "zeros")
        self.scale = params.weight((None,), (len(self.sizes),), "ones")
        self.spec, self.norm_eps = spec, norm.eps

    def __call__(self, x: Hidden) -> Hidden:
        return self._collapse(x, *self._logits(x))

    def _logits(self, x: Hidden) -> list[Gates]:
        """The norm has no weight, so it can follow the projection."""
        wide = x.astype(jnp.float32)
        logits = project(wide, self.fn) * jax.lax.rsqrt(jnp.square(wide).mean(2, keepdims=True) + self.norm_eps)
        parts = (jax.lax.split(each, self.sizes) for each in (jnp.moveaxis(logits, 2, 0), self.base.fetch()))
        return [
            part * scale + base[:, None, None] for part, base, scale in zip(*parts, self.scale.fetch(), strict=True)
        ]

    def _collapse(self, x: Hidden, logits: Gates) -> Hidden:
        return _weighted_sum(list(jax.nn.sigmoid(logits) + self.spec.eps), jnp.split(x, self.spec.count, axis=2))


class HyperConnection(Collapse):
    def __init__(self, params: ParameterFactory, width: int, spec: StreamsSpec, norm: NormSpec) -> None:
        super().__init__(params, width, spec, norm, (spec.count, spec.count**2))

    def branch(self, x: Hidden, kernel: SparseKernel) -> tuple[Hidden, Mixing]:
        """The input of attention or the feed-forward, and how its output joins the streams."""
        (collapse, spread, matrix), count, eps = self._logits(x), self.spec.count, self.spec.eps
        matrix = normalized(jax.nn.softmax(matrix.reshape(count, count, *x.shape[:2]), axis=1) + eps, 0, eps)
        matrix = balance(self.fn.spec.mesh, kernel, matrix, self.spec.iterations - 1, eps)
        return self._collapse(x, collapse), Mixing(jnp.split(x, count, axis=2), 2 * jax.nn.sigmoid(spread), matrix)


class Spreading(NamedTuple):
    streams: list[Hidden]
    spread: Gates  # [streams]

    def add(self, y: Hidden) -> Hidden:
        pairs = zip(self.streams, self.spread, strict=True)
        return jnp.concatenate([(x + spread[..., None] * y).astype(x.dtype) for x, spread in pairs], axis=2)


class GatedStreams(nnx.Module):
    """Each feature of each stream is read through a gate of its own. It has the only norm before a layer's half."""

    def __init__(
        self, params: ParameterFactory, width: int, spec: GatedStreamsSpec, norm: NormSpec, adds: bool
    ) -> None:
        wide, self.count = ("embed", spec.count * width), spec.count
        self.hc_norm = RMSNorm(params, spec.count * width, norm)
        self.read_down = Linear(params, wide, (None, spec.rank), bias=False)
        self.read_up = Linear(params, (None, spec.rank), wide, bias=False)
        self.spread = Linear(params, wide, (None, spec.count), bias=False) if adds else None

    def __call__(self, x: Hidden) -> Hidden:
        return self._read(self._normed(x))

    def branch(self, x: Hidden, _: SparseKernel) -> tuple[Hidden, Spreading]:
        assert self.spread is not None
        normed = self._normed(x)
        spread = 2 * jax.nn.sigmoid(self.spread(normed).astype(jnp.float32) / self.count)
        return self._read(normed), Spreading(jnp.split(x, self.count, axis=2), jnp.moveaxis(spread, 2, 0))

    def _normed(self, x: Hidden) -> Hidden:
        return self.hc_norm(x.reshape(*x.shape[:2], self.count, -1)).reshape(x.shape)

    def _read(self, normed: Hidden) -> Hidden:
        gates = jax.nn.sigmoid(self.read_up(jax.nn.silu(self.read_down(normed) / self.count)).astype(jnp.float32))
        return (gates * normed).reshape(*normed.shape[:2], self.count, -1).mean(2).astype(normed.dtype)


Streams = HyperConnection | GatedStreams


def _weighted_sum(gates: list[Gates], parts: list[Hidden]) -> Hidden:
    first, *rest = (gate[..., None] * part.astype(jnp.float32) for gate, part in zip(gates, parts, strict=True))
    return sum(rest, first).astype(parts[0].dtype)
