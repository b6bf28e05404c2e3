"""An `Activation` on tiles of float32, with its derivatives. The compiler drops those that aren't used."""

import math

import triton
import triton.language as tl

_TANH_SCALE, _TANH_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(0.044715)
_HALF_ROOT, _NORMAL_PEAK = tl.constexpr(math.sqrt(0.5)), tl.constexpr(1 / math.sqrt(2 * math.pi))


@triton.jit
def activation(gate: tl.tensor, up: tl.tensor, F: tl.constexpr, INPUTS: tl.constexpr) -> tl.tuple:
    """(its value, its derivative by `gate`, its derivative by `up`). With one input, `up` is not used."""
    curve, slope = _curve(gate if F.limit is None else tl.minimum(gate, F.limit), F)
    if F.limit is not None:
        slope *= _passes(gate, F.limit)
    if INPUTS == 1:
        return curve, slope, tl.zeros_like(gate)
    elif F.limit is None:
        return curve * (up + F.offset), slope * (up + F.offset), curve
    else:
        factor = tl.minimum(tl.maximum(up, -F.limit), F.limit) + F.offset
        return curve * factor, slope * factor, curve * _passes(tl.abs(up), F.limit)


@triton.jit
def _curve(x: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """Each is `x` times a share of it that grows with `x`."""
    if F.curve == "swish":
        share = _sigmoid(F.sharpness * x)
        growth = F.sharpness * share * (1 - share)
    elif F.curve == "gelu_tanh":
        share = _sigmoid(x * (1 + x * x * _TANH_CUBIC) * _TANH_SCALE)
        growth = (1 + 3 * x * x * _TANH_CUBIC) * _TANH_SCALE * share * (1 - share)
    elif F.curve == "gelu":
        share, growth = 0.5 + 0.5 * tl.erf(x * _HALF_ROOT), tl.exp(-0.5 * x * x) * _NORMAL_PEAK
    else:
        tl.static_assert(F.curve == "relu_squared")
        share, growth = tl.maximum(x, 0.0), tl.where(x > 0, 1.0, 0.0)
    return x * share, share + x * growth


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _passes(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """The derivative of `min(x, LIMIT)`. Where the two are equal it is a half, as in JAX."""
    return tl.where(x < LIMIT, 1.0, tl.where(x == LIMIT, 0.5, 0.0))
