"""The few operations that the programs of all kernels share."""

import math

import triton
import triton.language as tl

from jaxcp.kernels.attention import interface

LOG2_E = tl.constexpr(math.log2(math.e))  # the hardware's exponential is base 2
NO_KEYS = tl.constexpr(interface.NO_KEYS)

# Matrix units would round float32 to TF32. Six products of bfloat16 pieces keep all of its bits, and still use them.
_FLOAT32_PRODUCT = tl.constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x6")


def tile_side(size: int) -> int:
    """The sides of a tile are powers of 2, and a product needs at least 16."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + a @ b` in float32. `a` is rounded to the type of `b`."""
    if b.dtype == tl.float32:
        return tl.dot(a.to(tl.float32), b, total, input_precision=_FLOAT32_PRODUCT)
    else:
        return tl.dot(a.to(b.dtype), b, total)
