"""The fused GPU kernel: tiling and launching the programs of `pallas_programs`, on Pallas's Triton back end."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Int

from jaxcp.errors import UserError
from jaxcp.kernels import pallas_programs as programs
from jaxcp.kernels.base import MAX_FUSED_HEAD_DIM, Keys, PerQuery, Queries, pad_axis
from jaxcp.kernels.mask import Ranges, key_tiles, query_tiles, whole_key_tiles


class Tiles(NamedTuple):
    owned: int  # tokens whose results a thread block holds in registers
    streamed: int  # tokens that it loads in each turn of its loop
    warps: int
    stages: int

    @classmethod
    def for_heads(cls, dim: int, itemsize: int, lean: bool = False) -> "Tiles":
        """The largest whose accumulators fit the registers, and whose loads fit the shared memory."""
        if lean and itemsize > 2:
            return cls(16, 16, 4, 1)
        if itemsize > 2 or (lean and dim > 128):
            return cls(32, 32, 4, 1)
        if lean:
            return cls(64, 32, 4, 2)
        return cls(128, 64, 8, 3) if dim <= 128 else cls(64, 32, 8, 2)

    def key_plan(self, ranges: Ranges) -> Int[Array, "batch query_tiles 4"]:
        """For each tile of queries, the bounds of its masked, unmasked and again masked runs of key tiles."""
        touched, whole = (
            key_tiles(ranges, self.owned, self.streamed),
            whole_key_tiles(ranges, self.owned, self.streamed),
        )
        return jnp.stack([touched.start, whole.start, whole.end, touched.end], axis=-1)

    def query_plan(self, ranges: Ranges, keys: int) -> Int[Array, "batch key_tiles 2"]:
        return jnp.stack(query_tiles(ranges, self.streamed, self.owned, keys // self.owned), axis=-1)


@dataclass(frozen=True)
class PallasKernel:
    name: ClassVar[str] = "pallas"
    tile: ClassVar[int] = 128
    lean: bool = False  # for GPUs with 99 KB of shared memory a block, not the 163 KB or more of data-centre ones
    interpret: bool = False  # run the programs as ordinary JAX, on any device

    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Ranges, scale: float) -> tuple[Queries, PerQuery]:
        _, tokens, _, dim = q.shape
        (q, k, v), ranges = map(self._pad_heads, (q, k, v)), Ranges(*map(self._pad_tokens, ranges))
        tiles = Tiles.for_heads(q.shape[-1], q.dtype.itemsize, self.lean)
        inputs, own, per_query = _by_query_tile(q, k, tiles)
        lse = _float32(len(q), q.shape[2], q.shape[1])
        launch = self._launcher(
            programs.forward, q, tiles, scale, inputs, [(own, _float32(*q.shape)), (per_query, lse)]
        )
        out, lse = launch(q, k, v, *ranges, tiles.key_plan(ranges))
        return out[:, :tokens, :, :dim], lse.mT[:, :tokens]

    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Ranges, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> tuple[Queries, Keys, Keys]:
        (batch, queries, _, dim), (_, keys, kv_heads, _) = q.shape, k.shape
        (q, k, v, dout), ranges = map(self._pad_heads, (q, k, v, dout)), Ranges(*map(self._pad_tokens, ranges))
        lse, delta = self._pad_tokens(lse).mT, self._pad_tokens(delta).mT
        tiles = Tiles.for_heads(q.shape[-1], q.dtype.itemsize, self.lean)

        inputs, own, per_query = _by_query_tile(q, k, tiles)
        inputs += [own, per_query, per_query]
        launch = self._launcher(programs.query_gradient, q, tiles, scale, inputs, [(own, _float32(*q.shape))])
        (dq,) = launch(q, k, v, *ranges, tiles.key_plan(ranges), dout, lse, delta)

        q, dout = (x.reshape(*x.shape[:2], kv_heads, -1, x.shape[-1]) for x in (q, dout))
        lse, delta = (x.reshape(batch, kv_heads, -1, x.shape[-1]) for x in (lse, delta))
        inputs, own = _by_key_tile(q, tiles)
        launch = self._launcher(programs.key_gradients, k, tiles, scale, inputs, [(own, _float32(*k.shape))] * 2)
        dk, dv = launch(q, k, v, *ranges, tiles.query_plan(ranges, k.shape[1]), dout, lse, delta)
        return dq[:, :queries, :, :dim], dk[:, :keys, :, :dim], dv[:, :keys, :, :dim]

    def _launcher(
        self,
        program: Callable[..., None],
        owned: Array,
        tiles: Tiles,
        scale: float,
        inputs: list[pl.BlockSpec],
        outputs: list[tuple[pl.BlockSpec, jax.ShapeDtypeStruct]],
    ) -> Callable[..., Any]:
        """One thread block for each (tile, head, row) of `owned`."""
        batch, tokens, heads, _ = owned.shape
        return pl.pallas_call(
            partial(program, scale=scale, size=tiles.streamed),
            out_shape=[shape for _, shape in outputs],
            grid=(tokens // tiles.owned, heads, batch),
            in_specs=inputs,
            out_specs=[spec for spec, _ in outputs],
            compiler_params=triton.CompilerParams(num_warps=tiles.warps, num_stages=tiles.stages),
            interpret=self.interpret,
            name=f"attention_{program.__name__}",
        )

    def _pad_tokens(self, x: Array) -> Array:
        """Added queries have empty ranges, and no range reaches an added key."""
        return pad_axis(x, 1, x.shape[1] + -x.shape[1] % self.tile)

    def _pad_heads(self, x: Array) -> Array:
        """Triton's tiles have sides that are powers of 2. Added features are 0, and add nothing to a score."""
        if x.shape[-1] > MAX_FUSED_HEAD_DIM:
            raise UserError(
                f"Heads have {x.shape[-1]} features, and the pallas kernel takes {MAX_FUSED_HEAD_DIM}. Use xla."
            )
        return pad_axis(self._pad_tokens(x), 3, max(16, pl.next_power_of_2(x.shape[-1])))


def _float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _by_query_tile(q: Array, k: Array, tiles: Tiles) -> tuple[list[pl.BlockSpec], pl.BlockSpec, pl.BlockSpec]:
    """The blocks of (q, k, v, start, end, plan); then those of an array like q, and of one like lse.

    The last queries have the most keys, so they start first and the short ones fill the gaps at the end.
    """
    last, group, dim = q.shape[1] // tiles.owned - 1, q.shape[2] // k.shape[2], q.shape[3]
    own = pl.BlockSpec((None, tiles.owned, None, dim), lambda tile, head, row: (row, last - tile, head, 0))
    keys = pl.BlockSpec((None, k.shape[1], None, dim), lambda _, head, row: (row, 0, jax.lax.div(head, group), 0))
    bound = pl.BlockSpec((None, tiles.owned), lambda tile, _, row: (row, last - tile))
    plan = pl.BlockSpec((None, None, 4), lambda tile, _, row: (row, last - tile, 0))
    per_query = pl.BlockSpec((None, None, tiles.owned), lambda tile, head, row: (row, head, last - tile))
    return [own, keys, keys, bound, bound, plan], own, per_query


def _by_key_tile(grouped: Array, tiles: Tiles) -> tuple[list[pl.BlockSpec], pl.BlockSpec]:
    """The blocks of (q, k, v, start, end, plan, dout, lse, delta); then that of an array like k."""
    _, tokens, _, group, dim = grouped.shape
    own = pl.BlockSpec((None, tiles.owned, None, dim), lambda tile, head, row: (row, tile, head, 0))
    queries = pl.BlockSpec((None, tokens, None, group, dim), lambda _, head, row: (row, 0, head, 0, 0))
    bound = pl.BlockSpec((None, tokens), lambda _, __, row: (row, 0))
    plan = pl.BlockSpec((None, None, 2), lambda tile, _, row: (row, tile, 0))
    per_query = pl.BlockSpec((None, None, group, tokens), lambda _, head, row: (row, head, 0, 0))
    return [queries, own, own, bound, bound, plan, queries, per_query, per_query], own
