"""Dense attention on a GPU: the tiles that the programs of `triton_programs` may take, and their launches."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.kernels.attention import interface, triton_decoding
from jaxcp.kernels.attention import triton_programs as programs
from jaxcp.kernels.attention.interface import (
    NO_SUMS,
    Gradients,
    Keys,
    OneHead,
    Partial,
    PerQuery,
    Problem,
    Queries,
    Sums,
)
from jaxcp.kernels.attention.mask import Mask, Ranges, all_ranges, query_plan
from jaxcp.kernels.attention.triton_programs import Sizes
from jaxcp.kernels.base import aligned, pad_to_multiple
from jaxcp.kernels.gpu.language import LOG2_E, tile_side
from jaxcp.kernels.gpu.launcher import Launcher, Tiles

MOST_FEATURES = 512

# By a program and its widest head: (owned tokens, streamed tokens, features, depth, warps, stages), and the generations
# of GPU on which no loop then spills registers. 8 is Ampere, and whatever else has its instructions; 10 is Blackwell.
_ALL = (8, 9, 10)
_IN_SLICES = (64, 32, 128, 64, 4, 2), _ALL
_NARROW = [((128, 64, 128, 128, 8, 3), (9, 10)), ((128, 32, 128, 128, 8, 3), _ALL), ((64, 32, 128, 128, 4, 2), _ALL)]
_MIDDLE = [((128, 32, 256, 256, 8, 2), (9,)), ((64, 32, 128, 256, 4, 2), (9, 10)), _IN_SLICES]
_WIDE = [((128, 32, 256, 64, 8, 3), (9,)), _IN_SLICES]
_BACKWARD = {128: _NARROW, 256: _MIDDLE, 512: _WIDE}
_FORWARD = {
    128: [((128, 128, 128, 128, 8, 3), (9,)), ((128, 64, 128, 128, 8, 3), _ALL), ((64, 32, 128, 128, 4, 2), _ALL)],
    256: [((128, 64, 256, 256, 8, 2), (9,)), ((128, 32, 128, 256, 8, 2), (9, 10)), _IN_SLICES],
    512: _WIDE,
}
_FOR_FLOAT32 = [((64, 16, 64, 32, 4, 1), _ALL)]  # each of its products takes six


@dataclass(frozen=True)
class TritonKernel(interface.Kernel):
    name = "triton"
    tile = programs.LARGEST_TILE.value
    launch: Launcher

    def unsupported_reason(self, problem: Problem) -> str | None:
        if (dim := max(problem.key_dim, problem.value_dim)) > MOST_FEATURES:
            return f"takes heads of up to {MOST_FEATURES} features, and these have {dim}"
        if problem.dtype not in ("bfloat16", "float16", "float32"):
            return f"does not take {problem.dtype}"
        return None

    def forward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float,
        *, window: int | None = None, into: Partial | None = None, rounded: bool = False,
    ) -> Partial:  # fmt: skip
        call, like = self._call(q, k, v, mask, scale), jax.ShapeDtypeStruct
        out, lse = like((*q.shape[:3], v.shape[3]), q.dtype if rounded else jnp.float32), like(q.shape[:3], jnp.float32)
        found = call("forward", {"out": into[0] if into else out}, {"lse": lse}, lse_before=into and into[1])
        return found["out"], found["lse"]

    def backward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery,
        *, window: int | None = None, into: Sums = NO_SUMS, rounded: bool = False,
    ) -> Gradients:  # fmt: skip
        stats = pad_to_multiple(jnp.stack([lse.mT * LOG2_E.value, delta.mT], axis=2), -1, self.tile)
        call = partial(self._call(q, k, v, mask, scale), dout=aligned(dout), stats=stats)
        dq, dk, dv = (
            jax.ShapeDtypeStruct(x.shape, q.dtype if rounded and number == 0 else jnp.float32) if old is None else old
            for number, (x, old) in enumerate(zip((q, k, v), into, strict=True))
        )
        found = call("query_gradient", {"dq": dq})
        # The registers hold both results only of narrow heads.
        if _head_side(q, v) * q.dtype.itemsize <= 256 and (into[1] is None) == (into[2] is None):
            found |= call("key_gradients", {"dk": dk, "dv": dv})
        else:
            found |= call("key_gradients", {"dk": dk}, dv=None) | call("key_gradients", {"dv": dv}, dk=None)
        return found["dq"], found["dk"], found["dv"]

    def decode(self, q: OneHead, k: OneHead, v: OneHead, seen: Ranges, scale: float) -> tuple[OneHead, Array]:
        return triton_decoding.decode(self.launch, q, k, v, seen, scale)

    def _call(self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float) -> Any:
        """A function that launches a program on these. A sum is an array to add to, or the shape of a new one."""
        q, k, v = map(aligned, (q, k, v))
        bounds = jnp.stack([jnp.stack(ranges, axis=1) for ranges in all_ranges(mask)], axis=1)
        bounds = pad_to_multiple(bounds, -1, self.tile)  # the queries that are added have empty ranges
        (*_, heads, key), (*_, kv_heads, value), tma = q.shape, v.shape, self.launch.capability >= 90
        sizes = Sizes(heads, kv_heads, key, value, tile_side(key), tile_side(value), bounds.shape[1], tma)

        def call(program: str, sums: dict[str, Any], results: dict[str, Any] | None = None, **more: Any) -> Any:
            batch, tokens, heads, _ = next(iter(sums.values())).shape
            width, adding = max(x.shape[3] for x in sums.values()), all(isinstance(x, jax.Array) for x in sums.values())
            shapes = {name: jax.eval_shape(aligned, x) for name, x in sums.items() if not adding}

            def grid(tiles: Tiles) -> tuple[int, ...]:
                return -(-tokens // tiles["OWNED"]), heads * -(-width // tiles["FEATURES"]), batch

            def plans(tiles: Tiles) -> Array:
                ranges = Ranges(bounds[:, :, 0], bounds[:, :, 1])
                return query_plan(ranges, tiles["STREAMED"], tiles["OWNED"], grid(tiles)[0])

            candidates = self._candidates(program, q, v, width, sizes.ranges)
            found = self.launch(
                f"attention_{program}", getattr(programs, program), grid, candidates,
                results=shapes | (results or {}), updated={name: aligned(x) for name, x in sums.items() if adding},
                q=q, k=k, v=v, bounds=bounds, queries=q.shape[1], keys=k.shape[1], SCALE=scale, S=sizes, ADD=adding,
                flops=2 * q.size * k.shape[1], **more, **({"plans": plans} if program == "key_gradients" else {}),
            )  # fmt: skip
            return found | {name: found[name][..., : x.shape[3]] for name, x in sums.items()}

        return call

    def _candidates(self, program: str, q: Queries, v: Keys, width: int, ranges: int) -> list[Tiles]:
        side = _head_side(q, v)
        generation = min(self.launch.capability // 10, 10) if self.launch.multiplies_from_shared else 8
        in_float32 = q.dtype == jnp.float32 and not self.launch.interpret  # which is slow in small tiles
        table = _FOR_FLOAT32 if in_float32 else (_FORWARD if program == "forward" else _BACKWARD)[max(side, 128)]
        if program == "key_gradients" and ranges > 1 and generation == 9 and table is _NARROW:
            table = table[1:]  # the first leaves no registers for the loop over the ranges
        return [
            Tiles(warps, stages, OWNED=owned, STREAMED=streamed, FEATURES=min(features, tile_side(width)), DEPTH=depth)
            for (owned, streamed, features, depth, warps, stages), generations in table
            if generation in generations
        ]


def _head_side(q: Queries, v: Keys) -> int:
    return tile_side(max(q.shape[3], v.shape[3]))
