"""Scoring outside a run: with the newest weights in `output_dir`, or else with those that the config names."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxcp.checkpoints.atomic import PARTIAL
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.checkpoints.identity import UNRECORDED
from jaxcp.checkpoints.manifest import first_whole, read_manifest
from jaxcp.commands.job import Job, open_job
from jaxcp.commands.process import joined
from jaxcp.commands.reference import compute_reference, reference_digest, with_reference_files
from jaxcp.commands.splits import eval_split
from jaxcp.config.schema import Config
from jaxcp.data.rows import Rows
from jaxcp.data.tokenized import IGNORE
from jaxcp.errors import DamagedError, UserError
from jaxcp.formatting import amount
from jaxcp.hf.digests import same_weights
from jaxcp.hf.weights_in import Pretrained
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import is_trainable, named_weights
from jaxcp.reporting.progress import describe_scores
from jaxcp.reporting.summary import introduce
from jaxcp.training.evaluation import Evaluation, Scorer, Tallies
from jaxcp.training.metrics import Line
from jaxcp.training.step import Scores


class Predictions:
    """What `predict` returns. Iterating over it gives the file's lines, even after a later call has replaced it."""

    def __init__(self, path: Path, metrics: Line, content: Any = b"") -> None:
        self.path, self.metrics, self._content = path, metrics, content  # metrics as on an evaluation's line

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (json.loads(line[0]) for line in re.finditer(rb".+", self._content))

    def __repr__(self) -> str:
        return f"Predictions(path={self.path!r}, metrics={self.metrics!r})"


def run_scoring(config: Config, write: bool, use_run: bool = True) -> Predictions:
    folder, config = RunFolder(config.output_dir), config.changed(data={"image_tokens": None})  # the data says that
    path = folder.path / "predictions.jsonl"
    with joined(config) as process:
        mesh = process.mesh(config.mesh)
        if use_run and config.model.lora:
            with process.preparing():
                config = _with_token_rows_of(folder, config)
        newest = process.on_first(partial(_newest_readable, folder)) if use_run else None
        job = open_job(_divisible(config, mesh.shape["dp"]), mesh, process, ("eval",), Path(newest) if newest else None)
        introduce(process.console, job.setup, job.rows)
        job, scorer = with_reference_files(job), job.compile_scorer(beside=0)
        evaluation = job.evaluation(scorer)
        if config.objective.uses_reference:
            _compute_reference(job, scorer)
        origin, model = _weights(job, folder if use_run else None)
        process.say(f"weights    {origin}")
        with process.working("scoring", amount(evaluation.row_count, "row")), _PredictionsFile(path) as file:
            metrics = _score(job, evaluation, model, file if write else None)
            content = np.memmap(path, mode="r").data if write and path.exists() else b""
    process.say(f"done       {describe_scores(metrics)}")
    if write:
        process.say(f"saved      {path}")
    return Predictions(path, metrics, content)


def _newest_readable(folder: RunFolder) -> str | None:
    with suppress(DamagedError):  # that is reported when the weights are loaded
        if candidates := folder.newest_weights():
            return str(first_whole(candidates, lambda path: folder.identity(path) and path))
    return None


def _compute_reference(job: Job, scorer: Scorer) -> None:
    """Its weights are gone again before the trained ones are loaded."""
    compute_reference(job, lambda: scorer, cache(job.first_weights))


def _divisible(config: Config, dp: int) -> Config:
    """The batch size changes no score, so it need not suit the mesh."""
    train = config.train
    microbatches = dp * train.gradient_accumulation_steps
    each = train.per_device_train_batch_size or -(-(train.global_batch_size or 1) // microbatches)
    return config.changed(train={"global_batch_size": None, "per_device_train_batch_size": each})


def _with_token_rows_of(folder: RunFolder, config: Config) -> Config:
    """They were chosen by the training data, which is not read here."""
    candidates = folder.newest_weights()
    return first_whole(candidates, folder.identity).keep_token_rows(config) if candidates else config


def _weights(job: Job, folder: RunFolder | None) -> tuple[str, Decoder]:
    """Where they came from, and the model."""
    process, setup, asked = job.process, job.setup, job.config.model
    candidates = process.on_first(partial(_trained_weights, job, folder), interruptible=True) if folder else []
    if not folder or not candidates:
        adapter = f" with {asked.lora.path}" if asked.lora and asked.lora.path else ""
        return (asked.path or "random, from the seed") + adapter, job.first_weights()

    def read(path: Path) -> tuple[str, Decoder]:
        if path != folder.model:
            return str(path), job.restore(path).model
        with process.preparing():
            saved = Pretrained(str(path), setup.abstract_model, setup.source.family, adapter=asked.lora is not None)
        return str(path), job.load(saved, job.frozen_weights(), is_trainable)

    return first_whole([Path(path) for path in candidates], read, process.warn)


def _trained_weights(job: Job, folder: RunFolder) -> list[str]:
    """The run's weights, the newest first; none if the config names another model than the one that was trained."""
    if not (candidates := folder.newest_weights()):
        return []
    then, now = first_whole(candidates, folder.identity), job.identity
    lora, warn = job.config.model.lora, job.process.warn
    differences = then.differences(now)
    if differences.tensors or differences.adapter:
        changes = "; ".join((differences.adapter + differences.settings)[:3])
        warn(f"The run in {folder.path} is of another model, so its weights are not used: {changes}.")
        return []
    if differences.base_weights and lora and (then.lies_at(now.path) or not lora.path):
        raise UserError(
            f"The adapter in {folder.path} was trained on other weights than model.path ({now.path}) now has. Name "
            "those. To try it on these, give it as model.lora.path, with another output_dir."
        )
    frozen = any(weight.spec.frozen for weight in named_weights(job.setup.abstract_model).values())
    if differences.base_weights and frozen and then.lies_at(now.path):
        raise UserError(
            f"The run in {folder.path} had other frozen weights than model.path ({now.path}) now has. Name those, or "
            f"set model.path={folder.model} and another output_dir."
        )
    if differences.base_weights and not then.lies_at(now.path):
        warn(f"The run in {folder.path} started from other weights than model.path has, so its weights are not used.")
        return []
    if then.digest == UNRECORDED and not then.lies_at(now.path):
        warn(
            f"The run in {folder.path} has no record of its base weights. Taking it that {then.path} is now {now.path}."
        )
    if job.config.objective.uses_reference and (differences.base_weights or _had_another_reference(job, folder)):
        warn(
            f"The run in {folder.path} started from other weights than the config now gives. The reference is the "
            "config's, so the loss and the rewards are not comparable with the run's."
        )
    return [str(path) for path in candidates]


def _had_another_reference(job: Job, folder: RunFolder) -> bool:
    if checkpoints := list(folder.checkpoints().values()):
        with suppress(DamagedError):  # the saved model may be whole
            recorded = first_whole(checkpoints, read_manifest).origin.reference
            return recorded is not None and not same_weights(recorded, reference_digest(job))
    return False


class _PredictionsFile(ExitStack):
    """It appears whole, and has one writer at a time. Only process 0 opens it."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._partial = path, path.with_suffix(PARTIAL)

    def open(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(filelock.FileLock(self._path.with_suffix(".lock"), timeout=0))
        except filelock.Timeout:
            raise UserError(
                f"Another predict is writing {self._path}. Wait for it, or choose another output_dir."
            ) from None
        self.callback(self._partial.unlink, missing_ok=True)
        self._partial.write_text("")

    def write(self, lines: Iterable[str]) -> None:
        try:
            with self._partial.open("a", encoding="utf-8") as file:
                file.writelines(lines)
        except OSError as error:
            raise UserError(f"Can't write {self._path}: {error.strerror}.") from None

    def finish(self) -> None:
        self._partial.replace(self._path)


def _score(job: Job, evaluation: Evaluation, model: Decoder, file: _PredictionsFile | None) -> Line:
    process, tally = job.process, Tallies()
    cluster, console = process.cluster, process.console
    if file is not None:
        process.on_first(file.open)
    with console.bar(evaluation.batches) as move_bar, closing(evaluation.scores(model)) as batches:
        for done, (name, number, scores, sums) in enumerate(batches, 1):
            tally.add(name, scores, sums)
            with process.preparing():  # where a signal ends it
                if file is not None and cluster.leads:
                    file.write(_lines(job.rows[eval_split(name)], name, number * len(scores.targets), scores))
            move_bar(done, "")
    metrics = tally.metrics("With these weights")
    if file is not None:
        process.on_first(file.finish)
    return metrics


def _lines(rows: Rows, name: str, first_row: int, scores: Scores) -> Iterator[str]:
    for place, row in enumerate(range(len(rows))[first_row : first_row + len(scores.targets)]):
        for document, completion, own in rows.parts(row):
            labelled = scores.targets[place, own] != IGNORE
            logprobs, predictions = (x[place, own][labelled] for x in (scores.logprobs, scores.predictions))
            file, line = rows.origin(document)
            loss = (
                -float((logprobs * scores.loss_weights[place, own][labelled]).mean(dtype=np.float64))
                if len(logprobs)
                else 0.0
            )
            summary = {
                **({"set": name} if name else {}),
                "index": int(rows.numbers[document]),
                **({} if completion is None else {"completion": completion}),
                "file": str(file),
                "line": line,
                "loss": loss,
                "num_tokens": len(logprobs),
            }
            yield json.dumps(summary | {"logprobs": logprobs.tolist(), "predictions": predictions.tolist()}) + "\n"
