"""The reference's log-probabilities: computed once on the mesh and kept on disk, so that no second model is held."""

import hashlib
import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from jaxcp import __version__
from jaxcp.data.batch import REFERENCE
from jaxcp.data.reference import Reference, ReferenceFile
from jaxcp.formatting import amount
from jaxcp.loop.evaluation import scores_of
from jaxcp.loop.run import Run, Split
from jaxcp.models.decoder import Decoder
from jaxcp.runtime.cache import hold, token_folder


def reference_digest(run: Run) -> str | None:
    """Of the weights that the run starts from, for checkpoints to record. None if the objective has no reference."""
    if not run.config.objective.uses_reference:
        return None
    digests = [files.digest for files in (run.pretrained, run.adapter) if files]
    return " ".join(digests) or f"seed {run.config.train.seed}"


def with_references(run: Run, weights: Callable[[], Decoder], steps: int = 0, cached: bool = True) -> Run:
    """The run, whose batches now have the reference: all for evaluation, and those of the first `steps` steps.

    `weights` is called only if the cache lacks something.
    """
    if not run.config.objective.uses_reference:
        return run
    splits = {}
    for name, split in run.splits.items():
        needed = run.training_loader().rows_of_batches(steps) if name == "train" else np.arange(split.count)
        file = _file(run, split) if cached else None
        missing = _missing(run, file, needed) if cached else needed
        if len(missing):
            run.compile_forward()
        with run.dist.console.working("computing", f"the reference on {amount(len(missing), 'row')} of data.{name}"):
            splits[name] = with_reference(run, split, weights, file or {}, missing)
    return replace(run, splits=splits)


def with_reference(
    run: Run, split: Split, weights: Callable[[], Decoder], reference: Reference, missing: np.ndarray,
    column: str = REFERENCE,
) -> Split:  # fmt: skip
    """The split with that as a column, once the `missing` rows have been computed into `reference`."""
    if len(missing):
        loader = replace(run.loader(split, run.engine.eval_batch), row_count=len(missing), only=missing)
        with (
            run.dist.console.bar(loader.batches_per_epoch) as move_bar,
            closing(scores_of(run.engine, loader, weights())) as batches,
        ):
            for number, (scores, _) in enumerate(batches):
                with run.dist.preparing():  # where a signal ends it
                    for place, row in enumerate(missing[number * loader.batch_size :][: loader.batch_size]):
                        if split.rows is not None:
                            places = np.concatenate([each.places for each in split.rows.labelled(row)])
                            reference[row] = scores.logprobs[place, places]
                move_bar(number + 1, "")
    return replace(split, rows=split.rows and replace(split.rows, scored=split.rows.scored | {column: reference}))


def _file(run: Run, split: Split) -> ReferenceFile | None:
    """In the cache. A new adapter's rank changes no score, so it is no part of the key."""
    model, lora = run.config.model, run.config.model.lora
    precision = lora and (lora.frozen_dtype, lora.modules_to_save, lora.trainable_token_indices)
    adapter = precision, run.identity.lora if run.adapter else None
    about = [__version__, split.digest, reference_digest(run), run.identity.fields, adapter, model.dtype]
    key = hashlib.sha256(json.dumps([*about, run.config.objective.temperature]).encode()).hexdigest()[:32]
    with run.dist.preparing():
        if split.rows is None:
            return None
        hold(path := token_folder() / f"jaxcp-{key}.reference")
        return ReferenceFile(path, split.rows.labels_by_row)


def _missing(run: Run, file: ReferenceFile | None, needed: np.ndarray) -> np.ndarray:
    """Where the hosts' caches differ, they all start again. One that is handed its batches learns only how many."""
    with run.dist.preparing():
        found = file.checksums(needed) if file else None
    own = None if found is None else hashlib.sha256(found.tobytes()).hexdigest()
    digests = set(run.dist.cluster.gather(own)) - {None}
    missing = needed[found == 0] if found is not None and len(digests) == 1 else needed
    return missing[: run.dist.cluster.share(len(missing))]
