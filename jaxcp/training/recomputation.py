"""`train.gradient_checkpointing=auto`: recomputing only as many layers as memory demands."""

import math
from collections.abc import Callable

import jax

from jaxcp.runtime.memory import Need

_USABLE = 0.92  # of a device. The rest is for batches on their way, and for gaps between the allocator's blocks


def fewest_recomputed(
    compile_with: Callable[[int], jax.stages.Compiled], layers: int, budget: int
) -> tuple[int, jax.stages.Compiled]:
    """How many layers to recompute, and that step. If even all are too few, it is the step that recomputes all.

    Memory falls about evenly with each layer, so the two ends give a good guess. It takes one compilation if nothing
    has to be recomputed, and otherwise usually three.
    """
    room, program = _USABLE * budget, compile_with(0)
    too_few, too_much = 0, Need.of(program).device
    if too_much <= room:
        return 0, program
    with_all = compile_with(layers)
    least = Need.of(with_all).device
    if too_much <= min(least, budget):  # recomputing saves nothing, as in a model of one layer
        return 0, program
    while least < room:
        count = too_few + math.ceil((layers - too_few) * (too_much - room) / (too_much - least))
        if count >= layers:
            break
        program = compile_with(count)
        too_few, too_much = count, Need.of(program).device
        if too_much <= room:
            return count, program
    return layers, with_all
