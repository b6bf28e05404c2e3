"""Sparse attention on a GPU: tiling and launching its programs, on Pallas's Triton back end.

The grids have room for any documents, and only the programs read how many keys a query has, so the host never waits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxcp.kernels.attention.interface import Partial, PerQuery, Queries
from jaxcp.kernels.attention.mask import Ranges, key_tiles
from jaxcp.kernels.base import even_parts, pad_axis
from jaxcp.kernels.sparse import pallas_attending as attending
from jaxcp.kernels.sparse import pallas_choosing as choosing
from jaxcp.kernels.sparse.interface import NONE, Chosen, Selection, SharedKeys
from jaxcp.kernels.sparse.pallas_attending import Given, Incoming, SparseTiles
from jaxcp.kernels.trial import is_lean

_MOST_FEATURES = 704  # of a key: beyond that, a block's queries and keys don't fit its shared memory
_MOST_INDEX_FEATURES = 128
_SELECTED_AT_ONCE = 256  # scores

# The largest whose loads fit a block's shared memory: for the programs that own heads, and for the keys' gradient.
_LARGE_TILES, _MOST_IN_LARGE_TILES = (SparseTiles(64, 32, 8, 2), SparseTiles(32, 64, 8, 2)), 592
_MIDDLE_TILES = SparseTiles(32, 32, 8, 2), SparseTiles(16, 64, 8, 1)
_SMALL_TILES = SparseTiles(16, 16, 4, 1)


@dataclass(frozen=True)
class PallasSparse:
    name: ClassVar[str] = "pallas"
    lean: bool = False  # for GPUs with 99 KB of shared memory a block, not the 163 KB or more of data-centre ones
    roomy: bool = False  # for those with 227 KB, from Hopper on
    interpret: bool = False  # run the programs as ordinary JAX, on any device
    workspace: int = 2**30  # bytes of scores; queries that need more are taken in chunks

    @classmethod
    def on(cls, device: jax.Device) -> "PallasSparse":
        return cls(lean=is_lean(device), roomy=not is_lean(device) and float(device.compute_capability) >= 9)

    @property
    def in_small_pieces(self) -> "PallasSparse":
        return replace(self, workspace=1)

    def obstacle(self, key_dim: int, index_dim: int, dtype: str) -> str | None:
        if key_dim > (most := _MOST_FEATURES // (2 if self.lean and dtype == "float32" else 1)):
            return f"takes keys of up to {most} features, and these have {key_dim}"
        if index_dim > _MOST_INDEX_FEATURES:
            return f"takes an indexer's heads of up to {_MOST_INDEX_FEATURES} features, and these have {index_dim}"
        return None

    def choose(
        self, q: Queries, weights: PerQuery, keys: SharedKeys, candidates: tuple[Ranges, ...], top_k: int
    ) -> Chosen:
        (batch, tokens), small = q.shape[:2], q.dtype.itemsize > 2 or self.lean
        tile = (32, 64) if small else (128, 128)
        keys = pad_axis(keys, 1, keys.shape[1] + -keys.shape[1] % _SELECTED_AT_ONCE)
        count, tiles = even_parts(pl.cdiv(tokens, tile[0]), max(self.workspace // (4 * keys[..., 0].size * tile[0]), 1))
        size = tiles * tile[0]

        def cut(x: Array) -> Array:
            return pad_axis(x, 1, count * size).reshape(batch, count, size, *x.shape[2:]).swapaxes(0, 1)

        def one_chunk(inputs: tuple[Queries, PerQuery, tuple[Ranges, ...]]) -> Chosen:
            q, weights, candidates = inputs
            together = jax.tree.map(lambda *bounds: jnp.stack(bounds, 2).reshape(batch, -1), *candidates)
            touched = key_tiles(together, tile[0] * len(candidates), tile[1])
            launch = self._launch(
                choosing.score, (keys.shape[1] // tile[1], tiles, batch), 4 if small else 8, 2, tile=tile
            )
            scores = launch(_int32(batch, size, keys.shape[1]))(q.swapaxes(1, 2), weights.mT, keys, touched)
            launch = self._launch(choosing.select, (size, batch), 4, 2, size=_SELECTED_AT_ONCE)
            return launch(_int32(batch, size, top_k))(scores, candidates)

        chosen = jax.lax.map(one_chunk, jax.tree.map(cut, (q, weights, candidates)))
        return chosen.swapaxes(0, 1).reshape(batch, -1, top_k)[:, :tokens]

    def forward(self, q: Queries, keys: SharedKeys, selection: Selection, scale: float, value_dim: int) -> Partial:
        results = jax.ShapeDtypeStruct((*q.shape[:3], value_dim), q.dtype), jax.ShapeDtypeStruct(q.shape[:3], "float32")
        return self._by_query(attending.forward, q, scale)(results)(_given(q, keys, selection))

    def backward(
        self, q: Queries, keys: SharedKeys, selection: Selection, scale: float,
        dout: Queries, lse: PerQuery, delta: PerQuery,
    ) -> tuple[Queries, SharedKeys]:  # fmt: skip
        inputs, zeros = (_given(q, keys, selection), Incoming(dout, lse, delta)), jnp.zeros(keys.shape, jnp.float32)
        dq = self._by_query(attending.query_gradient, q, scale)(jax.ShapeDtypeStruct(q.shape, q.dtype))(*inputs)
        launch = self._by_query(attending.key_gradient, q, scale, interpret=self.interpret)
        return dq, launch(jax.ShapeDtypeStruct(keys.shape, zeros.dtype), input_output_aliases={0: 0})(zeros, *inputs)

    def _by_query(self, program: Callable[..., None], q: Queries, scale: float, **options: Any) -> Callable[..., Any]:
        (batch, tokens, heads, dim), for_keys = q.shape, program is attending.key_gradient
        if q.dtype.itemsize > 2 or self.lean:
            tiles = _SMALL_TILES
        else:
            tiles = (_LARGE_TILES if self.roomy and dim <= _MOST_IN_LARGE_TILES else _MIDDLE_TILES)[for_keys]
        tiles = tiles._replace(heads=min(max(pl.next_power_of_2(heads), 16), tiles.heads))
        grid = tokens, batch, 1 if for_keys else pl.cdiv(heads, tiles.heads)
        return self._launch(program, grid, tiles.warps, tiles.stages, scale=scale, tiles=tiles, **options)

    def _launch(
        self, program: Callable[..., None], grid: tuple[int, ...], warps: int, stages: int, **options: Any
    ) -> Callable[..., Any]:
        """`pallas_call`, which still needs the shapes of the results."""
        return partial(
            pl.pallas_call,
            partial(program, **options),
            grid=grid,
            compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
            interpret=self.interpret,
            name=f"sparse_{program.__name__}",
        )


def _given(q: Queries, keys: SharedKeys, selection: Selection) -> Given:
    counts = None if selection.chosen is None else (selection.chosen != NONE).sum(2, dtype=jnp.int32)
    return Given(q, keys, *selection, counts)


def _int32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)
