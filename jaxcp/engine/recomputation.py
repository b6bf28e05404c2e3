"""`train.gradient_checkpointing=auto`: recomputing only as many layers as memory demands."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import jax

from jaxcp.runtime.memory import Need

_USABLE = 0.92  # of a device. The rest is for batches on their way, and for gaps between the allocator's blocks


def fewest_recomputed(
    compile_with: Callable[[int], jax.stages.Compiled], counts: Sequence[int], budget: int, has_vision: bool
) -> tuple[int, jax.stages.Compiled]:
    """Which of these rising `counts` of layers to recompute, and that step. If even all are too few, it is the last.

    Memory falls about evenly with each layer, so the two ends give a good guess. It takes one compilation if nothing
    has to be recomputed, and otherwise usually three. A vision encoder is recomputed with the first layer, so there
    that count is tried too.
    """
    room = _USABLE * budget
    for too_few in counts[: 1 + has_vision]:
        program = compile_with(too_few)
        if (too_much := Need.of(program).device) <= room:
            return too_few, program
    with_all = compile_with(counts[-1])
    least = Need.of(with_all).device
    if too_much <= min(least, budget):  # recomputing saves nothing, as in a model of one layer
        return too_few, program
    while least < room:
        guess = too_few + (counts[-1] - too_few) * (too_much - room) / (too_much - least)
        if (too_few := counts[bisect_left(counts, guess)]) == counts[-1]:
            break
        program = compile_with(too_few)
        if (too_much := Need.of(program).device) <= room:
            return too_few, program
    return counts[-1], with_all
