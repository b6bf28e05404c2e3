"""Mixers that carry a state along the document: project, convolve, recur, gate and norm, project."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxcp.kernels.recurrence.interface import Steps
from jaxcp.models.initializers import LogRates, TimeSteps, Uniform
from jaxcp.models.layers import Hidden, Linear, RMSNorm
from jaxcp.models.row import RowContext
from jaxcp.models.spec import DeltaNetSpec, MambaSpec, NormSpec, RecurrentSpec
from jaxcp.models.weights import Init, ParameterFactory, Weight

PerHead = Float[Array, "batch seq heads"]


class ShortConvolution(nnx.Module):
    def __init__(self, params: ParameterFactory, spec: RecurrentSpec, bias: bool) -> None:
        channels = 2 * spec.keys + spec.values
        self.weight = params.weight((None, None, None), (channels, 1, spec.kernel_size))
        self.bias = params.weight((None,), (channels,), "zeros") if bias else None

    def __call__(
        self, x: Hidden, row: RowContext, *parts: tuple[int, int]
    ) -> list[Float[Array, "batch seq heads dim"]]:
        """The channels, in float32, as parts of (heads, dim)."""
        y = row.convolve(x, self.weight.fetch()[:, 0])
        y = jax.nn.silu(y if self.bias is None else y + _for_tokens(self.bias))
        pieces = jax.lax.split(y, [heads * dim for heads, dim in parts], axis=2)
        return [piece.reshape(*x.shape[:2], *part) for piece, part in zip(pieces, parts, strict=True)]


class DeltaNet(nnx.Module):
    """Gated DeltaNet."""

    def __init__(self, params: ParameterFactory, width: int, spec: DeltaNetSpec, norm: NormSpec) -> None:
        outer, values = ("embed", width), ("heads", spec.values)
        sizes = 2 * spec.keys + spec.values, spec.values, spec.heads, spec.heads
        self.qkv, self.out_gate, self.beta, self.step = (
            None if spec.fused else Linear(params, outer, ("heads", size), bias=False) for size in sizes
        )
        self.qkv_gate, self.beta_step = (
            Linear(params, outer, ("heads", sum(pair)), bias=False) if spec.fused else None
            for pair in (sizes[:2], sizes[2:])
        )
        self.conv = ShortConvolution(params, spec, bias=False)
        self.log_rate = params.weight((None,), (spec.heads,), LogRates((0.01, 16)))
        self.step_bias = params.weight((None,), (spec.heads,), "ones")
        self.norm = RMSNorm(params, spec.value_dim, NormSpec(norm.eps))
        self.out = Linear(params, values, outer, bias=False)
        self.spec = spec

    def __call__(self, x: Hidden, row: RowContext) -> Hidden:
        x, spec, keys = row.cp.to_contiguous(x), self.spec, (self.spec.groups, self.spec.key_dim)
        qkv, gate, beta, step = self._inputs(x)
        q, k, v = self.conv(qkv, row, keys, keys, (spec.heads, spec.value_dim))
        q, k, v = (part.astype(x.dtype) for part in (_unit(q) * spec.key_dim**-0.5, _unit(k), v))
        log_decay = _step_sizes(step, self.step_bias) * -jnp.exp(_for_tokens(self.log_rate))
        beta = jax.nn.sigmoid(beta.astype(jnp.float32))
        mixed = row.recur(Steps(q, k, v, log_decay, beta, row.contiguous_offsets <= 0))
        gate = (jax.nn.sigmoid if spec.sigmoid_gate else jax.nn.silu)(gate.astype(jnp.float32))
        gated = self.norm(mixed.astype(jnp.float32)).reshape(gate.shape) * gate
        return row.cp.from_contiguous(self.out(gated.astype(x.dtype)))

    def _inputs(self, x: Hidden) -> list[Hidden]:
        if self.qkv_gate is None or self.beta_step is None:
            return [each(x) for each in (self.qkv, self.out_gate, self.beta, self.step) if each is not None]

        def parts(fused: Hidden, *sizes: int) -> list[Hidden]:
            by_group = fused.reshape(*x.shape[:2], spec.groups, -1)
            pieces = jax.lax.split(by_group, [size // spec.groups for size in sizes], axis=3)
            return [piece.reshape(*x.shape[:2], -1) for piece in pieces]

        spec = self.spec
        *qkv, gate = parts(self.qkv_gate(x), spec.keys, spec.keys, spec.values, spec.values)
        return [jnp.concatenate(qkv, axis=2), gate, *parts(self.beta_step(x), spec.heads, spec.heads)]


class Mamba(nnx.Module):
    """Mamba-2. Its x, B and C are the recurrence's values, keys and queries."""

    def __init__(self, params: ParameterFactory, width: int, spec: MambaSpec, norm: NormSpec) -> None:
        outer = ("embed", width)
        self.parts = (spec.values, spec.values + 2 * spec.keys, spec.heads)  # gate, convolved, step
        self.fused = Linear(params, outer, ("heads", sum(self.parts)), spec.bias)
        self.conv = ShortConvolution(params, spec, spec.conv_bias)
        self.log_rate = params.weight((None,), (spec.heads,), LogRates())
        self.step_bias = params.weight((None,), (spec.heads,), TimeSteps(*spec.first_steps))
        self.skip = params.weight((None,), (spec.heads,), "ones")
        self.norm = RMSNorm(params, spec.values, norm)
        init: Init = "normal" if spec.first_out_scale is None else Uniform(spec.first_out_scale)
        self.out = Linear(params, ("heads", spec.values), outer, spec.bias, init)
        self.spec = spec

    def __call__(self, x: Hidden, row: RowContext) -> Hidden:
        x, spec, keys = row.cp.to_contiguous(x), self.spec, (self.spec.groups, self.spec.key_dim)
        gate, to_convolve, step = jax.lax.split(self.fused(x), self.parts, axis=2)
        v, k, q = self.conv(to_convolve, row, (spec.heads, spec.value_dim), keys, keys)
        step = jnp.clip(_step_sizes(step, self.step_bias), *spec.step_limits)
        log_decay = step * -jnp.exp(_for_tokens(self.log_rate))
        q, k, u = (part.astype(x.dtype) for part in (q, k, v * step[..., None]))
        mixed = row.recur(Steps(q, k, u, log_decay, None, row.contiguous_offsets <= 0))
        mixed = mixed.astype(jnp.float32) + v * _for_tokens(self.skip)[..., None]
        gated = mixed.reshape(gate.shape) * jax.nn.silu(gate.astype(jnp.float32))
        normed = self.norm(gated.reshape(*x.shape[:2], spec.groups, -1))
        return row.cp.from_contiguous(self.out(normed.reshape(gate.shape).astype(x.dtype)))


def _step_sizes(projected: PerHead, bias: Weight) -> PerHead:
    return jax.nn.softplus(projected.astype(jnp.float32) + _for_tokens(bias))


def _for_tokens(vector: Weight) -> Array:
    return vector.fetch()[None, None]


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
