"""Layers as stacks of weights, and the scans that run them. The decoder and the vision tower both use these."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxcp.models.decoder_layer import Carry, ExecutionConfig, Layer
from jaxcp.models.layers import Hidden
from jaxcp.models.pattern import find_runs
from jaxcp.models.row import RowContext
from jaxcp.models.spec import ModelSpec, TowerSpec
from jaxcp.models.weights import ParameterFactory
from jaxcp.runtime.sharding import Placement

_Stack = tuple[Layer, Array | None]  # with what is added to each of its layers' outputs


def build_stacks(
    model: ModelSpec | TowerSpec, placement: Placement, part: Callable[[int], int]
) -> tuple[nnx.List, tuple[int, ...]]:
    """The stacks, and how many of them make up each repeating pattern. No pattern spans two parts of the layers."""
    runs = find_runs([(layer.without_window(), part(number)) for number, layer in enumerate(model.layers)])
    stacks = [Layer(ParameterFactory(placement, at), model, model.layers[at[0]]) for run in runs for at in run]
    return nnx.List(stacks), tuple(map(len, runs))


def patterns(stacks: Sequence[Layer], periods: tuple[int, ...]) -> Iterator[list[Layer]]:
    remaining = iter(stacks)
    return ([next(remaining) for _ in range(period)] for period in periods)


def run_pattern(
    model: ModelSpec | TowerSpec, pattern: list[Layer], carry: Carry, row: RowContext, execution: ExecutionConfig,
    added: Sequence[Hidden] = (),
) -> Carry:  # fmt: skip
    """Go through all repeats of a pattern of layers. `added[n]`, if there is one, is added to the output of layer n.

    Layers that differ only in their window share a stack, but kernels and the ring need the window as a constant.
    So the repeats are grouped again, by their windows: gpt-oss's 24 layers become 12 iterations of two repeats.
    """
    stacks: list[_Stack] = [
        (layer, jnp.stack([added[n] for n in layer.numbers]) if layer.numbers[0] < len(added) else None)
        for layer in pattern
    ]
    repeats = zip(*(layer.numbers for layer in pattern), strict=True)
    windows = [tuple(row.cp.short_window(model.layers[n].window) for n in repeat) for repeat in repeats]
    for run in find_runs(windows):
        its_part = jax.tree.map(partial(_by_iteration, run), stacks)
        carry = _scan(its_part, [windows[place[0]] for place in run], carry, row, execution)
    return carry


def _by_iteration(run: list[range], stack: Array) -> Array:
    """The run's part of a stack, as [iteration, repeat within it, …]."""
    return stack[run[0].start : run[0].stop].reshape(len(run[0]), len(run), *stack.shape[1:])


def _scan(
    pattern: list[_Stack],
    windows: list[tuple[int | None, ...]],
    carry: Carry,
    row: RowContext,
    execution: ExecutionConfig,
) -> Carry:
    """`windows[repeat][place]` is the window of `pattern[place]` in that repeat of every iteration."""
    iterations = len(jax.tree.leaves(pattern)[0])
    is_whole_body = len(pattern) * len(windows) == 1 and iterations > 1

    # Unless a layer is the whole body of a loop, XLA would recompute it early, or keep what the forward pass made.
    @partial(jax.checkpoint, policy=execution.remat_policy(), prevent_cse=not is_whole_body, static_argnums=(2, 3))
    def apply(repeats: Layer, carry: Carry, repeat: int, window: int | None) -> Carry:
        layer = jax.tree.map(lambda weight: weight[repeat], repeats)
        return layer(carry, replace(row, window=window), execution)

    def iterate(carry: Carry, pattern: list[_Stack]) -> tuple[Carry, None]:
        for repeat, its_windows in enumerate(windows):
            for (repeats, added), window in zip(pattern, its_windows, strict=True):
                carry = apply(repeats, carry, repeat, window)
                carry = carry if added is None else carry._replace(hidden=carry.hidden + added[repeat])
        return carry, None

    return jax.lax.scan(iterate, carry, pattern)[0]
