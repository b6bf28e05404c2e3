"""Loops over stacked layers, with their own backward pass, so that `fsdp` can gather weights one layer ahead.

    forward     work       layer 0          │ layer 1          │ …
                in flight  weights of 1     │ weights of 2     │

The backward pass does the same from the last layer down. JAX's own gradient of a scan would keep every layer's gathered
weights. Several loops can also go through parts of one stack here, with no copy of the weights or their gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxcp.models.decoder_layer import Carry
from jaxcp.models.row import RowContext
from jaxcp.models.weights import ParameterSpec, Prefetched

T = TypeVar("T")
Arrays = list[Any]  # one for each array of a stack, or None


class Visit(NamedTuple):
    """One layer of a loop's body."""

    stack: int
    places: range  # in the stack, one for each turn of the loop
    specs: tuple[ParameterSpec | None, ...]  # of the stack's arrays; None for one that is no weight
    dtype: DTypeLike  # in which weights are gathered
    apply: Callable[[Arrays, Carry, RowContext], Carry]  # under `jax.checkpoint`, which decides what is kept

    def place(self, turn: Array | int) -> Array:
        """The turns before the first and after the last fetch the weights of those two again."""
        return self.places.start + self.places.step * jnp.clip(turn, 0, len(self.places) - 1)

    def stored(self, stacks: Sequence[Arrays], turn: Array | int) -> Arrays:
        at = self.place(turn)
        return [jax.lax.dynamic_index_in_dim(x, at, 0, False, allow_negative_indices=False) for x in stacks[self.stack]]

    def put(self, stack: Arrays, turn: Array, layer: Arrays) -> Arrays:
        put = partial(jax.lax.dynamic_update_index_in_dim, index=self.place(turn), axis=0, allow_negative_indices=False)
        return jax.tree.map(put, stack, layer)

    def gather(self, stacks: Sequence[Arrays], turn: Array | int) -> Arrays:
        pairs = zip(self.specs, self.stored(stacks, turn), strict=True)
        return [
            spec.placement.gather_ahead(x if spec.packing else x.astype(self.dtype), spec.axes)
            if spec and spec.is_gathered
            else None
            for spec, x in pairs
        ]

    def trained(self, arrays: Arrays) -> Arrays:
        return [None if spec and spec.frozen else x for spec, x in zip(self.specs, arrays, strict=True)]

    def run(self, stored: Arrays, gathered: Arrays, carry: Carry, row: RowContext) -> Carry:
        values = [x if whole is None else Prefetched(x, whole) for x, whole in zip(stored, gathered, strict=True)]
        return self.apply(values, carry, row)


Loop = tuple[Visit, ...]


@partial(jax.tree_util.register_dataclass, data_fields=["kept"], meta_fields=["structure", "sources"])
@dataclass(frozen=True)
class _Pullback:
    """A layer's pullback, without the arrays that the backward pass has anyway."""

    kept: list[Array]
    structure: Any
    sources: tuple[int | None, ...]  # for each of its arrays, which of the given ones it is

    @classmethod
    def without(cls, pullback: Callable[..., Any], given: object) -> "_Pullback":
        numbers = {id(x): number for number, x in enumerate(jax.tree.leaves(given))}
        arrays, structure = jax.tree.flatten(pullback)
        sources = tuple(numbers.get(id(x)) for x in arrays)
        return cls([x for x, source in zip(arrays, sources, strict=True) if source is None], structure, sources)

    def restored(self, given: object) -> Callable[..., Any]:
        arrays, kept = jax.tree.leaves(given), iter(self.kept)
        return self.structure.unflatten([next(kept) if source is None else arrays[source] for source in self.sources])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_loops(loops: tuple[Loop, ...], stacks: list[Arrays], carry: Carry, row: RowContext) -> Carry:
    """The loops must visit each layer of each stack once."""

    def work(visit: Visit, stored: Arrays, gathered: Arrays, carry: Carry) -> tuple[Carry, None]:
        return visit.run(stored, gathered, carry, row), None

    for loop in loops:
        carry, _ = _forward_scan(work, loop, stacks, carry)
    return carry


def _forward(loops: tuple[Loop, ...], stacks: list[Arrays], carry: Carry, row: RowContext) -> tuple[Carry, Any]:
    def work(visit: Visit, stored: Arrays, gathered: Arrays, carry: Carry) -> tuple[Carry, Any]:
        def layer(trained: Arrays, floats: dict[str, Any]) -> tuple[dict[str, Any], Carry]:
            weights = [x if new is None else new for x, new in zip(stored, trained, strict=True)]
            after = visit.run(weights, gathered, carry._replace(**floats), row)
            return after.floats, after

        pullback, after = jax.vjp(layer, visit.trained(stored), carry.floats, has_aux=True)[1:]
        return after, _Pullback.without(pullback, (stored, gathered, row))

    pullbacks = []
    for loop in loops:
        carry, its_own = _forward_scan(work, loop, stacks, carry)
        pullbacks.append(its_own)
    return carry, (stacks, row, pullbacks)


def _forward_scan(work: Callable[..., Any], loop: Loop, stacks: list[Arrays], carry: Carry) -> tuple[Carry, list[Any]]:
    """`work(visit, stored, gathered, carry)` gives the next carry, and what is kept of that visit."""

    def one_turn(state: tuple[Carry, Arrays], turn: Array) -> tuple[tuple[Carry, Arrays], list[Any]]:
        (carry, gathered), kept = state, []
        for visit, following, its_turn in _with_next(loop, turn, 1):
            carry, its_own = work(visit, visit.stored(stacks, turn), gathered, carry)
            carry, gathered = _meanwhile(carry, following.gather(stacks, its_turn))
            kept.append(its_own)
        return (carry, gathered), kept

    (carry, _), kept = jax.lax.scan(one_turn, (carry, loop[0].gather(stacks, 0)), jnp.arange(len(loop[0].places)))
    return carry, kept


def _backward(loops: tuple[Loop, ...], saved: Any, dcarry: Carry) -> tuple[list[Arrays], Carry, None]:
    stacks, row, pullbacks = saved

    def one_turn(loop: Loop, state: tuple[Any, ...], given: tuple[Array, list[_Pullback]]) -> tuple[Any, None]:
        (dstacks, dfloats, gathered), (turn, its_pullbacks) = state, given
        for (visit, following, its_turn), pullback in zip(_with_next(loop, turn, -1), its_pullbacks[::-1], strict=True):
            found = pullback.restored((visit.stored(stacks, turn), gathered, row))(dfloats)
            (dstored, dfloats), gathered = _meanwhile(found, following.gather(stacks, its_turn))
            dstacks = dstacks | {visit.stack: visit.put(dstacks[visit.stack], turn, dstored)}
        return (dstacks, dfloats, gathered), None

    dstacks = {each.stack: jax.tree.map(jnp.zeros_like, each.trained(stacks[each.stack])) for each in chain(*loops)}
    dfloats = dcarry.floats
    for loop, its_pullbacks in zip(loops[::-1], pullbacks[::-1], strict=True):
        turns = len(loop[0].places)
        state, given = (dstacks, dfloats, loop[-1].gather(stacks, turns - 1)), (jnp.arange(turns), its_pullbacks)
        (dstacks, dfloats, _), _ = jax.lax.scan(partial(one_turn, loop), state, given, reverse=True)
    return [dstacks[number] for number in range(len(stacks))], Carry(**dfloats, seeds=None), None


run_loops.defvjp(_forward, _backward)


def _with_next(loop: Loop, turn: Array, step: int) -> list[tuple[Visit, Visit, Array]]:
    """A turn's visits, forward or backward, each with the one that follows it and the turn of that."""
    visits = loop[::step]
    return [*((visit, following, turn) for visit, following in pairwise(visits)), (visits[-1], visits[0], turn + step)]


def _meanwhile(done: T, gathered: Arrays) -> tuple[T, Arrays]:
    """Without the barrier, XLA would hide the gathers behind mere copies, and not behind the layer's products."""
    return jax.lax.optimization_barrier((done, gathered)) if jax.tree.leaves(gathered) else (done, gathered)
