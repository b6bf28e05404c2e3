"""Sparse attention on a GPU: the tiles that its programs may take, and their launches.

The grids have room for any documents, and only the programs read how many keys a query has, so the host never waits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxcp.kernels.attention.interface import Partial, PerQuery, Queries
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.base import aligned, even_parts, pad_to_multiple
from jaxcp.kernels.gpu.language import tile_side
from jaxcp.kernels.gpu.launcher import Launcher, Tiles
from jaxcp.kernels.sparse import triton_attending as attending
from jaxcp.kernels.sparse import triton_balancing as balancing
from jaxcp.kernels.sparse import triton_choosing as choosing
from jaxcp.kernels.sparse.interface import NONE, Chosen, Matrices, Selection, SharedKeys

_MOST_FEATURES, _MOST_INDEX_FEATURES = 1024, 128

# (heads, keys, features, warps, stages). The output stays in registers, which have no room for that of 64 heads.
_ATTENDING_TILES = {
    "forward": [(32, 128, 64, 8, 3), (32, 64, 64, 8, 3)],
    "forward, with operands in registers": [(32, 64, 64, 8, 3)],  # as the older matrix instructions take them
    "backward": [(64, 128, 64, 8, 3), (64, 64, 64, 4, 2)],
    "float32": [(16, 64, 32, 4, 2)],
}
_SELECT_TILES = Tiles(8, 1, KEYS=4096), Tiles(4, 1, KEYS=1024)


@dataclass(frozen=True)
class TritonSparse:
    name: ClassVar[str] = "triton"
    launch: Launcher
    workspace: int = 2**30  # bytes of scores; queries that need more are taken in chunks

    @property
    def in_small_pieces(self) -> "TritonSparse":
        return replace(self, workspace=1)

    def unsupported_reason(self, key_dim: int, index_dim: int, dtype: str) -> str | None:
        if key_dim > _MOST_FEATURES:
            return f"takes keys of up to {_MOST_FEATURES} features, and these have {key_dim}"
        if dtype not in ("bfloat16", "float16", "float32"):
            return f"does not take {dtype}"
        if index_dim > _MOST_INDEX_FEATURES:
            return f"takes an indexer's heads of up to {_MOST_INDEX_FEATURES} features, and these have {index_dim}"
        return None

    def choose(
        self, q: Queries, weights: PerQuery, keys: SharedKeys, candidates: tuple[Ranges, ...], top_k: int
    ) -> Chosen:
        (batch, queries, heads, _), side = q.shape, choosing.LARGEST_TILE
        q, keys = aligned(q), aligned(pad_to_multiple(keys, 1, side))
        count, tiles = even_parts(-(-queries // side), max(self.workspace // (4 * batch * keys.shape[1] * side), 1))
        dim, by_head = q.shape[3], weights.mT
        sizes = choosing.Sizes(queries, tiles * side, keys.shape[1], heads, dim, tile_side(dim), len(candidates), top_k)
        shared: dict[str, Any] = {"bounds": _bounds(candidates), "S": sizes}

        def grid(tiles: Tiles) -> tuple[int, ...]:
            return sizes.keys // tiles["KEYS"], sizes.chunk // tiles["QUERIES"], batch

        def one_chunk(chunk: Array, chosen: Chosen) -> Chosen:
            found = self.launch(
                "sparse_score", choosing.score, grid, self._score_tiles(q),
                results={"scores": jax.ShapeDtypeStruct((batch, sizes.chunk, sizes.keys), jnp.int32)},
                q=q, weights=by_head, keys=keys, chunk=chunk, **shared,
            )  # fmt: skip
            return self.launch(
                "sparse_select", choosing.select, lambda _: (sizes.chunk, batch), _SELECT_TILES,
                updated={"chosen": chosen}, scores=found["scores"], chunk=chunk, **shared,
            )["chosen"]  # fmt: skip

        return jax.lax.fori_loop(0, count, one_chunk, jnp.full((batch, queries, top_k), NONE, jnp.int32))

    def forward(self, q: Queries, keys: SharedKeys, selection: Selection, scale: float, value_dim: int) -> Partial:
        out = jax.ShapeDtypeStruct((*q.shape[:3], value_dim + -value_dim % 8), q.dtype)
        results = {"out": out, "lse": jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)}
        found = self._attend(aligned(q), aligned(keys), selection, scale, out.shape[3], "forward", results=results)
        return found["out"][..., :value_dim], found["lse"]

    def backward(
        self, q: Queries, keys: SharedKeys, selection: Selection, scale: float,
        dout: Queries, lse: PerQuery, delta: PerQuery,
    ) -> tuple[Queries, SharedKeys]:  # fmt: skip
        dim, (q, keys, dout) = q.shape[3], map(aligned, (q, keys, dout))
        sums = {"dq": jnp.zeros(q.shape, jnp.float32), "dkeys": jnp.zeros(keys.shape, jnp.float32)}
        found = self._attend(
            q, keys, selection, scale, dout.shape[3], "backward", dout=dout, lse=lse, delta=delta, updated=sums
        )
        return found["dq"][..., :dim].astype(q.dtype), found["dkeys"][..., :dim]

    def balance(self, matrices: Matrices, rounds: int, eps: float) -> Matrices:
        return _balance(self.launch, rounds, eps, matrices) if rounds else matrices

    def _attend(
        self, q: Queries, keys: SharedKeys, selection: Selection, scale: float, value_dim: int, program: str,
        **more: Any,
    ) -> dict[str, Array]:  # fmt: skip
        (batch, queries, heads, dim), (ranges, chosen), top_k = q.shape, selection, 0
        if chosen is not None:
            counts, top_k = (chosen != NONE).sum(2, dtype=jnp.int32), chosen.shape[2]
            ranges = *ranges, Ranges(jnp.zeros_like(counts), counts)
        last_part = max(64, tile_side((value_dim - 1) % attending.PART.value + 1))
        sizes = attending.Sizes(heads, dim, value_dim, last_part, len(ranges), top_k)

        def grid(tiles: Tiles) -> tuple[int, ...]:
            return queries * -(-heads // tiles["HEADS"]), batch

        return self.launch(
            f"sparse_{program}", getattr(attending, program), grid, self._attending_tiles(program, q),
            q=q, keys=keys, bounds=_bounds(ranges), chosen=chosen, key_count=keys.shape[1], SCALE=scale, S=sizes,
            **more,
        )  # fmt: skip

    def _score_tiles(self, q: Queries) -> list[Tiles]:
        if q.dtype.itemsize > 2:
            return [Tiles(4, 1, QUERIES=64, KEYS=32)]
        return [Tiles(8, 3, QUERIES=128, KEYS=128), Tiles(4, 2, QUERIES=64, KEYS=64)]

    def _attending_tiles(self, program: str, q: Queries) -> list[Tiles]:
        kind = "float32" if q.dtype.itemsize > 2 else program
        most = tile_side(q.shape[2])
        if kind == "forward" and not self.launch.multiplies_from_shared:
            kind = "forward, with operands in registers"
        fitted = dict.fromkeys((min(heads, most), *rest) for heads, *rest in _ATTENDING_TILES[kind])
        return [
            Tiles(warps, stages, HEADS=heads, KEYS=keys, FEATURES=features)
            for heads, keys, features, warps, stages in fitted
        ]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _balance(launch: Launcher, rounds: int, eps: float, matrices: Matrices) -> Matrices:
    return _balance_forward(launch, rounds, eps, matrices)[0]


def _balance_forward(
    launch: Launcher, rounds: int, eps: float, matrices: Matrices
) -> tuple[Matrices, dict[str, Array]]:
    divisors = jax.ShapeDtypeStruct((rounds, 2, *matrices.shape[1:]), jnp.float32)
    results = {"balanced": jax.ShapeDtypeStruct(matrices.shape, jnp.float32), "divisors": divisors}
    found = _by_token(launch, "forward", matrices, rounds, results=results, matrix=matrices, EPS=eps)
    return found["balanced"], found


def _balance_backward(
    launch: Launcher, rounds: int, _: float, saved: dict[str, Array], dy: Matrices
) -> tuple[Matrices]:
    results = {"dmatrix": jax.ShapeDtypeStruct(dy.shape, jnp.float32)}
    return (_by_token(launch, "backward", dy, rounds, results=results, dbalanced=dy, **saved)["dmatrix"],)


_balance.defvjp(_balance_forward, _balance_backward)


def _by_token(launch: Launcher, program: str, like: Matrices, rounds: int, **more: Any) -> dict[str, Array]:
    """The work is too little to be worth tuning."""
    side, _, batch, seq = like.shape
    sizes = balancing.Sizes(side, 1 << (side - 1).bit_length(), batch * seq, rounds)
    tiles = Tiles(4, 1, TOKENS=max(2048 // sizes.side_tile**2, 1))
    grid = (-(-sizes.tokens // tiles["TOKENS"]),)
    return launch(f"sinkhorn_{program}", getattr(balancing, program), lambda _: grid, [tiles], S=sizes, **more)


def _bounds(ranges: Sequence[Ranges]) -> Int[Array, "batch queries ranges 2"]:
    return jnp.stack([jnp.stack(each, axis=2) for each in ranges], axis=2)
