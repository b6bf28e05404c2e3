"""Records that come one step at a time may need more room than any before. The programs are then compiled again."""

import numpy as np

from jaxcp.data.batch import TreeShape
from jaxcp.loop.reference import with_reference
from jaxcp.loop.run import Run, Split


def ready_to_step(run: Run, split: Split, microbatches: int = 0) -> Split:
    """With the reference's log-probabilities, if the loss reads them. `microbatches` is for a run that samples."""
    engine, has_reference = run.engine, run.config.objective.uses_reference
    _make_room(run, split, microbatches)
    if not engine.has_step_program:
        run.compile_step("the training step, for larger batches", engine.bytes_per_device["gradients"] * has_reference)
    return ready_to_score(run, split) if has_reference else split


def ready_to_score(run: Run, split: Split, with_its_reference: bool = True) -> Split:
    _make_room(run, split)
    if not run.engine.has_forward_program:
        run.compile_forward(run.engine.bytes_per_device["optimizer"])
    if with_its_reference and run.config.objective.uses_reference:
        return with_reference(run, split, run.engine.reference, {}, np.arange(split.count))
    return split


def _make_room(run: Run, split: Split, microbatches: int = 0) -> None:
    """With some to spare, so that it seldom happens again."""
    engine, (ranges, forks, labels) = run.engine, split.trees
    counts = zip((forks, labels, microbatches), (*engine.trees[1:], engine.microbatches), strict=True)
    forks, labels, microbatches = (1 << (count - 1).bit_length() if count > room else room for count, room in counts)
    engine.make_room(TreeShape(ranges, forks, labels), microbatches)
