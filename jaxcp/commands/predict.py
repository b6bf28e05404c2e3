"""Scoring outside a run: with the newest weights in `output_dir`, or else with those that the config names."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxcp.checkpoints.atomic import PARTIAL
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.config.schema import Config
from jaxcp.data.rows import Labelled, Rows
from jaxcp.data.splits import eval_split
from jaxcp.engine.step import Scores
from jaxcp.errors import UserError
from jaxcp.formatting import amount
from jaxcp.loop.distributed import joined
from jaxcp.loop.evaluation import Evaluation, Tallies, scores_by_sequence
from jaxcp.loop.metrics import Line
from jaxcp.loop.newest import load_newest, newest_readable, with_token_rows_of
from jaxcp.loop.reference import with_references
from jaxcp.loop.reporting.progress import describe_scores
from jaxcp.loop.reporting.summary import introduce
from jaxcp.loop.run import Run, open_run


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
    with joined(config) as dist:
        mesh = dist.mesh(config.mesh)
        if use_run and config.model.lora:
            with dist.preparing():
                config = with_token_rows_of(folder, config)
        newest = dist.on_main_process(partial(newest_readable, folder)) if use_run else None
        run = open_run(_divisible(config, mesh.shape["dp"]), mesh, dist, ("eval",), Path(newest) if newest else None)
        introduce(dist.console, run.engine, run.rows)
        run.compile_forward()
        run = with_references(run, cache(run.initial_weights))  # they are gone again before the trained ones come
        evaluation = run.evaluation()
        dist.console.say(f"weights    {load_newest(run, folder if use_run else None)}")
        with dist.console.working("scoring", amount(evaluation.row_count, "row")), _PredictionsFile(path) as file:
            metrics = _score(run, evaluation, file if write else None)
            content = np.memmap(path, mode="r").data if write and path.exists() else b""
    dist.console.say(f"done       {describe_scores(metrics)}")
    if write:
        dist.console.say(f"saved      {path}")
    return Predictions(path, metrics, content)


def _divisible(config: Config, dp: int) -> Config:
    """The batch size changes no score, so it need not suit the mesh."""
    train = config.train
    microbatches = dp * train.gradient_accumulation_steps
    each = train.per_device_train_batch_size or -(-(train.global_batch_size or 1) // microbatches)
    return config.changed(train={"global_batch_size": None, "per_device_train_batch_size": each})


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


def _score(run: Run, evaluation: Evaluation, file: _PredictionsFile | None) -> Line:
    dist, tally = run.dist, Tallies()
    cluster, console, lines = dist.cluster, dist.console, cache(lambda name: _Lines(run.rows[eval_split(name)], name))
    if file is not None:
        dist.on_main_process(file.open)
    with console.bar(evaluation.batches) as move_bar, closing(evaluation.scores()) as batches:
        for done, (name, number, scores, sums) in enumerate(batches, 1):
            tally.add(name, scores, sums)
            with dist.preparing():  # where a signal ends it
                if file is not None and cluster.is_main_process:
                    file.write(lines(name).of_batch(number, scores))
            move_bar(done, "")
    metrics = tally.metrics("With these weights")
    if file is not None:
        dist.on_main_process(file.finish)
    return metrics


class _Lines:
    """One for each document, completion, sequence or turn. Those of a parted record wait until all are scored."""

    def __init__(self, rows: Rows, name: str) -> None:
        self._rows, self._name, self._waiting = rows, name, list[tuple[Labelled, Scores]]()

    def of_batch(self, number: int, scores: Scores) -> Iterator[str]:
        spans = self._rows.spans
        for span, found in groupby(scores_by_sequence(self._rows, number, scores), lambda pair: pair[0].span):
            self._waiting += found
            if not (
                spans.sequences[span] and span + 1 < len(spans.owner) and spans.owner[span + 1] == spans.owner[span]
            ):
                self._waiting.sort(key=lambda pair: pair[0].document)
                for place, own in groupby(self._waiting, lambda pair: self._place(pair[0].document)):
                    yield self._line(span, place, Scores(*map(np.concatenate, zip(*(x for _, x in own), strict=True))))
                self._waiting = []

    def _place(self, document: int) -> dict[str, int]:
        """A conversation has one line, whatever sequences its template makes of it."""
        entry, rows = self._rows.index[document], self._rows
        place = {"completion" if rows.columns is not None else "sequence": entry["completion"], "turn": entry["turn"]}
        root = rows.fitting.trees.borders[rows.fitting.trees.borders.searchsorted(document, "right") - 1]
        if rows.columns is None and not rows.index["completion"][rows.fitting.trees.sequences(root)[-1:]].any():
            del place["sequence"]
        return {key: int(number) for key, number in place.items() if number >= 0}

    def _line(self, span: int, place: dict[str, int], own: Scores) -> str:
        file, line = self._rows.origin(span)
        summary = {
            **({"set": self._name} if self._name else {}),
            "index": int(self._rows.numbers[span]),
            **place,
            "file": str(file),
            "line": line,
            "loss": -float((own.logprobs * own.loss_weights).mean(dtype=np.float64)) if len(own.logprobs) else 0.0,
            "num_tokens": len(own.logprobs),
        }
        return json.dumps(summary | {"logprobs": own.logprobs.tolist(), "predictions": own.predictions.tolist()}) + "\n"
