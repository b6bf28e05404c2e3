"""The two GPU programs of sparse attention, as one thread block runs them.

    forward, backward:   one query × `HEADS` of its heads     loops over tiles of `KEYS` keys, gathered as they load

Neighbouring queries have different keys, but all heads of one query have the same. So heads fill one side of a tile.
Scores are [key, head] and sums [feature, head], since the newer matrix instructions need 64 rows and few columns.
Whole keys are too wide for a block's memory. So it goes twice over the features of a tile of keys, `FEATURES` at a
time: for the scores, and then for the results.

Any query may choose a key, so the keys' gradients are added atomically, and their last bits differ from run to run.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from jaxcp.kernels.gpu.language import LOG2_E, NO_KEYS, dot

PART = tl.constexpr(128)  # features in each of the tiles that hold the output


@dataclass(frozen=True)
class Sizes:
    heads: int
    key_dim: int
    value_dim: int
    last_part: int  # the width of the output's last tile
    ranges: int  # for each query
    top_k: int  # if it is not 0, the last range is of places in `chosen`


@triton.jit
def forward(
    q: tl.tensor, keys: tl.tensor, bounds: tl.tensor, chosen: tl.tensor, key_count: tl.tensor, out: tl.tensor,
    lse: tl.tensor, SCALE: tl.constexpr, S: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    query, heads, real = _own(S, HEADS)
    peak, total, mixed = tl.full([HEADS], NO_KEYS, tl.float32), tl.zeros([HEADS], tl.float32), _zeros(S, HEADS)
    for number in range(S.ranges):
        start, end = _range(bounds, query, number, S)
        for first in range(start, end, KEYS):
            rows, seen = _rows(chosen, key_count, query, number, first, end, S, KEYS)
            products = tl.zeros([KEYS, HEADS], tl.float32)
            for feature in range(0, S.key_dim, FEATURES):
                tile = _load(keys, rows, seen, feature, S.key_dim, FEATURES)
                products = dot(tile, _load(q, heads, real, feature, S.key_dim, FEATURES).T, products)
            scores = tl.where(seen[:, None], products * (SCALE * LOG2_E), float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 0))
            weights, shrink = tl.exp2(scores - higher[None, :]), tl.exp2(peak - higher)
            mixed = _mix(mixed, shrink, keys, rows, seen, weights.to(keys.dtype.element_ty), S)
            peak, total = higher, total * shrink + tl.sum(weights, 0)
    share = 1 / tl.where(total == 0, 1.0, total)
    for part in tl.static_range(len(mixed)):
        at, inside = _places(out, heads, real, part * PART, S.value_dim, mixed[part].shape[0])
        tl.store(at, (mixed[part] * share[None, :]).to(out.dtype.element_ty).T, inside)
    tl.store(lse + heads, tl.where(total == 0, NO_KEYS, peak / LOG2_E + tl.log(total)), real)


@triton.jit
def backward(
    q: tl.tensor, keys: tl.tensor, bounds: tl.tensor, chosen: tl.tensor, dout: tl.tensor, lse: tl.tensor,
    delta: tl.tensor, key_count: tl.tensor, dq: tl.tensor, dkeys: tl.tensor, SCALE: tl.constexpr, S: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """It adds to both gradients in float32. No other block adds to its part of `dq`, which registers could not hold."""
    query, heads, real = _own(S, HEADS)
    for number in range(S.ranges):
        start, end = _range(bounds, query, number, S)
        for first in range(start, end, KEYS):
            rows, seen = _rows(chosen, key_count, query, number, first, end, S, KEYS)
            products, dweights = tl.zeros([KEYS, HEADS], tl.float32), tl.zeros([KEYS, HEADS], tl.float32)
            for feature in range(0, S.key_dim, FEATURES):
                tile = _load(keys, rows, seen, feature, S.key_dim, FEATURES)
                products = dot(tile, _load(q, heads, real, feature, S.key_dim, FEATURES).T, products)
                dweights = dot(tile, _load(dout, heads, real, feature, S.value_dim, FEATURES).T, dweights)
            logs = products * (SCALE * LOG2_E) - tl.load(lse + heads, real, 0.0)[None, :] * LOG2_E
            weights = tl.exp2(tl.where(seen[:, None], logs, float("-inf")))
            dscores = weights * (dweights - tl.load(delta + heads, real, 0.0)[None, :]) * SCALE
            weights, dscores = weights.to(keys.dtype.element_ty), dscores.to(keys.dtype.element_ty)
            for feature in range(0, S.key_dim, FEATURES):
                total = dot(dscores, _load(q, heads, real, feature, S.key_dim, FEATURES))
                total = dot(weights, _load(dout, heads, real, feature, S.value_dim, FEATURES), total)
                _add(dkeys, rows, seen, feature, S.key_dim, total)
            for feature in range(0, S.key_dim, FEATURES):
                tile = _load(keys, rows, seen, feature, S.key_dim, FEATURES)
                _add(dq, heads, real, feature, S.key_dim, dot(tile.T, dscores).T)


@triton.jit
def _own(S: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """The numbers, in the whole batch, of the query and of its heads, and which of those exist.

    The blocks of one query are neighbours, so that they find each other's keys in the cache.
    """
    BLOCKS: tl.constexpr = (S.heads + HEADS - 1) // HEADS
    query = tl.program_id(1) * (tl.num_programs(0) // BLOCKS) + tl.program_id(0) // BLOCKS
    heads = tl.program_id(0) % BLOCKS * HEADS + tl.arange(0, HEADS)
    return query.to(tl.int64), query * S.heads + heads, heads < S.heads


@triton.jit
def _range(bounds: tl.tensor, query: tl.tensor, number: tl.tensor, S: tl.constexpr) -> tl.tuple:
    pair = bounds + (query * S.ranges + number) * 2
    return tl.load(pair), tl.load(pair + 1)


@triton.jit
def _rows(
    chosen: tl.tensor, key_count: tl.tensor, query: tl.tensor, number: tl.tensor, first: tl.tensor, end: tl.tensor,
    S: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The numbers of a tile's keys in the whole batch, and which of them lie before the range's end."""
    rows = first + tl.arange(0, KEYS)
    seen = rows < end
    if S.top_k:
        looked_up = rows < tl.where(number == S.ranges - 1, end, 0)
        rows = tl.where(looked_up, tl.load(chosen + query * S.top_k + rows, looked_up), rows)
    return tl.program_id(1) * key_count + rows, seen


@triton.jit
def _places(
    x: tl.tensor, rows: tl.tensor, real: tl.tensor, first: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Pointers to some features of these rows of a [rows, DIM] array, and their mask."""
    features = first + tl.arange(0, WIDTH)[None, :]
    return x + rows.to(tl.int64)[:, None] * DIM + features, real[:, None] & (features < DIM)


@triton.jit
def _load(
    x: tl.tensor, rows: tl.tensor, real: tl.tensor, first: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    at, inside = _places(x, rows, real, first, DIM, WIDTH)
    return tl.load(at, inside, 0.0)


@triton.jit
def _add(x: tl.tensor, rows: tl.tensor, real: tl.tensor, first: tl.tensor, DIM: tl.constexpr, tile: tl.tensor) -> None:
    """Nothing reads the sums before the program ends, so the additions need no order and nothing waits for them."""
    at, inside = _places(x, rows, real, first, DIM, tile.shape[1])
    tl.atomic_add(at, tile, inside, sem="relaxed")


@triton.jit
def _zeros(S: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    parts = ()  # type: tl.tuple
    for _ in tl.static_range((S.value_dim - 1) // PART):
        parts += (tl.zeros([PART, HEADS], tl.float32),)
    return parts + (tl.zeros([S.last_part, HEADS], tl.float32),)  # noqa: RUF005 (Triton compiles no starred items)


@triton.jit
def _mix(
    mixed: tl.tuple, shrink: tl.tensor, keys: tl.tensor, rows: tl.tensor, seen: tl.tensor, weights: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`mixed * shrink + values.T @ weights`. The last part may reach beyond the values, and that is never stored."""
    parts = ()  # type: tl.tuple
    for part in tl.static_range(len(mixed)):
        values = _load(keys, rows, seen, part * PART, S.key_dim, mixed[part].shape[0])
        parts += (dot(values.T, weights, mixed[part] * shrink[None, :]),)
    return parts
