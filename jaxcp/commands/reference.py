"""The reference's log-probabilities: computed once on the mesh and kept on disk, so that no second model is held."""

import hashlib
import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxcp import __version__
from jaxcp.commands.job import Job
from jaxcp.commands.splits import Split
from jaxcp.data.completions.reference import ReferenceFile
from jaxcp.data.completions.rows import CompletionRows
from jaxcp.data.feed import Feed
from jaxcp.data.tokenized import IGNORE
from jaxcp.formatting import amount
from jaxcp.models.decoder import Decoder
from jaxcp.runtime.cache import hold, token_folder
from jaxcp.training.evaluation import Scorer


def reference_digest(job: Job) -> str | None:
    """Of the weights that the run starts from, for checkpoints to record. None if the objective has no reference."""
    if not job.config.objective.uses_reference:
        return None
    digests = [files.digest for files in (job.pretrained, job.adapter) if files]
    return " ".join(digests) or f"seed {job.config.train.seed}"


def with_reference_files(job: Job, scratch: Path | None = None) -> Job:
    """The job, whose batches now take the reference from files in the cache, or in `scratch`. These may be empty."""
    if not job.config.objective.uses_reference:
        return job
    splits = dict(job.splits)
    with job.process.preparing():
        for name, split in splits.items():
            if isinstance(split.rows, CompletionRows):
                path = (scratch or token_folder()) / f"jaxcp-{_key(job, split)}.reference"
                if scratch is None:
                    hold(path)
                file = ReferenceFile(path, split.rows.labels_by_row)
                splits[name] = replace(split, rows=replace(split.rows, reference=file))
    return replace(job, splits=splits)


def _key(job: Job, split: Split) -> str:
    """A new adapter's rank changes no score, so it is no part of the key."""
    model = job.config.model
    lora = model.lora
    precision = lora and (lora.frozen_dtype, lora.modules_to_save, lora.trainable_token_indices)
    adapter = precision, job.identity.lora if job.adapter else None
    about = [__version__, split.digest, reference_digest(job), job.identity.fields, adapter, model.dtype]
    return hashlib.sha256(json.dumps([*about, job.config.objective.temperature]).encode()).hexdigest()[:32]


def rows_of_steps(feed: Feed, steps: int) -> np.ndarray:
    """Those that the first `steps` steps take."""
    if steps >= feed.batches_per_epoch:
        return np.arange(feed.row_count)
    rows = np.unique(np.array([feed.row_numbers(step) for step in range(steps)], int))
    return rows[rows >= 0]


def compute_reference(
    job: Job, scorer: Callable[[], Scorer], weights: Callable[[], Decoder], training_rows: np.ndarray | None = None
) -> None:
    """Fill in what the job's files lack. `scorer` and `weights` are called only if they lack something."""
    for name, split in job.splits.items():
        needed = training_rows if name == "train" and training_rows is not None else np.arange(split.count)
        if len(missing := _missing(job, split, needed)):
            _compute(job, scorer(), weights(), name, missing)


def _missing(job: Job, split: Split, needed: np.ndarray) -> np.ndarray:
    """Where the hosts' caches differ, they all start again. One that is handed its batches learns only how many."""
    process, found = job.process, None
    with process.preparing():
        if isinstance(split.rows, CompletionRows) and split.rows.reference:
            found = split.rows.reference.checksums(needed)
    digests = set(process.cluster.gather(None if found is None else hashlib.sha256(found.tobytes()).hexdigest())) - {
        None
    }
    missing = needed[found == 0] if found is not None and len(digests) == 1 else needed
    return missing[: process.cluster.share(len(missing))]


def _compute(job: Job, scorer: Scorer, model: Decoder, name: str, missing: np.ndarray) -> None:
    process, rows = job.process, job.splits[name].rows
    file, unfilled = (
        (rows.reference, replace(rows, reference=None)) if isinstance(rows, CompletionRows) else (None, None)
    )
    feed = replace(job.feed(name, scorer.batch), rows=unfilled, row_count=len(missing), only=missing)
    with (
        process.working("computing", f"the reference on {amount(len(missing), 'row')} of data.{name}"),
        process.console.bar(feed.batches_per_epoch) as move_bar,
        closing(scorer.scores(model, feed)) as batches,
    ):
        for number, (scores, _) in enumerate(batches):
            with process.preparing():  # where a signal ends it
                for place, row in enumerate(missing[number * feed.batch_size :][: feed.batch_size]):
                    if file is not None:
                        file.write(row, scores.logprobs[place, scores.targets[place] != IGNORE])
            move_bar(number + 1, "")
