"""Masks as ranges. Causality, documents, windows and padding all say: query `i` sees keys `[start_i, end_i)`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int


class Ranges(NamedTuple):
    """The keys that each query sees. A query with `start >= end` sees none."""

    start: Int[Array, "*batch queries"]
    end: Int[Array, "*batch queries"]

    def sees(self, keys: Int[Array, " keys"]) -> Bool[Array, "*batch queries keys"]:
        keys = jnp.expand_dims(keys, range(self.start.ndim))
        return (self.start[..., None] <= keys) & (keys < self.end[..., None])

    def only(self, queries: Bool[Array, "*batch queries"]) -> "Ranges":
        """The same ranges for these queries, and empty ones for the rest."""
        return Ranges(self.start, jnp.where(queries, self.end, self.start))


class TreeRanges(NamedTuple):
    """For rows in which several sequences share their beginnings. A query sees all of its ranges, which don't overlap.

    A prefix tree, laid out depth first with the deepest child first, needs at most 1 + log₂(leaves) of them. A window
    only moves their starts. Kernels skip tiles best if neighbouring queries' n-th ranges lie near each other, as they
    do when `earlier` counts from the root.
    """

    own: Ranges  # ends at the query itself
    earlier: tuple[Ranges, ...]  # in the order of the text, such as a completion's prompt; empty where there are fewer

    def only(self, queries: Bool[Array, "*batch queries"]) -> "TreeRanges":
        return TreeRanges(self.own.only(queries), tuple(ranges.only(queries) for ranges in self.earlier))


Mask = Ranges | TreeRanges


def all_ranges(mask: Mask) -> tuple[Ranges, ...]:
    """In the order of the text."""
    return (mask,) if isinstance(mask, Ranges) else (*mask.earlier, mask.own)


def document_offsets(segment_ids: Int[Array, "*batch seq"]) -> Int[Array, "*batch seq"]:
    """For whole rows: how many tokens of its document precede each token, or -1 for padding, whose id is 0."""
    axis = segment_ids.ndim - 1
    index = jax.lax.broadcasted_iota(jnp.int32, segment_ids.shape, axis)
    starts = jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis), index, 0)
    return jnp.where(segment_ids == 0, -1, index - jax.lax.cummax(starts, axis))


def causal_ranges(
    index: Int[Array, "*batch seq"], offsets: Int[Array, "*batch seq"], window: ArrayLike | None = None
) -> Ranges:
    """The token at `index` in its row sees its document up to itself, or the last `window` tokens of that.

    `offsets` count from 0 in each document. Padding has position -1, and so sees nothing.
    """
    seen = offsets + 1 if window is None else jnp.minimum(offsets + 1, window)
    end = jnp.broadcast_to(index + 1, offsets.shape)
    return Ranges(end - seen, end)


def within_window(
    earlier: tuple[Ranges, ...], offsets: Int[Array, "*batch seq"], window: int | None
) -> tuple[Ranges, ...]:
    """What each query sees of its earlier ranges: all, or what fits its window beside its own branch so far."""
    if window is None:
        return earlier
    room, seen = window - offsets - 1, []
    for start, end in reversed(earlier):
        seen.append(Ranges(jnp.clip(end - room, start, end), end))
        room -= end - start
    return tuple(reversed(seen))


def key_tiles(ranges: Ranges, query_tile: int, key_tile: int) -> Ranges:
    """For each tile of queries, the range of key tiles that any of them touches."""
    start, end = (bound.reshape(*bound.shape[:-1], -1, query_tile) for bound in ranges)
    live = start < end
    stop = -(-jnp.where(live, end, 0).max(-1) // key_tile)
    first = jnp.where(live, start, jnp.iinfo(jnp.int32).max).min(-1) // key_tile
    return Ranges(jnp.minimum(first, stop), stop)


def query_plan(ranges: Ranges, query_tile: int, key_tile: int, count: int) -> Int[Array, "*batch count 4"]:
    """For each of `count` key tiles, four numbers of query tiles.

    All that touch it lie from the first number to the last. Those between the middle two see it whole.
    """
    start, end = (bound.reshape(*bound.shape[:-1], 1, -1, query_tile) for bound in ranges)
    touched = Ranges(*(bound[..., None, :] for bound in key_tiles(ranges, query_tile, key_tile)))
    shape = (*start.shape[:-3], count, start.shape[-2])
    keys, queries = (jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - back) for back in (2, 1))

    def span(marked: Array) -> tuple[Array, Array]:
        stop = jnp.where(marked, queries + 1, 0).max(-1)
        return jnp.minimum(jnp.where(marked, queries, shape[-1]).min(-1), stop), stop

    first, stop = span((touched.start <= keys) & (keys < touched.end))
    whole = (start.max(-1) <= keys * key_tile) & ((keys + 1) * key_tile <= end.min(-1))
    inner = span(whole)
    unbroken = (whole.sum(-1) == inner[1] - inner[0]) & (inner[1] > 0)
    return jnp.stack([first, *(jnp.where(unbroken, bound, first) for bound in inner), stop], axis=-1)
