"""The matrix products of the experts' kernel, as one thread block runs them. `triton_routes` says what a row is.

    activate, activation_gradient, product:   `ROWS` of an expert's rows × `COLUMNS`     loops over the features
    weight_gradient, bias_gradient:           a tile of an expert's weight               loops over its rows

The programs gather tokens as they load and scatter results as they store, so tokens are never copied into the experts'
order. Weights, and whatever lies in rows, come by tensor descriptors. Every result has one owner, so there are no
atomics and results repeat exactly. A tile of no expert does nothing, and what it would have written holds garbage.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from jaxcp.kernels.experts.triton_activations import activation
from jaxcp.kernels.experts.triton_routes import NONE, TILE
from jaxcp.kernels.gpu.language import dot

STRIP = tl.constexpr(32)  # columns that go back through the activation at a time; with more, registers spill
_RANKS = tl.constexpr(16)  # of an adapter, at a time


@dataclass(frozen=True)
class Sizes:
    experts: int
    inputs: int
    inner: int
    width: int
    top_k: int
    strips: int  # in `inner`
    experts_tile: int  # the same, rounded up to the side of a tile
    strips_tile: int


@triton.jit
def activate(
    of_row: tl.tensor, of_tile: tl.tensor, x: tl.tensor, routing: tl.tensor, up: tl.tensor, up_bias: tl.tensor,
    narrow: tl.tensor, up_b: tl.tensor, inner: tl.tensor, S: tl.constexpr, F: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """inner = activation(x · up + bias + narrow · up_b) × the routing weight"""
    expert, row, column = _own_tile(of_tile, S.inner, ROWS, COLUMNS)
    if expert == NONE:
        return
    rows = row + tl.arange(0, ROWS)
    tokens = _tokens(of_row, rows, S.top_k)
    gate, second = _up(x, tokens, up, up_bias, expert, column, S, COLUMNS, DEPTH)
    if narrow is not None:
        gate = _adapted(gate, narrow, rows, up_b, expert, column, S.inputs * S.inner, RANK, True)
        if S.inputs == 2:
            second = _adapted(second, narrow, rows, up_b, expert, S.inner + column, 2 * S.inner, RANK, True)
    active = activation(gate, second, F, S.inputs)[0]
    _scatter(inner, rows, column, active * _routing_weight(routing, tokens, expert, S), S.inner, S.inner)


@triton.jit
def activation_gradient(
    of_row: tl.tensor, of_tile: tl.tensor, x: tl.tensor, routing: tl.tensor, up: tl.tensor, up_bias: tl.tensor,
    narrow: tl.tensor, up_b: tl.tensor, dinner: tl.tensor, dwide: tl.tensor, drouting_parts: tl.tensor,
    inner: tl.tensor, S: tl.constexpr, F: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Repeats `activate`, and takes `dinner` back through it. Frozen weights need no `inner`.

    `drouting_parts` gets a sum for each choice and strip.
    """
    expert, row, column = _own_tile(of_tile, S.inner, ROWS, COLUMNS)
    if expert == NONE:
        return
    rows = row + tl.arange(0, ROWS)
    tokens = _tokens(of_row, rows, S.top_k)
    gate, second = _up(x, tokens, up, up_bias, expert, column, S, COLUMNS, DEPTH)
    if narrow is not None:
        gate = _adapted(gate, narrow, rows, up_b, expert, column, S.inputs * S.inner, RANK, True)
        if S.inputs == 2:
            second = _adapted(second, narrow, rows, up_b, expert, S.inner + column, 2 * S.inner, RANK, True)
    gates, seconds = _strips(gate), _strips(second)
    weight, choices = _routing_weight(routing, tokens, expert, S), tl.load(of_row + rows)
    for number in tl.static_range(COLUMNS // STRIP):
        at = column + number * STRIP
        incoming = _gather(dinner, rows, at, S.inner, STRIP).to(tl.float32)
        active, by_gate, by_second = activation(gates[number], seconds[number], F, S.inputs)
        _scatter(dwide, rows, at, incoming * weight * by_gate, S.inner, S.inputs * S.inner)
        if S.inputs == 2:
            _scatter(dwide + S.inner, rows, at, incoming * weight * by_second, S.inner, S.inputs * S.inner)
        if inner is not None:
            _scatter(inner, rows, at, active * weight, S.inner, S.inner)
        if at < S.inner:
            of_strip = drouting_parts + choices.to(tl.int64) * S.strips + at // STRIP
            tl.store(of_strip, tl.sum(incoming * active, 1), choices != NONE)


@triton.jit
def product(
    of_row: tl.tensor, of_tile: tl.tensor, a: tl.tensor, weight: tl.tensor, narrow: tl.tensor, half: tl.tensor,
    out: tl.tensor, TOP_K: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr,
    GATHER: tl.constexpr, SCATTER: tl.constexpr, TRANSPOSE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """out = a · the expert's weight + narrow · its adapter's other half.

    Both are by row, except that with `GATHER` `a` is by token, and with `SCATTER` `out` is by choice.
    """
    expert, row, column = _own_tile(of_tile, OUTPUTS, ROWS, COLUMNS)
    if expert == NONE:
        return
    rows = row + tl.arange(0, ROWS)
    if GATHER:
        tokens = _tokens(of_row, rows, TOP_K)
    else:
        own_rows = _matrix(a, row // ROWS, ROWS, INPUTS, ROWS, DEPTH)
    if TRANSPOSE:
        weights = _matrix(weight, expert, OUTPUTS, INPUTS, COLUMNS, DEPTH)
    else:
        weights = _matrix(weight, expert, INPUTS, OUTPUTS, DEPTH, COLUMNS)

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, INPUTS, DEPTH):
        left = _gather(a, tokens, at, INPUTS, DEPTH) if GATHER else own_rows.load([0, at])
        total = dot(left, weights.load([column, at]).T if TRANSPOSE else weights.load([at, column]), total)
    if narrow is not None:
        total = _adapted(total, narrow, rows, half, expert, column, OUTPUTS, RANK, TRANSPOSE)
    _scatter(out, tl.load(of_row + rows) if SCATTER else rows, column, total, OUTPUTS, OUTPUTS)


@triton.jit
def weight_gradient(
    of_row: tl.tensor, spans: tl.tensor, a: tl.tensor, b: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, GATHER_A: tl.constexpr, GATHER_B: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """out = aᵀ · b over the expert's rows. They are by row, except one that is gathered by token."""
    column, row, expert = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS, tl.program_id(2)
    first, end = tl.load(spans + 2 * expert), tl.load(spans + 2 * expert + 1)
    if GATHER_A:
        by_row = tl.make_tensor_descriptor(b, [tl.maximum(end, 1), B], [B, 1], [DEPTH, COLUMNS])
    else:
        by_row = tl.make_tensor_descriptor(a, [tl.maximum(end, 1), A], [A, 1], [DEPTH, ROWS])

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(first, end, DEPTH):
        tokens = tl.multiple_of(at, DEPTH) + tl.arange(0, DEPTH)
        tokens = _tokens(of_row, tokens, TOP_K) if GATHER_A or GATHER_B else tl.where(tokens < end, tokens, NONE)
        if GATHER_A:
            total = dot(_gather(a, tokens, row, A, ROWS).T, by_row.load([at, column]), total)
        else:
            total = dot(by_row.load([at, row]).T, _gather(b, tokens, column, B, COLUMNS), total)

    rows = row + tl.arange(0, ROWS)
    rows, strips = tl.where(rows < A, expert * A + rows, NONE), _strips(total)
    for number in tl.static_range(COLUMNS // STRIP):
        start = column + number * STRIP
        _scatter(
            out, rows, start, strips[number] + _gather(out, rows, start, B, STRIP) if ADD else strips[number], B, B
        )


@triton.jit
def bias_gradient(
    spans: tl.tensor, dwide: tl.tensor, out: tl.tensor, WIDE: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    """The rows that fill up an expert's last tile hold 0."""
    column, expert = tl.program_id(0) * COLUMNS, tl.program_id(1)
    total = tl.zeros([DEPTH, COLUMNS], tl.float32)
    for at in range(tl.load(spans + 2 * expert), tl.load(spans + 2 * expert + 1), DEPTH):
        total += _gather(dwide, at + tl.arange(0, DEPTH), column, WIDE, COLUMNS).to(tl.float32)
    columns = column + tl.arange(0, COLUMNS)
    tl.store(out + expert * WIDE + columns, tl.sum(total, 0), columns < WIDE)


@triton.jit
def _own_tile(of_tile: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This block's expert, first row and first column.

    Blocks start in the order of their numbers. With the columns changing fastest, those that run at the same time share
    a few tiles of rows and one or two experts' weights, which they find in the L2 cache.
    """
    ACROSS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // ACROSS * ROWS
    return tl.load(of_tile + row // TILE), row, tl.program_id(0) % ACROSS * COLUMNS


@triton.jit
def _up(
    x: tl.tensor, tokens: tl.tensor, up: tl.tensor, up_bias: tl.tensor, expert: tl.tensor, column: tl.tensor,
    S: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Both inputs of the activation, for which the tokens are loaded once. Columns past `inner` mean nothing."""
    weights = _matrix(up, expert, S.inputs * S.inner, S.width, COLUMNS, DEPTH)
    gate, second = tl.zeros([tokens.shape[0], COLUMNS], tl.float32), tl.zeros([tokens.shape[0], COLUMNS], tl.float32)
    for at in range(0, S.width, DEPTH):
        left = _gather(x, tokens, at, S.width, DEPTH)
        gate = dot(left, weights.load([column, at]).T, gate)
        if S.inputs == 2:
            second = dot(left, weights.load([S.inner + column, at]).T, second)
    if up_bias is not None:
        columns = column + tl.arange(0, COLUMNS)[None, :]
        biases = up_bias + expert * (S.inputs * S.inner) + columns
        gate += tl.load(biases, columns < S.inner, 0.0).to(tl.float32)
        if S.inputs == 2:
            second += tl.load(biases + S.inner, columns < S.inner, 0.0).to(tl.float32)
    return gate, second


@triton.jit
def _adapted(
    total: tl.tensor, narrow: tl.tensor, rows: tl.tensor, half: tl.tensor, expert: tl.tensor, column: tl.tensor,
    OUTPUTS: tl.constexpr, RANK: tl.constexpr, TRANSPOSE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total` + narrow · the expert's `half`, which is [outputs, rank] under `TRANSPOSE`, or else [rank, outputs]."""
    if TRANSPOSE:
        weights = _matrix(half, expert, OUTPUTS, RANK, total.shape[1], _RANKS)
    else:
        weights = _matrix(half, expert, RANK, OUTPUTS, _RANKS, total.shape[1])
    for at in tl.range(0, RANK, _RANKS, num_stages=1):
        right = weights.load([column, at]).T if TRANSPOSE else weights.load([at, column])
        total = dot(_gather(narrow, rows, at, RANK, _RANKS), right, total)
    return total


@triton.jit
def _tokens(of_row: tl.tensor, rows: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    choices = tl.load(of_row + rows)
    return tl.where(choices == NONE, NONE, choices // TOP_K)


@triton.jit
def _routing_weight(routing: tl.tensor, tokens: tl.tensor, expert: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(routing + tokens.to(tl.int64) * S.experts + expert, tokens != NONE, 0.0)[:, None]


@triton.jit
def _matrix(
    x: tl.tensor,
    number: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor_descriptor:
    """The tiles of one in a stack of matrices. They hold 0 beyond its edges."""
    base = x + number.to(tl.int64) * (HEIGHT * WIDTH)
    return tl.make_tensor_descriptor(base, [HEIGHT, WIDTH], [WIDTH, 1], [ROWS, COLUMNS])


@triton.jit
def _gather(x: tl.tensor, rows: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    columns = column + tl.arange(0, COLUMNS)[None, :]
    return tl.load(x + rows.to(tl.int64)[:, None] * WIDTH + columns, (rows[:, None] != NONE) & (columns < WIDTH), 0.0)


@triton.jit
def _scatter(
    x: tl.tensor, rows: tl.tensor, column: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    columns = column + tl.arange(0, values.shape[1])[None, :]
    tl.store(x + rows.to(tl.int64)[:, None] * STRIDE + columns, values, (rows[:, None] != NONE) & (columns < WIDTH))


@triton.jit
def _strips(x: tl.tensor) -> tl.tuple:
    """From left to right. Each thread keeps the values that it has."""
    if x.shape[1] == STRIP:
        return (x,)
    else:
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        return _strips(left) + _strips(right)
