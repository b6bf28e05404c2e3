"""Attention while sampling. The queries are few, so it is the keys that are divided among thread blocks.

    a block:   one key/value head's queries, of all slots   ×   one split of its keys   →   (out, lse) of that split

The work is reading the keys, and each is read once for all the queries. A block skips the tiles that none of them sees.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxcp.kernels.attention.interface import OneHead
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.gpu.language import LOG2_E, NO_KEYS, dot, tile_side
from jaxcp.kernels.gpu.launcher import Launcher, Tiles

_BLOCKS = 1024  # enough to keep every multiprocessor reading
_SHORTEST_SPLIT = 256  # a multiple of every tile


def decode(launch: Launcher, q: OneHead, k: OneHead, v: OneHead, seen: Ranges, scale: float) -> tuple[OneHead, Array]:
    (problems, queries, key_dim), (_, keys, value_dim) = q.shape, v.shape
    size = triton.cdiv(keys, _SHORTEST_SPLIT * triton.cdiv(_BLOCKS, problems)) * _SHORTEST_SPLIT
    splits, is_narrow = triton.cdiv(keys, size), max(key_dim, value_dim) * q.dtype.itemsize <= 256
    sides = {"FEATURES": min(tile_side(value_dim), 128), "DEPTH": min(tile_side(key_dim), 128 if is_narrow else 64)}
    tiles = Tiles(
        4, 3 if is_narrow else 2, OWNED=min(tile_side(queries), 64), STREAMED=64 if is_narrow else 32, **sides
    )
    grid = problems, splits, triton.cdiv(queries, tiles["OWNED"]) * triton.cdiv(value_dim, tiles["FEATURES"])
    lse = jax.ShapeDtypeStruct((problems, splits, queries), jnp.float32)
    found = launch(
        "attention_decode", _one_split, lambda _: grid, [tiles],
        results={"out": jax.ShapeDtypeStruct((*lse.shape, value_dim), jnp.float32), "lse": lse},
        q=q, k=k, v=v, starts=seen.start, ends=seen.end, queries=queries, keys=keys, size=size,
        SCALE=scale, KEY_DIM=key_dim, VALUE_DIM=value_dim,
    )  # fmt: skip
    total = jax.nn.logsumexp(found["lse"], axis=1, keepdims=True)
    return (found["out"] * jnp.exp(found["lse"] - total)[..., None]).sum(1), total[:, 0]


@triton.jit
def _one_split(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, starts: tl.tensor, ends: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    size: tl.tensor, out: tl.tensor, lse: tl.tensor, SCALE: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, OWNED: tl.constexpr, STREAMED: tl.constexpr, FEATURES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    PARTS: tl.constexpr = (VALUE_DIM + FEATURES - 1) // FEATURES
    problem, split, feature = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2) % PARTS * FEATURES
    rows = tl.program_id(2) // PARTS * OWNED + tl.arange(0, OWNED)
    start = tl.maximum(tl.load(starts + problem * queries + rows, rows < queries, 0), split * size)
    end = tl.minimum(tl.load(ends + problem * queries + rows, rows < queries, 0), (split + 1) * size)
    first, stop = tl.min(tl.where(start < end, start, keys)), tl.max(tl.where(start < end, end, 0))
    q, k, v = q + problem * queries * KEY_DIM, k + problem * keys * KEY_DIM, v + problem * keys * VALUE_DIM

    mixed = tl.zeros([OWNED, FEATURES], tl.float32)
    peak, total = tl.full([OWNED], NO_KEYS, tl.float32), tl.zeros([OWNED], tl.float32)
    for at in range(first, stop, STREAMED):
        columns, scores = at + tl.arange(0, STREAMED), tl.zeros([OWNED, STREAMED], tl.float32)
        for depth in range(0, KEY_DIM, DEPTH):
            own = _tile(q, rows, queries, depth, DEPTH, KEY_DIM)
            scores = dot(own, _tile(k, columns, stop, depth, DEPTH, KEY_DIM).T, scores)
        is_seen = (start[:, None] <= columns[None, :]) & (columns[None, :] < end[:, None])
        scores = tl.where(is_seen, scores * (SCALE * LOG2_E), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mixed = dot(weights, _tile(v, columns, stop, feature, FEATURES, VALUE_DIM), mixed * shrink[:, None])
        peak, total = higher, total * shrink + tl.sum(weights, 1)

    places, features = (problem * tl.num_programs(1) + split) * queries + rows, feature + tl.arange(0, FEATURES)
    is_inside = (rows[:, None] < queries) & (features[None, :] < VALUE_DIM)
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(out + places[:, None] * VALUE_DIM + features[None, :], mixed / divisor[:, None], is_inside)
    found = tl.where(total == 0, NO_KEYS, peak / LOG2_E + tl.log(divisor))
    tl.store(lse + places, found, rows < tl.where(feature == 0, queries, 0))


@triton.jit
def _tile(
    x: tl.tensor, tokens: tl.tensor, count: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    features = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(x + tokens[:, None].to(tl.int64) * DIM + features, (tokens[:, None] < count) & (features < DIM), 0)
