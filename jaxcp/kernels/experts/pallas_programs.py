"""The GPU programs of the experts' kernel, as one thread block runs them.

    activate, activation_gradient, product:   one tile of an expert's rows × some columns     loops over the features
    weight_gradient:                          one tile of an expert's weight                  loops over its rows

The programs gather tokens as they load and scatter results as they store, so tokens are never copied into the experts'
order. Every output has one owner, so there are no atomics and results repeat exactly. A tile that belongs to no expert
does nothing, and what it would have written holds garbage.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxcp.kernels.experts.routes import Routes
from jaxcp.kernels.pallas_tiles import Index, Prefix, Ref, dot, load, load_masked, span, store

STRIP = 32  # columns that go back through the activation at a time; with more, registers spill to memory


class ExpertTiles(NamedTuple):
    rows: int  # of the result that a thread block holds in registers
    columns: int
    depth: int  # how much of the contracted axis it loads in each turn of its loop
    warps: int
    stages: int


class ExpertInputs(NamedTuple):
    """What the activation is computed from."""

    x: Ref  # [tokens, width]
    routing: Ref  # [tokens, experts]
    up: Ref  # [experts, inputs, inner, width]
    up_bias: Ref  # [experts, inputs, inner], or None


def activate(
    routes: Routes, given: ExpertInputs, inner: Ref, *, activation: Callable[..., Array], tiles: ExpertTiles
) -> None:
    """inner = activation(x · up + bias) × the routing weight"""
    expert, rows, columns = _own_tile(routes, tiles, inner.shape[1])

    @pl.when(expert < len(given.up))
    def _() -> None:
        tokens = _look_up(routes.token, rows, len(given.x))
        wide = _up(given, expert, tokens, columns, tiles)
        store(inner, (), rows, columns, activation(*wide) * _routing_weight(given, expert, tokens))


def activation_gradient(
    routes: Routes, given: ExpertInputs, dinner: Ref, dwide: Ref, drouting_parts: Ref, inner: Ref,
    *, activation: Callable[..., Array], tiles: ExpertTiles,
) -> None:  # fmt: skip
    """Repeats `activate`, and takes `dinner` back through it. Frozen weights need no `inner`.

    `drouting_parts` gets a partial sum from each tile of columns.
    """
    column_tile, size = pl.program_id(0), dinner.shape[1]
    expert, rows, columns = _own_tile(routes, tiles, size)

    @pl.when(expert < len(given.up))
    def _() -> None:
        tokens = _look_up(routes.token, rows, len(given.x))
        wide = _up(given, expert, tokens, columns, tiles)
        route_weight, total = _routing_weight(given, expert, tokens), jnp.zeros(tiles.rows, jnp.float32)
        count = max(tiles.columns // STRIP, 1)
        strips = (jnp.split(tile, count, axis=1) for tile in (load(dinner, (), rows, columns), *wide))
        for number, (rounded, *inputs) in enumerate(zip(*strips, strict=True)):
            strip = span(column_tile * count + number, tiles.columns // count, size, tiles.columns)
            incoming, (active, pullback) = rounded.astype(jnp.float32), jax.vjp(activation, *inputs)
            gradients = [gradient.astype(dwide.dtype) for gradient in pullback(incoming * route_weight)]
            total += (incoming * active).sum(1)
            if inner is not None:
                store(inner, (), rows, strip, active * route_weight)
            for which, gradient in enumerate(gradients):
                store(dwide, (), rows, Index(strip.at + which * size, strip.inside), gradient)
        choices = _look_up(routes.choice, rows, drouting_parts.shape[1])
        triton.store(drouting_parts.at[column_tile, choices.at], total, mask=choices.inside)


def product(
    routes: Routes, a: Ref, weight: Ref, out: Ref, *, gather: bool, transpose: bool, tiles: ExpertTiles
) -> None:
    """out = a · the expert's weight. With `gather` it goes from tokens to rows, and otherwise from rows to choices."""
    expert, rows, columns = _own_tile(routes, tiles, out.shape[1])

    @pl.when(expert < len(weight))
    def _() -> None:
        sources = _look_up(routes.token, rows, len(a)) if gather else rows
        (result,) = _multiply(a, sources, weight, [(expert,)], columns, transpose, tiles)
        store(out, (), rows if gather else _look_up(routes.choice, rows, len(out)), columns, result)


def weight_gradient(
    earlier: Ref, routes: Routes, a: Ref, b: Ref, out: Ref, *, gather_a: bool, tiles: ExpertTiles
) -> None:
    """out = earlier + aᵀ · b over the expert's rows. One of `a` and `b` is by token, and the other by row."""
    expert = pl.program_id(2)
    down, across = span(pl.program_id(1), tiles.rows, a.shape[1]), span(pl.program_id(0), tiles.columns, b.shape[1])
    first = jax.lax.div(routes.start[expert], tiles.depth)
    turns = jax.lax.div(routes.count[expert] + (tiles.depth - 1), tiles.depth)

    def add_rows(turn: Array, total: Array) -> Array:
        rows = span(turn, tiles.depth, len(routes.token))
        tokens = _look_up(routes.token, rows, len(a if gather_a else b))
        of_a, of_b = (tokens, rows) if gather_a else (rows, tokens)
        return total + dot(load(a, (), of_a, down), load(b, (), of_b, across), 0, 0)

    total = jax.lax.fori_loop(first, first + turns, add_rows, jnp.zeros((tiles.rows, tiles.columns), jnp.float32))
    store(out, (expert,), down, across, total if earlier is None else total + load(earlier, (expert,), down, across))


def _own_tile(routes: Routes, tiles: ExpertTiles, columns: int) -> tuple[Array, Index, Index]:
    """This block's expert, rows and columns.

    Blocks start in the order of the grid's first axis. With the columns there, those that run at the same time share a
    few tiles of rows and one or two experts' weights, which they find in the L2 cache.
    """
    rows = span(pl.program_id(1), tiles.rows, len(routes.token))
    return routes.expert[pl.program_id(1)], rows, span(pl.program_id(0), tiles.columns, columns)


def _up(given: ExpertInputs, expert: Array, tokens: Index, columns: Index, tiles: ExpertTiles) -> list[Array]:
    """Each input of the activation."""
    parts = [(expert, number) for number in range(given.up.shape[1])]
    wide = _multiply(given.x, tokens, given.up, parts, columns, True, tiles)
    if given.up_bias is None:
        return wide
    biases = (load_masked(given.up_bias.at[*part, columns.at], columns.inside) for part in parts)
    return [one + bias.astype(jnp.float32)[None] for one, bias in zip(wide, biases, strict=True)]


def _routing_weight(given: ExpertInputs, expert: Array, tokens: Index) -> Array:
    return load_masked(given.routing.at[tokens.at, expert], tokens.inside)[:, None]


def _multiply(
    a: Ref, rows: Index, weight: Ref, matrices: Sequence[Prefix], columns: Index, transpose: bool, tiles: ExpertTiles
) -> list[Array]:
    """Some rows of `a` times some columns of each of the weight's `matrices`. The rows are loaded once for all."""

    def add_features(turn: Array, totals: list[Array]) -> list[Array]:
        features = span(turn, tiles.depth, a.shape[1])
        left, sides = load(a, (), rows, features), (columns, features) if transpose else (features, columns)
        rights = [load(weight, matrix, *sides) for matrix in matrices]
        return [total + dot(left, right, 1, int(transpose)) for total, right in zip(totals, rights, strict=True)]

    zeros = [jnp.zeros((tiles.rows, tiles.columns), jnp.float32) for _ in matrices]
    return jax.lax.fori_loop(0, pl.cdiv(a.shape[1], tiles.depth), add_features, zeros)


def _look_up(table: Ref, rows: Index, limit: int) -> Index:
    at = table[rows.at]
    return Index(at, at < limit)
