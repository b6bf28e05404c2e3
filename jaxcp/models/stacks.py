"""Layers as stacks of weights, and the loops that run them. The decoder and the vision encoder both use these."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxcp.models.decoder_layer import Carry, ExecutionConfig, Layer
from jaxcp.models.layer_loop import Arrays, Visit, run_loops
from jaxcp.models.layers import Hidden
from jaxcp.models.row import RowContext
from jaxcp.models.spec import ModelSpec, VisionSpec
from jaxcp.models.weights import ParameterFactory, Weight
from jaxcp.runtime.sharding import Placement

_LONGEST_PERIOD = 16


def build_stacks(
    model: ModelSpec | VisionSpec, placement: Placement, part: Callable[[int], int]
) -> tuple[nnx.List, tuple[int, ...]]:
    """The stacks, and how many of them make up each repeating pattern. No pattern spans two parts of the layers."""
    runs = find_runs([(layer.without_window(), part(number)) for number, layer in enumerate(model.layers)])
    stacks = [Layer(ParameterFactory(placement, at), model, model.layers[at[0]]) for run in runs for at in run]
    return nnx.List(stacks), tuple(map(len, runs))


def patterns(stacks: Sequence[Layer], periods: tuple[int, ...]) -> Iterator[list[Layer]]:
    remaining = iter(stacks)
    return ([next(remaining) for _ in range(period)] for period in periods)


def run_pattern(
    model: ModelSpec | VisionSpec, pattern: list[Layer], carry: Carry, row: RowContext, execution: ExecutionConfig,
    added: Sequence[Hidden] = (), embeddings: Sequence[Hidden] = (),
) -> Carry:  # fmt: skip
    """Go through all repeats of a pattern of layers. `added[n]`, if there is one, is added to the output of layer n.

    Layers that differ only in their window share a stack, but kernels and the ring need the window as a constant.
    So the repeats are grouped again, by their windows: gpt-oss's 24 layers become 12 iterations of two repeats. Those
    that are recomputed come first, and have a loop of their own.
    """

    def stacked(by_layer: Sequence[Hidden], layer: Layer) -> Array | None:
        return jnp.stack([by_layer[n] for n in layer.numbers]) if layer.numbers[0] < len(by_layer) else None

    stacks = [(layer, stacked(added, layer), stacked(embeddings, layer)) for layer in pattern]
    repeats = list(zip(*(layer.numbers for layer in pattern), strict=True))
    recomputed = execution.checkpointing * (len(model.layers) - execution.kept_layers * isinstance(model, ModelSpec))
    kinds = [[(row.cp.short_window(model.layers[n].window), each[0] < recomputed) for n in each] for each in repeats]
    loops = [
        tuple(
            _visit(number, stack, places, *kinds[places[0]][number], execution, len(run) * len(stacks) == 1)
            for places in run
            for number, stack in enumerate(stacks)
        )
        for run in find_runs(kinds)
    ]
    return run_loops(tuple(loops), [jax.tree.leaves(stack) for stack in stacks], carry, row)


def _visit(
    number: int, stack: tuple[Layer, Array | None, Array | None], places: range, window: int | None,
    recomputed: bool, execution: ExecutionConfig, alone: bool,
) -> Visit:  # fmt: skip
    structure, execution = jax.tree.structure(stack), replace(execution, checkpointing=recomputed)
    nodes = jax.tree.leaves(stack, is_leaf=lambda node: isinstance(node, Weight))

    # Unless a layer is the whole body of a loop, XLA would recompute it early, or keep what the forward pass made.
    @partial(jax.checkpoint, policy=execution.remat_policy(), prevent_cse=not (alone and len(places) > 1))
    def apply(values: Arrays, carry: Carry, row: RowContext) -> Carry:
        layer, added, embedding = jax.tree.unflatten(structure, values)
        carry = layer(carry, replace(row, window=window), execution, embedding)
        return carry if added is None else carry._replace(hidden=carry.hidden + added)

    specs = tuple(node.spec if isinstance(node, Weight) else None for node in nodes)
    return Visit(number, places, specs, execution.dtype, apply)


def find_runs(kinds: Sequence[object]) -> list[list[range]]:
    """For each run, and each place in its period, the layers that stand there.

    Each run is one scan, so compile time follows the pattern:   M E M * M E M * M M M   →   2 × (M E M *), 3 × (M)
    """
    runs, first = [], 0
    while first < len(kinds):
        repeats = {period: _repeats(kinds, first, period) for period in range(1, _LONGEST_PERIOD + 1)}
        period = max(repeats, key=lambda period: period * (repeats[period] - 1))
        end = first + period * repeats[period]
        runs.append([range(place, end, period) for place in range(first, first + period)])
        first = end
    return runs


def _repeats(kinds: Sequence[object], first: int, period: int) -> int:
    end = first + period
    while end < len(kinds) and kinds[end] == kinds[end - period]:
        end += 1
    return (end - first) // period
