"""The launches of the recurrence's GPU programs: their grids, their results, and the tiles that they may take."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.kernels.base import even_parts
from jaxcp.kernels.gpu.language import tile_side
from jaxcp.kernels.gpu.launcher import Launcher, Tiles
from jaxcp.kernels.recurrence import triton_chunks, triton_scans
from jaxcp.kernels.recurrence.interface import Steps
from jaxcp.kernels.recurrence.triton_arrays import VECTORS, Sizes

_MULTIPROCESSORS = 132  # of an H100
_MOST_STRETCHES = 16


@dataclass(frozen=True)
class Launches:
    """For one layer's arrays. A program's arrays that are not given are None."""

    launch: Launcher
    sizes: Sizes
    dtype: jnp.dtype

    @classmethod
    def of(cls, launch: Launcher, steps: Steps, has_ranks: bool) -> "Launches":
        """Rows are cut into stretches, so that a scan has a thread block for each multiprocessor.

        Stretches double the number of scans, unless ranks have done that already. A chain takes a turn for each, so
        there are never more stretches than one has chunks.
        """
        (rows, tokens, groups, keys), (*_, heads, values), dtype = steps.k.shape, steps.v.shape, steps.v.dtype
        # Hopper's matrix instruction takes 64 rows. With more bytes in a key, such a tile would not fit.
        chunk = 64 if dtype.itemsize == 2 and keys <= 128 else 32
        chunks, blocks = -(-tokens // chunk), rows * heads * -(-values // _width(launch, chunk))
        count = max(1, min(_MULTIPROCESSORS // blocks, math.isqrt(chunks), _MOST_STRETCHES))
        stretch = even_parts(chunks, -(-chunks // count))[1] if has_ranks or count > 2 else chunks
        delta_rule = steps.beta is not None
        sizes = Sizes(rows, tokens, groups, heads, keys, values, tile_side(keys), chunk, chunks, stretch, delta_rule)
        return cls(launch, sizes, dtype)

    @property
    def stretches(self) -> int:
        return -(-self.sizes.chunks // self.sizes.stretch)

    def scan(self, program: str, results: str, /, **given: Array | None) -> list[Array]:
        shapes = self._shapes(results, self.stretches)
        name, candidates = f"{program}_{results.split()[0]}", self._scan_tiles()
        return self._run(name, getattr(triton_scans, program), self._by_state(results), candidates, shapes, given)

    def chain(
        self, results: str, each_kept: Array, each_added: Array, reverse: bool, **given: Array | None
    ) -> list[Array]:
        s, count = self.sizes, len(each_added)
        tiles = Tiles(8, 1, VALUE=min(s.chunk, tile_side(s.value_dim)), KEY=16)
        arguments = given | {"each_kept": each_kept, "each_added": each_added, "STRETCHES": count, "REVERSE": reverse}
        shapes = self._shapes(results, count if results == "before" else 1)
        return self._run("chain", triton_scans.chain, self._by_state(results, 1), [tiles], shapes, arguments)

    def on_chunks(self, program: str, results: str, **given: Array | None) -> list[Array]:
        s = self.sizes
        key, value = min(_width(self.launch, s.chunk), s.key_tile), min(s.chunk, tile_side(s.value_dim))
        key_parts = -(-s.key_dim // key)
        terms = key_parts * -(-s.value_dim // value)
        # For each chunk so many blocks; their candidates for (warps, stages); and their constants.
        blocks, options, constants = {
            "masked_scores": (s.groups, [(4, 1), (8, 1)], {}),
            "triangular_inverse": (s.heads, [(4, 1)], {}),
            "score_gradients": (s.groups, [(4, 2), (8, 2)], {"VALUE": value}),
            "key_gradients": (s.groups * key_parts, [(8, 3), (8, 2)], {"KEY": key, "VALUE": value}),
            "decay_gradients": (s.heads, [(2, 1)], {"TERMS": terms}),
        }[program]
        candidates = [Tiles(warps, stages, **constants) for warps, stages in options]
        shapes = self._shapes(results, terms=terms if program == "key_gradients" else 1)
        grid = blocks * s.chunks, 1, s.rows
        return self._run(program, getattr(triton_chunks, program), lambda _: grid, candidates, shapes, given)

    def _scan_tiles(self) -> list[Tiles]:
        s, width = self.sizes, _width(self.launch, self.sizes.chunk)
        options = {64: [(4, 3), (4, 2)], 32: [(4, 2), (8, 2)], 16: [(8, 1)]}[width]
        return [Tiles(warps, stages, VALUE=min(width, tile_side(s.value_dim))) for warps, stages in options]

    def _by_state(self, results: str, stretches: int | None = None) -> Any:
        s = self.sizes
        features = s.value_dim + (s.key_dim if s.delta_rule and "kept" in results else 0)
        return lambda tiles: (s.heads * -(-features // tiles["VALUE"]), stretches or self.stretches, s.rows)

    def _shapes(self, results: str, stretches: int = 1, terms: int = 1) -> dict[str, jax.ShapeDtypeStruct]:
        s = self.sizes
        by_chunk, by_stretch = (s.rows, s.heads, s.chunks), (stretches, s.rows, s.heads)
        like_inputs = {
            ("dq", "dk"): (s.rows, s.tokens, s.groups, s.key_dim),
            ("out", "u", "drhs"): (s.rows, s.tokens, s.heads, s.value_dim),
            ("scores", "inverse"): (*by_chunk, s.chunk, s.chunk),
            ("dproducts",): (s.rows, s.groups, s.chunks, s.chunk, s.chunk),
            ("states", "dstates"): (*by_chunk, s.value_dim, s.key_dim),
        }
        in_float32 = {
            ("decays",): (*by_chunk, VECTORS.value, s.chunk),
            ("dvectors",): (*by_chunk, terms, 1 + s.delta_rule, s.chunk),
            ("dlog_decay", "dbeta"): (s.rows, s.tokens, s.heads),
            ("added", "before"): (*by_stretch, s.value_dim, s.key_dim),
            ("kept",): (*by_stretch, s.key_dim, s.key_dim) if s.delta_rule else by_stretch,
        }
        known = {
            name: jax.ShapeDtypeStruct(shape, dtype)
            for table, dtype in ((like_inputs, self.dtype), (in_float32, jnp.float32))
            for names, shape in table.items()
            for name in names
        }
        return {name: known[name] for name in results.split()}

    def _run(
        self,
        name: str,
        program: Any,
        grid: Any,
        candidates: list[Tiles],
        results: dict[str, Any],
        given: dict[str, Any],
    ) -> list[Array]:
        absent: dict[str, Any] = dict.fromkeys(
            each for each in program.arg_names if each.islower() and each not in results
        )
        found = self.launch(
            f"recurrence_{name}", program, grid, candidates, results=results, S=self.sizes, **absent | given
        )
        return [found[each] for each in results]


def _width(launch: Launcher, chunk: int) -> int:
    """How many features a block sums over all turns of its loop.

    Hopper's and Blackwell's matrix instructions read their right operand from shared memory, if it has 64 rows. The
    others need that operand in registers, which leaves room for half as many features.
    """
    return 64 if chunk == 64 and launch.multiplies_from_shared else chunk // 2
