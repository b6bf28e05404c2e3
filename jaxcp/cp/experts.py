"""Expert parallelism, as one device runs it inside `shard_map`: experts stay on their ranks, and tokens travel.

A token joins the queue for each rank that has any of its experts, once. A round takes the next places of every queue:

    all-to-all of the tokens  →  this rank's experts  →  all-to-all of the results, which are added up at home

    round 0     out   work   home
    round 1           out    work   home
    round 2                  out    work   home

The planned rounds hold the queues of an even routing, with a margin. If a queue on any rank is longer, all ranks go on
in a loop until it is empty, so no token is dropped and memory doesn't depend on the routing. That loop makes the host
wait for the device once in each layer and pass, and once more for each turn.

`ragged_all_to_all` would send no empty places. But through NCCL it waits for the host at every call, its buffers must
still hold the worst case, and XLA lacks it on a CPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.kernels.base import aligned, even_parts, pad_axis
from jaxcp.kernels.experts.interface import Choices, ExpertWeights, Gradients, Products, RoutingWeights, Tokens

OVERFLOW = "experts_overflow"  # names the loop in a compiled program
_MARGIN = 1.25  # for ranks whose experts are more popular than the rest
_NEARLY_ALL = 0.8  # of the tokens. To send fewer than all would then save too little to be worth a wait for the host

_Parcels = tuple[Array, ...]  # each has a row for each place of a round, rank after rank
_Work = Callable[[_Parcels, Any], tuple[_Parcels, Any]]  # (arrivals, the weights' gradients) to (results, the same)


class Rounds(NamedTuple):
    planned: int
    size: int  # the places of each queue that a planned round takes
    overflow: int  # and that a turn of the loop takes; 0 if the planned rounds have room for all tokens


def plan_rounds(tokens: int, top_k: int, experts: int, ranks: int, most: int) -> Rounds:
    """A rank receives at most `most` tokens in a round. The margin is widened by three standard deviations."""
    elsewhere = math.comb(experts - -(-experts // ranks), top_k) / math.comb(experts, top_k)
    expected = tokens * (1 - elsewhere)
    places = math.ceil(_MARGIN * expected + 3 * math.sqrt(expected * elsewhere))
    count, size = even_parts(tokens if places > _NEARLY_ALL * tokens else places, max(most // ranks, 1))
    return Rounds(count, size, min(size, -(-places // 4)) if count * size < tokens else 0)


@dataclass(frozen=True)
class TravellingTokens:
    """`Products` for all the experts, from `own`, which has only this rank's. Results travel in the type of `x`."""

    own: Products
    axes: tuple[str, ...]
    rounds: Rounds

    def forward(self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights) -> Tokens:
        def work(arrived: _Parcels, _: None) -> tuple[_Parcels, None]:
            its_routing, its_choices, its_x = arrived
            return (self.own.forward(its_x, its_routing, its_choices, weights).astype(x.dtype),), None

        queues = _Queues(self.axes, self.rounds, len(weights.up), routing, choices)
        (y,), _ = self._travel(queues, [x], work, (jnp.zeros(x.shape, jnp.float32),), None)
        return y

    def backward(
        self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights, dy: Tokens, frozen: bool,
        into: ExpertWeights | None = None,
    ) -> Gradients:  # fmt: skip
        def work(arrived: _Parcels, sums: ExpertWeights | None) -> tuple[_Parcels, ExpertWeights | None]:
            its_routing, its_choices, its_x, its_dy = arrived
            dx, drouting, sums = self.own.backward(its_x, its_routing, its_choices, weights, its_dy, frozen, sums)
            return (dx.astype(x.dtype), drouting), sums

        queues = _Queues(self.axes, self.rounds, len(weights.up), routing, choices)
        zeros = jnp.zeros(x.shape, jnp.float32), jnp.zeros(queues.routing.shape, jnp.float32)
        (dx, drouting), dweights = self._travel(queues, [x, dy], work, zeros, into)
        return dx, drouting.reshape(len(x), -1)[:, : routing.shape[1]], dweights

    def _travel(
        self, queues: "_Queues", by_token: Sequence[Tokens], work: _Work, totals: _Parcels, sums: Any
    ) -> tuple[_Parcels, Any]:
        """While a round is worked on, the next is on its way out and the last on its way home."""
        count, size, overflow = self.rounds

        def send(first: Array | int, size: int) -> _Parcels:
            return _exchange(queues.parcels(by_token, first, size), self.axes)

        def bring_home(results: _Parcels, first: Array | int, totals: _Parcels) -> _Parcels:
            return queues.add(_exchange(results, self.axes), first, totals)

        def middle(number: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            arrived, earlier, totals, sums = state
            both = _exchange((*earlier, *queues.parcels(by_token, (number + 1) * size, size)), self.axes)
            results, sums = work(arrived, sums)
            return both[len(earlier) :], results, queues.add(both[: len(earlier)], (number - 1) * size, totals), sums

        def one_more(state: tuple[Any, ...]) -> tuple[Any, ...]:
            first, totals, sums = state
            results, sums = work(send(first, overflow), sums)
            return first + overflow, bring_home(results, first, totals), sums

        results, sums = work(send(0, size), sums)
        if count > 1:
            state = send(size, size), results, totals, sums
            arrived, results, totals, sums = jax.lax.fori_loop(1, count - 1, middle, state) if count > 2 else state
            totals = bring_home(results, (count - 2) * size, totals)
            results, sums = work(arrived, sums)
        totals = bring_home(results, (count - 1) * size, totals)
        if overflow:
            longest = jax.lax.pmax(queues.longest, self.axes)
            with jax.named_scope(OVERFLOW):
                _, totals, sums = jax.lax.while_loop(lambda it: it[0] < longest, one_more, (count * size, totals, sums))
        return totals, sums


class _Queues:
    """This rank's tokens, lined up in their order for each rank. A number past the last token or place means none."""

    def __init__(
        self, axes: tuple[str, ...], rounds: Rounds, owned: int, routing: RoutingWeights, choices: Choices
    ) -> None:
        (tokens, experts), ranks = routing.shape, jax.lax.axis_size(axes)
        length = max(tokens + rounds.overflow, rounds.planned * rounds.size)
        self.owned, self.ranks = owned, ranks
        self.routing = pad_axis(routing, 1, ranks * owned).reshape(tokens, ranks, owned)
        self.choices = jnp.where(choices < experts, choices, ranks * owned)

        self.rank: Choices = self.choices // owned
        matches = self.rank[:, :, None] == jnp.arange(ranks)[None, None]
        so_far = jnp.cumsum(matches.any(1), axis=0, dtype=jnp.int32)
        self.longest = so_far[-1].max()
        self.place_by_rank: Int[Array, "tokens ranks"] = jnp.where(matches.any(1), so_far - 1, length)
        # Of a token's choices on one rank, the first stands for all.
        repeated = jnp.tril(self.rank[:, :, None] == self.rank[:, None], -1).any(2)
        self.place: Choices = jnp.where(matches & ~repeated[..., None], self.place_by_rank[:, None], length).min(2)
        token = jnp.broadcast_to(jnp.arange(tokens)[:, None], choices.shape)
        self.token = jnp.full((ranks, length), tokens).at[self.rank, self.place].set(token, mode="drop")

    def parcels(self, by_token: Sequence[Tokens], first: Array | int, size: int) -> _Parcels:
        """For each place, the routing weights and choices among that rank's experts, and a row of each `by_token`."""
        token, rank = jax.lax.dynamic_slice_in_dim(self.token, first, size, axis=1), jnp.arange(self.ranks)[:, None]
        routing = _take(self.routing.reshape(-1, self.owned), token * self.ranks + rank)
        there = _take(self.choices, token, self.ranks * self.owned) - rank[..., None] * self.owned
        choices = jnp.where((there >= 0) & (there < self.owned), there, self.owned)
        parcels = routing, choices, *(_take(each, token) for each in by_token)
        return tuple(each.reshape(token.size, -1) for each in parcels)

    def add(self, results: _Parcels, first: Array | int, totals: _Parcels) -> _Parcels:
        """Each token fetches its results, since adding them to it from several ranks at once would take atomics."""
        (rows, *drouting), size = results, len(results[0]) // self.ranks

        def row_of(rank: Array, place: Array) -> Array:
            return jnp.where((first <= place) & (place < first + size), rank * size + place - first, len(rows))

        total = sum((_take(rows, at).astype(jnp.float32) for at in row_of(self.rank, self.place).T), totals[0])
        if not drouting:
            return (total,)
        return total, totals[1] + _take(drouting[0], row_of(jnp.arange(self.ranks)[None], self.place_by_rank))


def _exchange(parcels: Sequence[Array], axes: tuple[str, ...]) -> _Parcels:
    """They travel side by side as one array of words, since XLA keeps only one all-to-all in flight."""
    word = jnp.dtype(f"uint{8 * min(each.dtype.itemsize for each in parcels)}")
    # The widest go first, so that their rows stay aligned.
    order = sorted(range(len(parcels)), key=lambda number: -parcels[number].size)
    packed = jnp.concatenate([parcels[number].view(word) for number in order], axis=1)
    packed = jax.lax.all_to_all(aligned(packed), axes, 0, 0, tiled=True)
    arrived, start = list(parcels), 0
    for number in order:
        end = start + parcels[number].shape[1] * parcels[number].dtype.itemsize // word.itemsize
        arrived[number], start = packed[:, start:end].view(parcels[number].dtype), end
    return tuple(arrived)


def _take(x: Float[Array, "rows columns"], at: Array, fill: int = 0) -> Array:
    """`fill` for a row past the last. JAX's own mode for that costs a launch."""
    return jnp.where(at[..., None] < len(x), x.at[at].get(mode="clip", wrap_negative_indices=False), fill)
