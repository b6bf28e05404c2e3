"""Experts on a GPU: the tiles that the programs of `triton_programs` and `triton_routes` may take, and their launches.

    forward     x ─ activate → inner ─ product → one output for each choice ─ sum → y
    backward    dy ─ product → dinner ─ activation_gradient → dwide ─ product → one for each choice ─ sum → dx
                the gradients of the weights, from (dwide, x) and from (dy, inner)

An adapter's first half is a product of its own, whose result is `narrow`. The second is added within the main product.

The grids have room for any routing, and only the programs read how many rows an expert has, so the host never waits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array
from triton import cdiv

from jaxcp.kernels.base import aligned, even_parts, pad_axis
from jaxcp.kernels.experts import triton_programs as programs
from jaxcp.kernels.experts import triton_routes as routes
from jaxcp.kernels.experts.interface import (
    Activation,
    Choices,
    ExpertWeights,
    Gradients,
    Products,
    RoutingWeights,
    Tokens,
)
from jaxcp.kernels.gpu.language import tile_side
from jaxcp.kernels.gpu.launcher import Launcher, Tiles

# (rows, columns, depth, warps, stages), by the bytes of a number. An activation's inputs share the columns.
_CANDIDATES = {
    2: [(128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (128, 128, 64, 4, 3), (64, 128, 32, 4, 3)],
    4: [(128, 64, 32, 8, 3), (64, 64, 16, 4, 2)],
}
_CANDIDATES_IN_REGISTERS = {
    2: [(128, 128, 32, 8, 4), (128, 128, 32, 8, 3), (64, 64, 32, 4, 3)],
    4: [(64, 64, 16, 4, 2)],
}


@dataclass(frozen=True)
class TritonExperts:
    name: ClassVar[str] = "triton"
    launch: Launcher
    workspace: int = 2**31  # bytes of intermediate results; tokens that need more are taken in chunks
    activation: Activation = field(default_factory=Activation)  # `products` sets it

    @property
    def in_small_pieces(self) -> "TritonExperts":
        return replace(self, workspace=2**22)

    def products(self, activation: Activation, tokens_per_expert: int) -> Products:
        """The tiles don't depend on the number of tokens, so a small check runs the programs of a large step."""
        return replace(self, activation=activation)

    def forward(self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights) -> Tokens:
        def one_chunk(_: None, chunk: tuple[Array, ...]) -> tuple[None, Tokens]:
            return None, _Chunk(self, padded, *chunk).forward()

        padded, most = _aligned_weights(weights), self._most_tokens(weights, choices, trained=False)
        _, y = _in_chunks(one_chunk, None, most, choices, routing, aligned(x))
        return y[:, : x.shape[1]]

    def backward(
        self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights, dy: Tokens, frozen: bool,
        into: ExpertWeights | None = None,
    ) -> Gradients:  # fmt: skip
        def one_chunk(sums: ExpertWeights | None, chunk: tuple[Array, ...]) -> tuple[Any, Any]:
            dx, drouting, sums = _Chunk(self, padded, *chunk[:3]).backward(chunk[3], frozen, sums)
            return sums, (dx, drouting)

        padded, sums = _aligned_weights(weights), into and _aligned_weights(into)
        most = self._most_tokens(weights, choices, trained=weights.trained(frozen) is not None)
        if sums is None and len(x) > most:
            sums = jax.tree.map(lambda weight: jnp.zeros(weight.shape, jnp.float32), padded.trained(frozen))
        sums, (dx, drouting) = _in_chunks(one_chunk, sums, most, choices, routing, aligned(x), aligned(dy))
        dweights = sums and jax.tree.map(
            lambda one, like: jax.lax.slice(one, [0] * one.ndim, like.shape), sums, weights.trained(frozen)
        )
        return dx[:, : x.shape[1]], drouting, dweights

    def _most_tokens(self, weights: ExpertWeights, choices: Choices, trained: bool) -> int:
        """The backward pass holds the most: `dwide`, `inner` if it is asked for, and `dinner` or the parts of `dx`."""
        _, inputs, inner, width = weights.up.shape
        per_token = choices.shape[1] * ((inputs + trained) * inner + max(inner, width)) * weights.up.dtype.itemsize
        return max(self.workspace // per_token, 1)


def _in_chunks(
    step: Callable[..., Any], sums: Any, most: int, choices: Choices, routing: RoutingWeights, *more: Tokens
) -> tuple[Any, Any]:
    """A scan over equal chunks of the tokens. Those that fill the last one choose no expert."""
    count, size = even_parts(len(choices), most)
    if count == 1:
        return step(sums, (choices, routing, *more))
    filled = (choices, routing.shape[1]), *((x, 0) for x in (routing, *more))
    chunks = tuple(pad_axis(x, 0, count * size, fill).reshape(count, size, -1) for x, fill in filled)
    sums, results = jax.lax.scan(step, sums, chunks)
    return sums, jax.tree.map(lambda x: x.reshape(count * size, -1)[: len(choices)], results)


class _Chunk:
    """The launches for tokens that are taken at once."""

    def __init__(
        self, kernel: TritonExperts, weights: ExpertWeights, choices: Choices, routing: RoutingWeights, x: Tokens
    ) -> None:
        self.launch, self.activation = kernel.launch, kernel.activation
        self.weights, self.choices, self.routing, self.x = weights, choices, routing, x
        (experts, inputs, inner, width), top_k = weights.up.shape, choices.shape[1]
        strips = cdiv(inner, programs.STRIP.value)
        self.sizes = programs.Sizes(experts, inputs, inner, width, top_k, strips, tile_side(experts), tile_side(strips))
        tiles = choices.size // routes.TILE.value + experts
        self.rows = tiles * routes.TILE.value
        shapes = {"of_row": (self.rows,), "of_tile": (tiles,), "spans": (experts, 2)}
        self.routes: dict[str, Any] = self.launch(
            "experts_route", routes.route, lambda _: (experts,), [Tiles(16, 1, STREAMED=4096)],
            results={name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()},
            choices=choices, count=choices.size, tiles=tiles,
        )  # fmt: skip
        self.spans = self.routes.pop("spans")

    def forward(self) -> Tokens:
        weights, narrow = self.weights, self._narrow("up_a", self.x, self.weights.up_a, gather=True, transpose=True)
        inner = self._activation("activate", {"inner": self._by_row(self.sizes.inner)}, narrow)["inner"]
        adapter = self._narrow("down_a", inner, weights.down_a, transpose=True), weights.down_b
        parts = self._product("down", inner, weights.down, adapter, scatter=True, transpose=True)
        return self._sum("sum", parts, {}, drouting_parts=None, drouting=None)["out"]

    def backward(self, dy: Tokens, frozen: bool, sums: ExpertWeights | None) -> Gradients:
        """The weights' gradients are added to `sums` in place."""
        sizes, weights, sums = self.sizes, self.weights, sums or ExpertWeights(None, None, None)
        up, up_b = jax.tree.map(lambda x: x.reshape(sizes.experts, -1, x.shape[-1]), (weights.up, weights.up_b))
        ddown = self._narrow("down_b_back", dy, weights.down_b, gather=True)
        dinner = self._product("inner_gradient", dy, weights.down, (ddown, weights.down_a), gather=True)
        results = {
            "dwide": self._by_row(sizes.inputs * sizes.inner),
            "drouting_parts": _float32(self.choices.size, sizes.strips),
        }
        narrow = self._narrow("up_a", self.x, weights.up_a, gather=True, transpose=True)
        if frozen and ddown is None:
            found = self._activation("activation_gradient", results, narrow, dinner=dinner, inner=None)
        else:
            found = self._activation("activation_gradient", results | {"inner": _like(dinner)}, narrow, dinner=dinner)
        dwide, inner = found["dwide"], found.get("inner")
        dup = self._narrow("up_b_back", dwide, up_b)
        parts = self._product("input_gradient", dwide, up, (dup, weights.up_a), scatter=True)
        drouting = {"drouting": _float32(*self.routing.shape)}
        by_token = self._sum("sum_gradients", parts, drouting, drouting_parts=found["drouting_parts"])
        if (trained := weights.trained(frozen)) is None:
            return by_token["out"], by_token["drouting"], None
        factors = {  # each gradient is the first, transposed, times the second
            "up": (dwide, self.x),
            "down": (dy, inner),
            "up_a": (dup, self.x),
            "up_b": (dwide, narrow),
            "down_a": (ddown, inner),
            "down_b": (dy, self._narrow("down_a", inner, weights.down_a, transpose=True)),
        }
        dweights = {
            name: self._weight_gradient(f"{name}_gradient", like, getattr(sums, name), a, b, a is dy, b is self.x)
            for name, (a, b) in factors.items()
            if (like := getattr(trained, name)) is not None
        }
        dbias = None if trained.up_bias is None else self._bias_gradient(sums.up_bias, dwide)
        return by_token["out"], by_token["drouting"], trained._replace(up_bias=dbias, **dweights)

    def _activation(self, program: str, results: dict[str, Any], narrow: Any, **more: Any) -> dict[str, Array]:
        sizes, weights = self.sizes, self.weights
        return self.launch(
            f"experts_{program}", getattr(programs, program), self._grid(sizes.inner),
            self._candidates(sizes.inner, sizes.width, sizes.inputs), results=results, **self.routes, x=self.x,
            routing=self.routing, up=weights.up, up_bias=weights.up_bias, narrow=narrow, up_b=weights.up_b, S=sizes,
            F=self.activation, RANK=_rank(narrow), **more,
        )  # fmt: skip

    def _narrow(self, name: str, a: Any, half: Array | None, **ways: bool) -> Array | None:
        return None if half is None else self._product(name, a, half, (None, None), **ways)

    def _product(
        self, name: str, a: Array, weight: Array, adapter: tuple[Any, Any], gather: bool = False, scatter: bool = False,
        transpose: bool = False,
    ) -> Array:  # fmt: skip
        inputs, outputs, (narrow, half) = a.shape[1], weight.shape[1 if transpose else 2], adapter
        out = jax.ShapeDtypeStruct((self.choices.size, outputs), a.dtype) if scatter else self._by_row(outputs)
        return self.launch(
            f"experts_{name}", programs.product, self._grid(outputs), self._candidates(outputs, inputs),
            results={"out": out}, **self.routes, a=a, weight=weight, narrow=narrow, half=half, TOP_K=self.sizes.top_k,
            INPUTS=inputs, OUTPUTS=outputs, RANK=_rank(narrow), GATHER=gather, SCATTER=scatter, TRANSPOSE=transpose,
        )["out"]  # fmt: skip

    def _weight_gradient(
        self, name: str, like: Array, old: Array | None, a: Any, b: Any, gather_a: bool, gather_b: bool
    ) -> Array:
        def grid(tiles: Tiles) -> tuple[int, ...]:
            return cdiv(b.shape[1], tiles["COLUMNS"]), cdiv(a.shape[1], tiles["ROWS"]), len(like)

        candidates = self._candidates(b.shape[1], self.rows)
        if gather_a or gather_b:  # it loads the tokens' numbers and then the tokens, and each gets half of the stages
            candidates = [Tiles(it.warps, 2 * it.stages - 1, **it.sizes) for it in candidates]
        out: Any = {"results": {"out": _float32(*like.shape)}} if old is None else {"updated": {"out": old}}
        return self.launch(
            f"experts_{name}", programs.weight_gradient, grid, candidates, **out, of_row=self.routes["of_row"],
            spans=self.spans, a=a, b=b, TOP_K=self.sizes.top_k, A=a.shape[1], B=b.shape[1], GATHER_A=gather_a,
            GATHER_B=gather_b, ADD=old is not None,
        )["out"]  # fmt: skip

    def _bias_gradient(self, old: Array | None, dwide: Array) -> Array:
        experts, wide = self.sizes.experts, dwide.shape[1]
        found = self.launch(
            "experts_bias_gradient", programs.bias_gradient, lambda tiles: (cdiv(wide, tiles["COLUMNS"]), experts),
            [Tiles(4, 1, COLUMNS=128, DEPTH=64)], results={"out": _float32(*self.weights.up_bias.shape)},
            spans=self.spans, dwide=dwide, WIDE=wide,
        )["out"]  # fmt: skip
        return found if old is None else old + found

    def _sum(self, name: str, parts: Array, results: dict[str, Any], **more: Any) -> dict[str, Array]:
        tokens, width = self.x.shape
        columns = min(tile_side(width), 256)
        rows = min(4096 // columns, 64)
        return self.launch(
            f"experts_{name}", routes.sum_choices, lambda _: (cdiv(tokens, rows), cdiv(width, columns)),
            [Tiles(8, 1, ROWS=rows, COLUMNS=columns)], results={"out": _like(self.x), **results}, choices=self.choices,
            parts=parts, tokens=tokens, S=self.sizes, **more,
        )  # fmt: skip

    def _candidates(self, outputs: int, inputs: int, matrices: int = 1) -> list[Tiles]:
        """Those whose pipelines fit the shared memory, and no wider or deeper than small matrices need."""
        itemsize, widest = self.x.dtype.itemsize, max(tile_side(outputs), programs.STRIP.value)
        table = _CANDIDATES if self.launch.multiplies_from_shared else _CANDIDATES_IN_REGISTERS
        return [
            Tiles(
                warps, stages, ROWS=rows, COLUMNS=min(columns // matrices, widest), DEPTH=min(depth, tile_side(inputs))
            )
            for rows, columns, depth, warps, stages in table[itemsize]
            if (rows + columns) * depth * stages * itemsize < self.launch.shared_kib * 1024
        ]

    def _grid(self, columns: int) -> Callable[[Tiles], tuple[int, ...]]:
        return lambda tiles: (self.rows // tiles["ROWS"] * cdiv(columns, tiles["COLUMNS"]),)

    def _by_row(self, columns: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.rows, columns), self.x.dtype)


def _aligned_weights(weights: ExpertWeights) -> ExpertWeights:
    """Every axis but the experts' and the activation's inputs'."""

    def padded(x: Array | None, *axes: int) -> Array | None:
        return None if x is None else reduce(aligned, axes, x)

    return ExpertWeights(*(padded(x, -1) if x is weights.up_bias else padded(x, -2, -1) for x in weights))


def _rank(narrow: Array | None) -> int:
    return 0 if narrow is None else narrow.shape[1]


def _float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
