"""Loops over stacked layers, with their own backward pass, so that `fsdp` can gather weights one layer ahead.

    forward     work       layer 0          │ layer 1          │ …
                in flight  weights of 1     │ weights of 2     │

The backward pass does the same from the last layer down. JAX's own gradient of a scan would keep every layer's gathered
weights. Several loops can also go through parts of one stack here, with no copy of the weights or their gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxcp.models.decoder_layer import Carry
from jaxcp.models.row import RowContext
from jaxcp.models.weights import ParameterSpec, Prefetched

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

    def gather(self, stacks: Sequence[Arrays], turn: Array | int) -> Arrays:
        pairs = zip(self.specs, self.stored(stacks, turn), strict=True)
        return [spec.gather(x, self.dtype) if spec and spec.is_gathered else None for spec, x in pairs]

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

    def work(visit: Visit, _: Array, stored: Arrays, gathered: Arrays, carry: Carry, __: None) -> tuple[Carry, None]:
        return visit.run(stored, gathered, carry, row), None

    for loop in loops:
        carry, _ = _scan(work, loop, stacks, carry, [None] * len(loop))
    return carry


def _forward(loops: tuple[Loop, ...], stacks: list[Arrays], carry: Carry, row: RowContext) -> tuple[Carry, Any]:
    def work(visit: Visit, _: Array, stored: Arrays, gathered: Arrays, carry: Carry, __: None) -> tuple[Carry, Any]:
        def layer(trained: Arrays, floats: tuple[Any, Any]) -> tuple[tuple[Any, Any], Carry]:
            weights = [x if new is None else new for x, new in zip(stored, trained, strict=True)]
            after = visit.run(weights, gathered, carry._replace(hidden=floats[0], load=floats[1]), row)
            return (after.hidden, after.load), after

        pullback, after = jax.vjp(layer, visit.trained(stored), (carry.hidden, carry.load), has_aux=True)[1:]
        return after, _Pullback.without(pullback, (stored, gathered, row))

    pullbacks = []
    for loop in loops:
        carry, its_own = _scan(work, loop, stacks, carry, [None] * len(loop))
        pullbacks.append(its_own)
    return carry, (stacks, row, pullbacks)


def _backward(loops: tuple[Loop, ...], saved: Any, dcarry: Carry) -> tuple[list[Arrays], Carry, None]:
    stacks, row, pullbacks = saved

    def work(visit: Visit, turn: Array, stored: Arrays, gathered: Arrays, sums: Any, pullback: _Pullback) -> Any:
        dstacks, dfloats = sums
        dstored, dfloats = pullback.restored((stored, gathered, row))(dfloats)
        put = partial(
            jax.lax.dynamic_update_index_in_dim, index=visit.place(turn), axis=0, allow_negative_indices=False
        )
        return (dstacks | {visit.stack: jax.tree.map(put, dstacks[visit.stack], dstored)}, dfloats), None

    visits = {visit.stack: visit for loop in loops for visit in loop}
    zeros = {number: jax.tree.map(jnp.zeros_like, visit.trained(stacks[number])) for number, visit in visits.items()}
    sums = zeros, (dcarry.hidden, dcarry.load)
    for loop, its_own in reversed(list(zip(loops, pullbacks, strict=True))):
        sums, _ = _scan(work, loop, stacks, sums, its_own, reverse=True)
    return [sums[0][number] for number in range(len(stacks))], Carry(*sums[1], None, None), None


run_loops.defvjp(_forward, _backward)


def _scan(
    work: Callable[..., Any], loop: Loop, stacks: list[Arrays], state: Any, inputs: list[Any], reverse: bool = False
) -> tuple[Any, list[Any]]:
    """`work(visit, turn, stored, gathered, state, input)` gives the next state, and an output for that visit."""
    step, turns = -1 if reverse else 1, len(loop[0].places)
    order = list(range(len(loop)))[::step]

    def one_turn(carried: tuple[Any, Arrays], given: tuple[Array, list[Any]]) -> tuple[tuple[Any, Arrays], list[Any]]:
        (state, gathered), (turn, inputs), outputs = carried, given, [None] * len(loop)
        for number, following in zip(order, [*order[1:], order[0]], strict=True):
            visit, upcoming = loop[number], loop[following].gather(stacks, turn + step * (number == order[-1]))
            state, outputs[number] = work(visit, turn, visit.stored(stacks, turn), gathered, state, inputs[number])
            # Without the barrier, XLA would wait for the weights before it starts the layer that should hide them.
            if jax.tree.leaves(gathered := upcoming):
                state, gathered = jax.lax.optimization_barrier((state, gathered))
        return (state, gathered), outputs

    first = loop[order[0]].gather(stacks, (turns - 1) * reverse)
    (state, _), outputs = jax.lax.scan(one_turn, (state, first), (jnp.arange(turns), inputs), reverse=reverse)
    return state, outputs
