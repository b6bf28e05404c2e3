"""The GPU programs of Sinkhorn's iterations, which plain XLA would launch some 250 times in a step for each matrix.

A block takes the small matrices of `TOKENS` tokens, as a [row, column, token] tile. `forward` keeps what it divided
by, and `backward` multiplies by that to find each earlier matrix again.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Sizes:
    side: int
    side_tile: int  # rounded up to a power of 2
    tokens: int
    rounds: int


@triton.jit
def forward(
    matrix: tl.tensor, balanced: tl.tensor, divisors: tl.tensor, EPS: tl.constexpr, S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _matrices(S, TOKENS)
    x = tl.load(matrix + at, inside, 0.0)
    for number in range(S.rounds):
        for axis in tl.static_range(1, -1, -1):
            place, real = _divisors(number, axis, S, TOKENS)
            divisor = tl.where(real, tl.sum(x, axis) + EPS, 1.0)
            tl.store(divisors + place, divisor, real)
            x /= tl.expand_dims(divisor, axis)
    tl.store(balanced + at, x, inside)


@triton.jit
def backward(
    balanced: tl.tensor, divisors: tl.tensor, dbalanced: tl.tensor, dmatrix: tl.tensor, S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _matrices(S, TOKENS)
    x, dx = tl.load(balanced + at, inside, 0.0), tl.load(dbalanced + at, inside, 0.0)
    for back in range(S.rounds):
        for axis in tl.static_range(2):
            place, real = _divisors(S.rounds - 1 - back, axis, S, TOKENS)
            divisor = tl.expand_dims(tl.load(divisors + place, real, 1.0), axis)
            x, dx = x * divisor, (dx - tl.sum(dx * x, axis, keep_dims=True)) / divisor
    tl.store(dmatrix + at, dx, inside)


@triton.jit
def _matrices(S: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """Places in a [side, side, tokens] array, and their mask."""
    at, inside = _vectors(S, TOKENS)
    rows = tl.arange(0, S.side_tile)[:, None, None]
    return rows * (S.side * S.tokens) + at[None, :, :], (rows < S.side) & inside[None, :, :]


@triton.jit
def _divisors(number: tl.tensor, AXIS: tl.constexpr, S: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """The same, in a [rounds, 2, side, tokens] array."""
    at, inside = _vectors(S, TOKENS)
    return (number * 2 + AXIS) * (S.side * S.tokens) + at, inside


@triton.jit
def _vectors(S: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    entries, tokens = tl.arange(0, S.side_tile)[:, None], tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    return entries * S.tokens + tokens, (entries < S.side) & (tokens < S.tokens)
