"""The GPU programs of sparse attention, as one thread block runs them.

    forward, query_gradient:   one query × a tile of heads     loops over tiles of its keys, gathered as they load
    key_gradient:              one query                       loops over those, and for each over tiles of heads

Neighbouring queries have different keys, but all heads of one query have the same. So heads fill one side of a tile.
Any query may choose a key, so the keys' gradients are added atomically, and their last bits differ from run to run.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxcp.kernels.attention.interface import NO_KEYS
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.pallas_tiles import Index, Prefix, Ref, dot, inside, load, load_masked, span, store

T = TypeVar("T")
Parts = list[Array]  # a tile's features, in runs whose widths are powers of 2


class SparseTiles(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


class Given(NamedTuple):
    q: Ref
    keys: Ref
    ranges: tuple[Ranges, ...]
    chosen: Ref  # or None
    counts: Ref  # of each query's chosen keys


class Incoming(NamedTuple):
    dout: Ref
    lse: Ref
    delta: Ref


def forward(given: Given, out: Ref, lse: Ref, *, scale: float, tiles: SparseTiles) -> None:
    query, heads = _own_query(), span(pl.program_id(2), tiles.heads, given.q.shape[2])
    features, values = _features(given.q, out)
    q = _parts(given.q, query, heads, features)

    def step(rows: Index, keys: Parts, carry: tuple[Parts, Array, Array]) -> tuple[Parts, Array, Array]:
        (mixed, peak, total), scores = carry, _only(rows, 1, _products(q, keys) * scale)
        higher = jnp.maximum(peak, scores.max(1))
        weights, shrink = jnp.exp(scores - higher[:, None]), jnp.exp(peak - higher)
        rounded = weights.astype(out.dtype)
        mixed = [part * shrink[:, None] + dot(rounded, own, 1, 0) for part, own in zip(mixed, keys, strict=False)]
        return mixed, higher, total * shrink + weights.sum(1)

    none = jnp.zeros(tiles.heads, jnp.float32)
    mixed, peak, total = _over_keys(given, query, features, tiles, step, (_zeros(heads, values), none + NO_KEYS, none))
    total = jnp.maximum(total, 1)  # the peak's own weight is 1
    for part, columns in zip(mixed, values, strict=True):
        store(out, query, heads, columns, part / total[:, None])
    triton.store(lse.at[*query, heads.at], peak + jnp.log(total), mask=heads.inside)


def query_gradient(given: Given, incoming: Incoming, dq: Ref, *, scale: float, tiles: SparseTiles) -> None:
    query, heads = _own_query(), span(pl.program_id(2), tiles.heads, given.q.shape[2])
    features, values = _features(given.q, incoming.dout)
    q, dout = _parts(given.q, query, heads, features), _parts(incoming.dout, query, heads, values)
    lse, delta = (load_masked(ref.at[*query, heads.at], heads.inside)[:, None] for ref in incoming[1:])

    def step(rows: Index, keys: Parts, sums: Parts) -> Parts:
        weights = jnp.exp(_only(rows, 1, _products(q, keys) * scale - lse))
        dscores = (weights * (_products(dout, keys) - delta) * scale).astype(dq.dtype)
        return [total + dot(dscores, part, 1, 0) for total, part in zip(sums, keys, strict=True)]

    sums = _over_keys(given, query, features, tiles, step, _zeros(heads, features))
    for total, columns in zip(sums, features, strict=True):
        store(dq, query, heads, columns, total)


def key_gradient(
    _: Ref, given: Given, incoming: Incoming, dkeys: Ref, *, scale: float, tiles: SparseTiles, interpret: bool
) -> None:
    """`dkeys` starts as the first input. Scores are [key, head] here, and all heads are summed before the atomics."""
    query, (features, values) = _own_query(), _features(given.q, incoming.dout)

    def step(rows: Index, keys: Parts, carry: None) -> None:
        def add_heads(tile: Array, sums: Parts) -> Parts:
            heads = span(tile, tiles.heads, given.q.shape[2])
            q, dout = _parts(given.q, query, heads, features), _parts(incoming.dout, query, heads, values)
            lse, delta = (load_masked(ref.at[*query, heads.at], heads.inside)[None] for ref in incoming[1:])
            weights = jnp.exp(_only(rows, 0, _products(keys, q) * scale - lse))
            dscores = (weights * (_products(keys, dout) - delta) * scale).astype(q[0].dtype)
            sums = [total + dot(dscores, part, 1, 0) for total, part in zip(sums, q, strict=True)]
            as_values = [dot(weights.astype(part.dtype), part, 1, 0) for part in dout]
            return [*map(jnp.add, sums, as_values), *sums[len(dout) :]]

        sums = jax.lax.fori_loop(0, pl.cdiv(given.q.shape[2], tiles.heads), add_heads, _zeros(rows, features))
        for total, columns in zip(sums, features, strict=True):
            _add_atomically(dkeys, query[0], rows, columns, total, interpret)

    _over_keys(given, query, features, tiles, step, None)


def _own_query() -> Prefix:
    return pl.program_id(1), pl.program_id(0)


def _over_keys(
    given: Given,
    query: Prefix,
    features: list[Index],
    tiles: SparseTiles,
    step: Callable[[Index, Parts, T], T],
    carry: T,
) -> T:
    """Fold `step(their numbers, keys, carry)` over tiles of the query's keys."""
    size = tiles.keys

    def walk(start: Array, end: Array, numbers: Callable[[Array, Array], Array], carry: T) -> T:
        def visit(tile: Array, carry: T) -> T:
            at = start + tile * size + jax.lax.iota(jnp.int32, size)
            rows = Index(jnp.where(at < end, numbers(at, at < end), given.keys.shape[1]), at < end)
            return step(rows, _parts(given.keys, query[:1], rows, features), carry)

        return jax.lax.fori_loop(0, jax.lax.div(end - start + (size - 1), size), visit, carry)

    def look_up(at: Array, wanted: Array) -> Array:
        return load_masked(given.chosen.at[*query, at], wanted)

    for ranges in given.ranges:
        carry = walk(ranges.start[query], ranges.end[query], lambda at, _: at, carry)
    return carry if given.chosen is None else walk(jnp.int32(0), given.counts[query], look_up, carry)


def _add_atomically(ref: Ref, row: int | Array, rows: Index, columns: Index, tile: Array, interpret: bool) -> None:
    """The interpreter takes no mask, and drops what lies outside the array."""
    across = columns.at if columns.inside is None else jnp.where(columns.inside, columns.at, ref.shape[2])
    mask = None if interpret else inside(rows, columns)
    at = jnp.broadcast_to(row, tile.shape), rows.at[:, None], across[None]
    triton.atomic_add(ref, at, tile, mask=None if mask is None else jnp.broadcast_to(mask, tile.shape))


def _only(keys: Index, axis: int, scores: Array) -> Array:
    """Without those that fill up the last tile of keys."""
    assert keys.inside is not None
    return jnp.where(jnp.expand_dims(keys.inside, 1 - axis), scores, -jnp.inf)


def _parts(ref: Ref, prefix: Prefix, rows: Index, features: list[Index]) -> Parts:
    return [load(ref, prefix, rows, columns) for columns in features]


def _zeros(rows: Index, features: list[Index]) -> Parts:
    return [jnp.zeros((len(rows.at), len(columns.at)), jnp.float32) for columns in features]


def _products(a: Parts, b: Parts) -> Array:
    """Over the features that both have."""
    first, *rest = (dot(left, right, 1, 1) for left, right in zip(a, b, strict=False))
    return sum(rest, first)


def _features(q: Ref, out: Ref) -> tuple[list[Index], list[Index]]:
    """All of a key's, and those that are its value."""
    values = _runs(0, out.shape[3])
    return values + _runs(out.shape[3], q.shape[3]), values


def _runs(start: int, stop: int) -> list[Index]:
    """Triton's tiles have sides that are powers of 2, and at least 16. Only a short last run is rounded up."""
    runs = []
    while start < stop:
        size = max(pl.next_power_of_2(stop - start), 16)
        size //= 1 + (size > max(stop - start, 64))
        at = start + jax.lax.iota(jnp.int32, size)
        runs.append(Index(at, at < stop if start + size > stop else None))
        start += size
    return runs
