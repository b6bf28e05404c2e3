"""The two GPU programs that choose each query's keys, as one thread block runs them.

    score:    a tile of queries × a tile of keys      loops over the heads, so that no head's scores reach memory
    select:   one query                               finds its k-th best score, a byte in each pass over its scores,
                                                      and then writes the numbers of the keys that reach it

A sort would take as long for a query with a few candidates as for one with the whole row. These skip what it can't see.
Both work on one chunk of the queries, whose number `chunk` points to. `scores` is [batch, S.chunk, S.keys].
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from jaxcp.kernels.gpu.language import dot

LARGEST_TILE = 128  # of queries or keys, in `score`
_LOWEST = tl.constexpr(-(2**31))
_DIGITS = tl.constexpr(256)


@dataclass(frozen=True)
class Sizes:
    queries: int
    chunk: int  # queries, in whole tiles
    keys: int  # in whole tiles
    heads: int
    dim: int
    dim_tile: int
    ranges: int  # for each query
    top_k: int


@triton.jit
def score(
    q: tl.tensor, weights: tl.tensor, keys: tl.tensor, bounds: tl.tensor, chunk: tl.tensor, scores: tl.tensor,
    S: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """It writes integers in the order of the scores, and nothing in a tile that none of its queries sees."""
    row, key, place = tl.program_id(2).to(tl.int64), tl.program_id(0) * KEYS, tl.program_id(1) * QUERIES
    first = tl.load(chunk) * S.chunk + place
    queries, seen = first + tl.arange(0, QUERIES), tl.zeros([QUERIES], tl.int32)
    for number in range(S.ranges):
        pair = bounds + ((row * S.queries + queries) * S.ranges + number) * 2
        start, end = tl.load(pair, queries < S.queries, 0), tl.load(pair + 1, queries < S.queries, 0)
        seen = tl.maximum(seen, tl.minimum(end, key + KEYS) - tl.maximum(start, key))
    if tl.max(seen) == 0:
        return
    columns, features = key + tl.arange(0, KEYS), tl.arange(0, S.dim_tile)[None, :]
    own = tl.load(keys + (row * S.keys + columns[:, None]) * S.dim + features, features < S.dim, 0.0)
    qs = tl.make_tensor_descriptor(
        q + row * S.queries * (S.heads * S.dim),
        [S.queries, S.heads, S.dim], [S.heads * S.dim, S.dim, 1], [QUERIES, 1, S.dim_tile],
    )  # fmt: skip
    total = tl.zeros([QUERIES, KEYS], tl.float32)
    for head in range(S.heads):
        weight = tl.load(weights + (row * S.heads + head) * S.queries + queries, queries < S.queries, 0.0)
        total += tl.maximum(dot(qs.load([first, head, 0]).reshape(QUERIES, S.dim_tile), own.T), 0.0) * weight[:, None]
    bits = total.to(tl.int32, bitcast=True)
    at = (row * S.chunk + place + tl.arange(0, QUERIES)[:, None]) * S.keys + columns[None, :]
    tl.store(scores + at, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))  # so -0 is 0


@triton.jit
def select(
    scores: tl.tensor, bounds: tl.tensor, chunk: tl.tensor, chosen: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr
) -> None:
    """The ranges must be in the order of their keys, so that of equal scores the first wins."""
    row, query = tl.program_id(1).to(tl.int64), tl.load(chunk) * S.chunk + tl.program_id(0)
    if query >= S.queries:
        return
    scores += (row * S.chunk + tl.program_id(0)) * S.keys
    bounds += (row * S.queries + query) * (S.ranges * 2)
    chosen += (row * S.queries + query) * S.top_k
    bar, room = _bar(scores, bounds, S, KEYS)
    above, tied = 0, 0
    for number in range(S.ranges):
        start, end = tl.load(bounds + 2 * number), tl.load(bounds + 2 * number + 1)
        for block in range(start // KEYS, tl.cdiv(end, KEYS)):
            at, x, seen = _block(scores, block, start, end, S, KEYS)
            marks = tl.where(seen & (x >= bar), tl.where(x > bar, 1, 1 << 16), 0)  # two counts in one sum
            so_far, together = tl.cumsum(marks), tl.sum(marks)
            ties = tied + (so_far >> 16)
            place = above + (so_far & 0xFFFF) + tl.minimum(ties, room) - 1
            tl.store(chosen + place, at, (marks == 1) | ((marks > 1) & (ties <= room)))
            above, tied = above + (together & 0xFFFF), tied + (together >> 16)


@triton.jit
def _bar(scores: tl.tensor, bounds: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr) -> tl.tuple:
    """The k-th best score, or the lowest integer if there are fewer, and how many places those above it leave."""
    bar, room, digits = tl.full([], _LOWEST, tl.int32), tl.full([], S.top_k, tl.int32), tl.arange(0, _DIGITS)
    for byte in range(4):
        shift, counts = 24 - 8 * byte, tl.zeros([_DIGITS], tl.int32)
        for number in range(S.ranges):
            start, end = tl.load(bounds + 2 * number), tl.load(bounds + 2 * number + 1)
            for block in range(start // KEYS, tl.cdiv(end, KEYS)):
                _, x, seen = _block(scores, block, start, end, S, KEYS)
                # Scores with other leading bytes than the bar's, lower or higher, give more than a digit.
                digit = (x ^ bar).to(tl.uint32, bitcast=True) >> shift
                counts += tl.histogram((digit % _DIGITS).to(tl.int32), _DIGITS, seen & (digit < _DIGITS))
        highest = tl.max(tl.where(tl.cumsum(counts, reverse=True) >= room, digits, 0))
        bar, room = bar ^ (highest << shift), room - tl.sum(tl.where(digits > highest, counts, 0))
    return bar, room


@triton.jit
def _block(
    scores: tl.tensor, block: tl.tensor, start: tl.tensor, end: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """It is loaded whole, since a mask that may end anywhere would have each number loaded by itself."""
    at = block * KEYS + tl.arange(0, KEYS)
    return at, tl.load(scores + at, at < S.keys), (start <= at) & (at < end)
