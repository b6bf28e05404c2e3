"""Scoring outside a run: with the newest weights in `output_dir`, or else with those that the config names."""

import json
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.checkpoints.folder import RunFolder
from jaxcp.config.schema import Config
from jaxcp.data.rows import Labelled, Rows
from jaxcp.data.splits import eval_split
from jaxcp.engine.step import Scores
from jaxcp.errors import UserError
from jaxcp.formatting import amount
from jaxcp.loop.callbacks import TrainerState
from jaxcp.loop.distributed import joined
from jaxcp.loop.evaluation import Evaluation, Tallies, scores_by_sequence
from jaxcp.loop.lines_file import Lines, LinesFile
from jaxcp.loop.metrics import Line
from jaxcp.loop.newest import load_newest, open_newest
from jaxcp.loop.policy import Policy
from jaxcp.loop.reference import with_references
from jaxcp.loop.reporting.progress import describe_scores
from jaxcp.loop.reporting.summary import introduce
from jaxcp.loop.rewards import Rewards
from jaxcp.loop.run import Run
from jaxcp.models.weights import trainable
from jaxcp.runtime.buckets.addresses import as_given


class Predictions(Lines):
    """What `predict` returns. Iterating over it gives the file's lines."""

    def __init__(self, path: Path, metrics: Line, content: Any = b"") -> None:
        super().__init__(path, content)
        self.metrics = metrics  # as on an evaluation's line

    def __repr__(self) -> str:
        return f"Predictions(path={self.path!r}, metrics={self.metrics!r})"


def run_scoring(config: Config, write: bool, use_run: bool = True) -> Predictions:
    folder = RunFolder(config.output_dir)
    path = folder.path / "predictions.jsonl"
    if config.objective.samples:
        if write:
            raise UserError("With reward functions the records are prompts, which have no labels. Use jaxcp generate.")
        return Predictions(path, _reward(config, folder if use_run else None))
    with joined(config) as dist:
        run = open_newest(config, dist, folder if use_run else None)
        introduce(dist.console, run.engine, run.rows)
        run.compile_forward()
        run = with_references(run, cache(run.initial_weights))  # they are gone again before the trained ones come
        evaluation = run.evaluation()
        dist.console.say(f"weights    {load_newest(run, folder if use_run else None)}")
        with dist.console.working("scoring", amount(evaluation.row_count, "row")), LinesFile(path) as file:
            metrics = _score(run, evaluation, file if write else None)
            content = file.content() if write else b""
    dist.console.say(f"done       {describe_scores(metrics)}")
    if write:
        dist.console.say(f"saved      {path}")
    return Predictions(path, metrics, content)


def _reward(config: Config, folder: RunFolder | None) -> Line:
    """The evaluation of a run that samples. It draws as at step 0."""
    with joined(config) as dist:
        with dist.preparing():
            rewards = Rewards(config.objective)
        run = open_newest(config, dist, folder, prompts=True)
        if config.objective.uses_reference:
            run.engine.keep_reference(trainable(run.initial_weights()))
        dist.console.say(f"weights    {load_newest(run, folder)}")
        policy = Policy(run, rewards, lambda: TrainerState(0, 0, 0, 0, [], dist.cluster.is_main_process, None, None))
        with dist.console.working("sampling", amount(policy.row_count, "prompt")):
            return policy.metrics(0, dist.meet) or {}


def _score(run: Run, evaluation: Evaluation, file: LinesFile | None) -> Line:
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
            "file": str(as_given(file)),
            "line": line,
            "loss": -float((own.logprobs * own.loss_weights).mean(dtype=np.float64)) if len(own.logprobs) else 0.0,
            "num_tokens": len(own.logprobs),
        }
        return json.dumps(summary | {"logprobs": own.logprobs.tolist(), "predictions": own.predictions.tolist()}) + "\n"
