"""Grouped matrix products for one device's tokens: no token is dropped, and none meets an expert that it didn't choose.

    sort the choices by expert
    for each expert:
        for each tile of its tokens:      large tiles first, then small ones for the rest
            gather → up → activation → down → add to the tokens' sums

The inner loops' lengths come from the routing. Nothing is kept for the backward pass, which repeats the first product.
`jax.lax.ragged_dot` would be shorter, but on a CPU it costs as much as running every expert on every token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.kernels.base import contract, pad_axis
from jaxcp.kernels.experts.interface import Choices, ExpertWeights, Gradients, Products, RoutingWeights, Tokens

T = TypeVar("T")


@dataclass(frozen=True)
class XlaExperts:
    name: ClassVar[str] = "xla"
    platform: str = "cpu"

    def products(self, activation: Callable[..., Array], tokens_per_expert: int) -> Products:
        """Large tiles use the weights well, and a small last one wastes little. A GPU pays for every launch."""
        large, small = (512, 128) if self.platform == "cpu" else (4096, 512)
        tiles = (large, small) if tokens_per_expert >= large // 2 else (min(small, max(2 * tokens_per_expert, 8)),)
        return GroupedProducts(activation, tiles)


@dataclass(frozen=True)
class GroupedProducts:
    activation: Callable[..., Array]
    tiles: tuple[int, ...]  # their sizes, from the largest down

    def forward(self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights) -> Tokens:
        tokens, bounds = self._sort(choices, len(weights.up))

        def one_expert(y: Tokens, own: tuple[ExpertWeights, Array, Array]) -> tuple[Tokens, None]:
            expert, route_weight, bounds = own

            def one_tile(at: Array, y: Tokens) -> Tokens:
                inner = self._inner(expert, _up(_take(x, at), expert), _take(route_weight, at)).astype(x.dtype)
                return _add(y, at, _Matrix(expert.down, expert.down_a, expert.down_b).forward(inner))

            return self._walk(tokens, bounds, len(x), one_tile, y), None

        return jax.lax.scan(one_expert, jnp.zeros(x.shape), (weights, routing.T, bounds))[0]

    def backward(
        self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights, dy: Tokens, frozen: bool,
        into: ExpertWeights | None = None,
    ) -> Gradients:  # fmt: skip
        tokens, bounds = self._sort(choices, len(weights.up))

        def one_expert(dx: Tokens, own: tuple[ExpertWeights, Array, Array]) -> tuple[Tokens, Any]:
            expert, route_weight, bounds = own

            def one_tile(
                at: Array, sums: tuple[Tokens, Array, ExpertWeights | None]
            ) -> tuple[Tokens, Array, ExpertWeights | None]:
                (dx, droute, dexpert), rows, dout = sums, _take(x, at), _take(dy, at)
                inner, pullback = jax.vjp(partial(self._inner, expert), _up(rows, expert), _take(route_weight, at))
                up, down = _up_matrix(expert), _Matrix(expert.down, expert.down_a, expert.down_b)
                dinner, ddown = down.backward(inner.astype(x.dtype), dout)
                dwide, of_tile = pullback(dinner)
                drows, dup = up.backward(rows, dwide.astype(x.dtype))
                more = ExpertWeights(dup.weight, dwide.sum(0), ddown.weight, dup.a, dup.b, ddown.a, ddown.b)
                if dexpert is not None:  # XLA leaves out the gradients that aren't asked for
                    pairs = zip(dexpert, more, strict=True)
                    dexpert = ExpertWeights(
                        *(None if old is None else old + new.reshape(old.shape) for old, new in pairs)
                    )
                return _add(dx, at, drows), _add(droute, at, of_tile), dexpert

            nothing = jax.tree.map(lambda weight: jnp.zeros(weight.shape), expert.trained(frozen))
            dx, droute, dexpert = self._walk(tokens, bounds, len(x), one_tile, (dx, jnp.zeros(len(x)), nothing))
            return dx, (droute, dexpert)

        dx, (drouting, dweights) = jax.lax.scan(one_expert, jnp.zeros(x.shape), (weights, routing.T, bounds))
        return dx, drouting.T, dweights if into is None else jax.tree.map(jnp.add, into, dweights)

    def _inner(self, expert: ExpertWeights, wide: Array, route_weight: Float[Array, " tile"]) -> Array:
        return self.activation(*jnp.split(wide, len(expert.up), axis=1)) * route_weight[:, None]

    def _sort(self, choices: Choices, experts: int) -> tuple[Int[Array, " choices"], Int[Array, "experts 2"]]:
        """The tokens, expert after expert, and where each expert's start and end."""
        chosen, tokens = jax.lax.sort_key_val(choices.ravel(), jnp.arange(choices.size) // choices.shape[1])
        borders = jnp.searchsorted(chosen, jnp.arange(experts + 1))
        return pad_axis(tokens, 0, choices.size + self.tiles[0]), jnp.stack([borders[:-1], borders[1:]], 1)

    def _walk(self, tokens: Array, bounds: Array, nowhere: int, step: Callable[[Array, T], T], sums: T) -> T:
        first, end = bounds
        for size in self.tiles:

            def one_tile(number: Array, sums: T, first: Array = first, size: int = size) -> T:
                start = first + number * size
                at = jax.lax.dynamic_slice_in_dim(tokens, start, size)
                return step(jnp.where(start + jnp.arange(size) < end, at, nowhere), sums)

            count = (end - first + (size - 1) * (size == self.tiles[-1])) // size
            sums, first = jax.lax.fori_loop(0, count, one_tile, sums), first + count * size
        return sums


class _Matrix(NamedTuple):
    """[out, in], with any adapter."""

    weight: Array
    a: Any
    b: Any

    def forward(self, x: Array) -> Array:
        y = contract("ti,oi->to", x, self.weight)
        return y if self.a is None else y + contract("tr,or->to", self._narrow(x), self.b)

    def backward(self, x: Array, dy: Array) -> tuple[Array, "_Matrix"]:
        dx, dweight = contract("to,oi->ti", dy, self.weight), contract("to,ti->oi", dy, x)
        if self.a is None:
            return dx, _Matrix(dweight, None, None)
        dnarrow = contract("to,or->tr", dy, self.b).astype(x.dtype)
        da, db = contract("tr,ti->ri", dnarrow, x), contract("to,tr->or", dy, self._narrow(x))
        return dx + contract("tr,ri->ti", dnarrow, self.a), _Matrix(dweight, da, db)

    def _narrow(self, x: Array) -> Array:
        return contract("ti,ri->tr", x, self.a).astype(x.dtype)


def _up_matrix(expert: ExpertWeights) -> _Matrix:
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), _Matrix(expert.up, expert.up_a, expert.up_b))


def _up(rows: Array, expert: ExpertWeights) -> Float[Array, "tile inputs*inner"]:
    wide = _up_matrix(expert).forward(rows)
    return wide if expert.up_bias is None else wide + expert.up_bias.reshape(1, -1).astype(jnp.float32)


def _take(x: Array, at: Array) -> Array:
    return x.at[at].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _add(x: Array, at: Array, more: Array) -> Array:
    return x.at[at].add(more, mode="drop", wrap_negative_indices=False)
