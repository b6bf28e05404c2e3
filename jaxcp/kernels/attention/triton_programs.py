"""The three GPU programs of dense attention, as one thread block runs them.

    forward, query_gradient:   a tile of one head's queries     loops over each range's tiles of keys
    key_gradients:             a tile of one kv head's keys     loops over the tiles of queries that see it, by head

A block owns `OWNED` tokens and `FEATURES` features of its result, and loads `STREAMED` tokens in each turn of its loop.
Every result has one owner, so there are no atomics and results repeat exactly. With `ADD`, a result joins what its
array holds already. Tiles that are seen whole, which are most of a long document, have their own loop with no mask.

Tensor descriptors move the tiles: by TMA from Hopper on, and by plain loads before. They read 0 beyond an array's ends
and write nothing there, so no array is padded to whole tiles. A tile that a turn loads twice is moved once.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from jaxcp.kernels.gpu.language import LOG2_E, NO_KEYS, dot

LARGEST_TILE = tl.constexpr(128)  # of tokens
_FAR = tl.constexpr(2**30)


@dataclass(frozen=True)
class Sizes:
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    key_tile: int  # the same, rounded up to the side of a tile
    value_tile: int
    ranges: int  # for each query
    tma: bool


@triton.jit
def forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bounds: tl.tensor, lse_before: tl.tensor, queries: tl.tensor,
    keys: tl.tensor, out: tl.tensor, lse: tl.tensor, SCALE: tl.constexpr, S: tl.constexpr, ADD: tl.constexpr,
    OWNED: tl.constexpr, STREAMED: tl.constexpr, FEATURES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A normalized (out, lse) is the running softmax's state with a peak of `lse` and a total of 1."""
    first, head, feature = _own_queries(S.heads, OWNED, FEATURES)
    kv_head, rows = head // (S.heads // S.kv_heads), first + tl.arange(0, OWNED)
    of_rows = (_row() * queries + rows) * S.heads + head
    reported = tl.where(feature == 0, queries, 0)  # blocks that differ only in their features find the same `lse`
    before = tl.full([OWNED], NO_KEYS, tl.float32)
    if ADD:
        before = tl.load(lse_before + of_rows, rows < queries, NO_KEYS)
        if _sees_nothing(bounds, rows, queries, S.ranges):
            tl.store(lse + of_rows, before, rows < reported)
            return
    outs = _tiles(S, out, queries, S.heads, S.value_dim, OWNED, FEATURES)
    mixed = _load(outs, first, head, feature).to(tl.float32) if ADD else tl.zeros([OWNED, FEATURES], tl.float32)
    peak, total = before * LOG2_E, tl.where(before > NO_KEYS, 1.0, 0.0)
    own = _own(S, q, queries, S.heads, S.key_dim, OWNED, min(DEPTH, S.key_tile), first, head)
    ks = _tiles(S, k, keys, S.kv_heads, S.key_dim, STREAMED, min(DEPTH, S.key_tile))
    vs = _tiles(S, v, keys, S.kv_heads, S.value_dim, STREAMED, FEATURES)

    for number in range(S.ranges):
        start, end = _pair(bounds, number, S.ranges, rows, queries)
        plan = _key_plan(start, end, STREAMED)
        for masked in tl.static_range(2):
            for turn in range(_turns(plan, masked)):
                at = _tile(plan, turn, masked) * STREAMED
                scores = _products(own, ks, at, kv_head, S.key_dim) * (SCALE * LOG2_E)
                if masked:
                    scores = _within(scores, at + tl.arange(0, STREAMED)[None, :], start[:, None], end[:, None])
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                mixed = dot(weights, _load(vs, at, kv_head, feature), mixed * shrink[:, None])
                peak, total = higher, total * shrink + tl.sum(weights, 1)

    _store(outs, first, head, feature, mixed / tl.where(total == 0, 1.0, total)[:, None])
    found = tl.where(total == 0, NO_KEYS, peak / LOG2_E + tl.log(total))
    tl.store(lse + of_rows, found, rows < reported)


@triton.jit
def query_gradient(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bounds: tl.tensor, dout: tl.tensor, stats: tl.tensor, queries: tl.tensor,
    keys: tl.tensor, dq: tl.tensor, SCALE: tl.constexpr, S: tl.constexpr, ADD: tl.constexpr,
    OWNED: tl.constexpr, STREAMED: tl.constexpr, FEATURES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    first, head, feature = _own_queries(S.heads, OWNED, FEATURES)
    kv_head, rows = head // (S.heads // S.kv_heads), first + tl.arange(0, OWNED)
    if ADD:  # noqa: SIM102 (the first is decided when it compiles)
        if _sees_nothing(bounds, rows, queries, S.ranges):
            return
    KEY: tl.constexpr = min(DEPTH, S.key_tile)
    VALUE: tl.constexpr = min(DEPTH, S.value_tile)
    own = _own(S, q, queries, S.heads, S.key_dim, OWNED, KEY, first, head)
    douts = _own(S, dout, queries, S.heads, S.value_dim, OWNED, VALUE, first, head)
    lse, delta = _pair(stats, head, S.heads, rows, queries)
    ks = _tiles(S, k, keys, S.kv_heads, S.key_dim, STREAMED, KEY)
    parts = ks if KEY == FEATURES else _tiles(S, k, keys, S.kv_heads, S.key_dim, STREAMED, FEATURES)
    vs = _tiles(S, v, keys, S.kv_heads, S.value_dim, STREAMED, VALUE)

    total = tl.zeros([OWNED, FEATURES], tl.float32)
    for number in range(S.ranges):
        start, end = _pair(bounds, number, S.ranges, rows, queries)
        plan = _key_plan(start, end, STREAMED)
        for masked in tl.static_range(2):
            for turn in range(_turns(plan, masked)):
                at = _tile(plan, turn, masked) * STREAMED
                logs = _products(own, ks, at, kv_head, S.key_dim) * (SCALE * LOG2_E) - lse[:, None]
                if masked:
                    logs = _within(logs, at + tl.arange(0, STREAMED)[None, :], start[:, None], end[:, None])
                dscores = tl.exp2(logs) * (_products(douts, vs, at, kv_head, S.value_dim) - delta[:, None])
                total = dot(dscores, _load(parts, at, kv_head, 0 if S.key_tile == FEATURES else feature), total)
    _finish(_tiles(S, dq, queries, S.heads, S.key_dim, OWNED, FEATURES), first, head, feature, total * SCALE, ADD)


@triton.jit
def key_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bounds: tl.tensor, dout: tl.tensor, stats: tl.tensor, plans: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, dk: tl.tensor, dv: tl.tensor, SCALE: tl.constexpr, S: tl.constexpr,
    ADD: tl.constexpr, OWNED: tl.constexpr, STREAMED: tl.constexpr, FEATURES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Either result may be None. Scores are [key, query] here, so that no computed tile has to be transposed."""
    first, kv_head, feature = tl.program_id(0) * OWNED, tl.program_id(1) % S.kv_heads, _feature(S.kv_heads, FEATURES)
    GROUP: tl.constexpr = S.heads // S.kv_heads
    KEY: tl.constexpr = min(FEATURES, S.key_tile)
    VALUE: tl.constexpr = min(FEATURES, S.value_tile)
    columns = first + tl.arange(0, OWNED)[:, None]
    KEY_DEPTH: tl.constexpr = min(DEPTH, S.key_tile)
    VALUE_DEPTH: tl.constexpr = VALUE if dk is None else min(DEPTH, S.value_tile)
    own = _own(S, k, keys, S.kv_heads, S.key_dim, OWNED, KEY_DEPTH, first, kv_head)
    qs = _tiles(S, q, queries, S.heads, S.key_dim, STREAMED, KEY_DEPTH)
    ds = _tiles(S, dout, queries, S.heads, S.value_dim, STREAMED, VALUE_DEPTH)
    if dk is not None:
        values = _own(S, v, keys, S.kv_heads, S.value_dim, OWNED, VALUE_DEPTH, first, kv_head)
        q_parts = qs if KEY_DEPTH == KEY else _tiles(S, q, queries, S.heads, S.key_dim, STREAMED, KEY)
    if dv is not None:
        d_parts = ds if VALUE_DEPTH == VALUE else _tiles(S, dout, queries, S.heads, S.value_dim, STREAMED, VALUE)

    dkeys, dvalues = tl.zeros([OWNED, KEY], tl.float32), tl.zeros([OWNED, VALUE], tl.float32)
    for number in range(S.ranges):
        entry = plans + ((_row() * S.ranges + number) * tl.num_programs(0) + tl.program_id(0)) * 4
        plan = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        for masked in tl.static_range(2):
            for turn in range(_turns(plan, masked) * GROUP):
                at, head = _tile(plan, turn // GROUP, masked) * STREAMED, kv_head * GROUP + turn % GROUP
                rows = at + tl.arange(0, STREAMED)
                lse, delta = _pair(stats, head, S.heads, rows, queries)
                logs = _products(own, qs, at, head, S.key_dim) * (SCALE * LOG2_E) - lse[None, :]
                if masked:
                    start, end = _pair(bounds, number, S.ranges, rows, queries)
                    logs = _within(logs, columns, start[None, :], end[None, :])
                weights = tl.exp2(logs)
                if dv is not None:
                    dvalues = dot(weights, _load(d_parts, at, head, 0 if S.value_tile == VALUE else feature), dvalues)
                if dk is not None:
                    dscores = weights * (_products(values, ds, at, head, S.value_dim) - delta[None, :])
                    dkeys = dot(dscores, _load(q_parts, at, head, 0 if S.key_tile == KEY else feature), dkeys)
    if dk is not None:
        _finish(_tiles(S, dk, keys, S.kv_heads, S.key_dim, OWNED, KEY), first, kv_head, feature, dkeys * SCALE, ADD)
    if dv is not None:
        _finish(_tiles(S, dv, keys, S.kv_heads, S.value_dim, OWNED, VALUE), first, kv_head, feature, dvalues, ADD)


@triton.jit
def _own_queries(HEADS: tl.constexpr, OWNED: tl.constexpr, FEATURES: tl.constexpr) -> tl.tuple:
    """The last queries have the most keys, so they start first, and the short ones fill the gaps at the end."""
    return (tl.num_programs(0) - 1 - tl.program_id(0)) * OWNED, tl.program_id(1) % HEADS, _feature(HEADS, FEATURES)


@triton.jit
def _feature(HEADS: tl.constexpr, FEATURES: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) // HEADS * FEATURES


@triton.jit
def _row() -> tl.tensor:
    return tl.program_id(2).to(tl.int64)


@triton.jit
def _tiles(
    S: tl.constexpr, x: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor_descriptor:  # fmt: skip
    """This block's row of a [batch, tokens, heads, dim] array.

    With TMA, a tile stays in shared memory only if heads come first. Without, loads are pipelined only if tokens do.
    """
    base = x + _row() * tokens * (HEADS * DIM)
    if S.tma:
        return tl.make_tensor_descriptor(base, [HEADS, tokens, DIM], [DIM, HEADS * DIM, 1], [1, TOKENS, WIDTH])
    else:
        return tl.make_tensor_descriptor(base, [tokens, HEADS, DIM], [HEADS * DIM, DIM, 1], [TOKENS, 1, WIDTH])


@triton.jit
def _load(tiles: tl.tensor_descriptor, token: tl.tensor, head: tl.tensor, feature: tl.tensor) -> tl.tensor:
    tile = tiles.load([head, token, feature] if tiles.block_shape[0] == 1 else [token, head, feature])
    return tile.reshape(tiles.block_shape[0] * tiles.block_shape[1], tiles.block_shape[2])


@triton.jit
def _store(tiles: tl.tensor_descriptor, token: tl.tensor, head: tl.tensor, feature: tl.tensor, x: tl.tensor) -> None:
    tile = x.to(tiles.dtype).reshape(tiles.block_shape)
    tiles.store([head, token, feature] if tiles.block_shape[0] == 1 else [token, head, feature], tile)


@triton.jit
def _own(
    S: tl.constexpr, x: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, OWNED: tl.constexpr,
    WIDTH: tl.constexpr, first: tl.tensor, head: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """For `_products`: the first features of the block's own tokens, and where to find the rest."""
    tiles = _tiles(S, x, tokens, HEADS, DIM, OWNED, WIDTH)
    return _load(tiles, first, head, 0), tiles, first, head


@triton.jit
def _products(
    own: tl.tuple, tiles: tl.tensor_descriptor, at: tl.tensor, head: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """[owned, streamed]. Heads too wide to be held are loaded again for each tile, `DEPTH` features at a time."""
    if tiles.block_shape[2] >= DIM:
        return dot(own[0], _load(tiles, at, head, 0).T)
    else:
        total = tl.zeros([own[0].shape[0], tiles.block_shape[0] * tiles.block_shape[1]], tl.float32)
        for feature in range(0, DIM, tiles.block_shape[2]):
            total = dot(_load(own[1], own[2], own[3], feature), _load(tiles, at, head, feature).T, total)
        return total


@triton.jit
def _finish(
    tiles: tl.tensor_descriptor, token: tl.tensor, head: tl.tensor, feature: tl.tensor, x: tl.tensor, ADD: tl.constexpr
) -> None:
    _store(tiles, token, head, feature, x + _load(tiles, token, head, feature) if ADD else x)


@triton.jit
def _pair(x: tl.tensor, number: tl.tensor, COUNT: tl.constexpr, rows: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """From a [batch, COUNT, 2, queries] array whose last axis is padded with 0 to whole tiles."""
    padded = (queries + (LARGEST_TILE - 1)) // LARGEST_TILE * LARGEST_TILE
    first = x + (_row() * COUNT + number) * 2 * padded
    return tl.load(first + rows), tl.load(first + padded + rows)


@triton.jit
def _sees_nothing(bounds: tl.tensor, rows: tl.tensor, queries: tl.tensor, RANGES: tl.constexpr) -> tl.tensor:
    longest = tl.zeros_like(rows)
    for number in range(RANGES):
        start, end = _pair(bounds, number, RANGES, rows, queries)
        longest = tl.maximum(longest, end - start)
    return tl.max(longest) == 0


@triton.jit
def _key_plan(start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """A plan is four numbers of tiles. It visits those from the first to the last; the middle ones are seen whole."""
    stop = (tl.max(tl.where(start < end, end, 0)) + (SIZE - 1)) // SIZE
    first = tl.minimum(tl.min(tl.where(start < end, start, _FAR)) // SIZE, stop)
    whole = tl.minimum(tl.maximum((tl.max(start) + (SIZE - 1)) // SIZE, first), stop)
    return first, whole, tl.minimum(tl.maximum(tl.min(end) // SIZE, whole), stop), stop


@triton.jit
def _turns(plan: tl.tuple, MASKED: tl.constexpr) -> tl.tensor:
    return plan[3] - plan[0] - (plan[2] - plan[1]) if MASKED else plan[2] - plan[1]


@triton.jit
def _tile(plan: tl.tuple, turn: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    return plan[0] + turn + tl.where(plan[0] + turn < plan[1], 0, plan[2] - plan[1]) if MASKED else plan[1] + turn


@triton.jit
def _within(scores: tl.tensor, keys: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.where((start <= keys) & (keys < end), scores, float("-inf"))
