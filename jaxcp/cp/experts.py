"""Expert parallelism, as one device runs it inside `shard_map`: experts stay on their ranks, and tokens travel.

    for each round:
        all-gather a slice of every rank's tokens
        run this rank's experts on those that chose them
        reduce-scatter the results home

An all-to-all would move fewer bytes, but its sizes depend on the routing. It would have to drop tokens, or make the
device wait for the host. Here every shape is fixed, even if all tokens choose one expert.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.kernels.base import even_parts, pad_axis
from jaxcp.kernels.experts.interface import Choices, ExpertWeights, Products, RoutingWeights, Tokens


@dataclass(frozen=True)
class TravellingTokens:
    """`Products` for all the experts, from `own`, which is given only this rank's."""

    own: Products
    axes: tuple[str, ...]
    most: int  # tokens that a rank receives in a round

    def forward(self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights) -> Tokens:
        def one_round(tokens: tuple[Array, ...]) -> Tokens:
            return self._home(self.own.forward(*self._arrived(len(weights.up), *tokens), weights))

        return _joined(jax.lax.map(one_round, self._rounds(x, routing, choices)), x)

    def backward(
        self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights, dy: Tokens, frozen: bool
    ) -> tuple[Tokens, RoutingWeights, ExpertWeights | None]:
        def one_round(earlier: Any, tokens: tuple[Array, ...]) -> tuple[Any, Any]:
            *inputs, dy = tokens
            arrived = self._arrived(len(weights.up), *inputs)
            dx, drouting, dweights = self.own.backward(*arrived, weights, self._everyones(dy), frozen)
            drouting = jax.lax.all_to_all(drouting, self.axes, 0, 1, tiled=True)
            return jax.tree.map(jnp.add, earlier, dweights), (self._home(dx), drouting[:, : routing.shape[1]])

        zeros = None if frozen else jax.tree.map(lambda weight: jnp.zeros(weight.shape, jnp.float32), weights)
        dweights, (dx, drouting) = jax.lax.scan(one_round, zeros, self._rounds(x, routing, choices, dy))
        return _joined(dx, x), _joined(drouting, routing), dweights

    def _rounds(self, x: Tokens, routing: RoutingWeights, choices: Choices, *more: Tokens) -> tuple[Array, ...]:
        """Each with a first axis of rounds. Tokens that fill the last one choose no expert."""
        count, size = even_parts(len(x), max(self.most // jax.lax.axis_size(self.axes), 1))
        filled = (x, 0), (routing, 0), (choices, routing.shape[1]), *((each, 0) for each in more)
        return tuple(pad_axis(each, 0, count * size, fill).reshape(count, size, -1) for each, fill in filled)

    def _arrived(
        self, owned: int, x: Tokens, routing: RoutingWeights, choices: Choices
    ) -> tuple[Tokens, RoutingWeights, Choices]:
        """Every rank's tokens, with only the routing weights and choices of this rank's experts."""
        experts, choices = routing.shape[1], self._everyones(choices)
        routing = pad_axis(routing, 1, owned * jax.lax.axis_size(self.axes))
        here = choices - jax.lax.axis_index(self.axes) * owned
        here = jnp.where((here >= 0) & (here < owned) & (choices < experts), here, owned)
        return self._everyones(x), jax.lax.all_to_all(routing, self.axes, 1, 0, tiled=True), here

    def _everyones(self, x: Array) -> Array:
        return jax.lax.all_gather(x, self.axes, tiled=True)

    def _home(self, x: Tokens) -> Tokens:
        return jax.lax.psum_scatter(x.astype(jnp.float32), self.axes, tiled=True)


def _joined(rounds: Array, like: Array) -> Array:
    return rounds.reshape(-1, like.shape[1])[: len(like)]
