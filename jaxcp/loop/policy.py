"""Online GRPO: the model that is being trained samples each step's rollouts, and reward functions score them.

A step's prompts follow from its number, and its samples from the weights and the seed. So a checkpoint holds no more
than any other run's, unless it falls between two steps on the same samples.
"""

import copy
import itertools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.checkpoints.manifest import ROLLOUTS
from jaxcp.data.batch import OLD, Batch, empty_batch
from jaxcp.data.files.records import Reader
from jaxcp.data.formats import messages_or_text
from jaxcp.data.loader import DataLoader
from jaxcp.data.prompts import PROMPTS
from jaxcp.data.rows import EMPTY, Rows
from jaxcp.data.splits import eval_split
from jaxcp.errors import UserError
from jaxcp.loop.callbacks import TrainerState
from jaxcp.loop.evaluation import Evaluation
from jaxcp.loop.generating import Seeds, as_record, generate, generate_records
from jaxcp.loop.growing import ready_to_score, ready_to_step
from jaxcp.loop.loop import Loop
from jaxcp.loop.metrics import Line, users_metrics
from jaxcp.loop.reference import with_reference
from jaxcp.loop.rewards import Rewards, Scored, advantages
from jaxcp.loop.rollouts import Record, of_the_users_loop, prepare, statistics, statistics_of_samples, turns_of
from jaxcp.loop.run import Run, Split, agreed_splits


class _CutShortError(Exception):
    pass


class Policy:
    """A `rollout_func` gets it as the run: see `generate` and `global_step`."""

    def __init__(self, run: Run, rewards: Rewards, state: Callable[[], TrainerState]) -> None:
        self._run, self._config, self._rewards, self._state = run, run.config, rewards, state
        with run.dist.preparing():
            self._records = {name: _records_of(rows) for name, rows in run.rows.items()}
        self._reader, self._calls = replace(run.reader, prompts=False), itertools.count()
        self.row_count = sum(split.count for name, split in run.splits.items() if name != "train")
        self._batch: tuple[Batch, dict[str, float]] | None = None
        self._kept: dict[str, Any] = {}  # what makes that batch again

    @property
    def global_step(self) -> int:
        return self._state().global_step

    def generate(self, records: Iterable[Any], num_generations: int | None = None) -> list[Record]:
        """With the present weights: for each record, what its line of generations.jsonl would have."""
        return generate_records(self._run, records, self._seeds.of_call(next(self._calls)), num_generations)

    def take_step(self, loop: Loop) -> None:
        began, iterations = time.perf_counter(), self._config.objective.num_iterations
        number, iteration = divmod(self.global_step, iterations)
        if self._batch is None or not iteration:
            self._kept = self._read_kept(loop.saver.first_checkpoint) if iteration else self._sample_for(number)
            self._batch = self._batch_of(self._kept)
        try:
            loop.step(self._batch[0], began, self._batch[1])
        finally:  # a step that fails is not counted
            loop.saver.rollouts = self._kept if self.global_step % iterations else None

    @property
    def _seeds(self) -> Seeds:
        return Seeds(self._config.train.seed, self.global_step)

    def _sample_for(self, number: int) -> dict[str, Any]:
        run, seed = self._run, self._config.train.seed if self._config.data.shuffle else None
        order = DataLoader(None, run.splits["train"].count, empty_batch((run.engine.batch_size, 1)), seed)
        numbers = order.row_numbers(number)
        records, metrics = self._rollouts("train", numbers[numbers != EMPTY].tolist())
        return {"records": records, "metrics": metrics}

    def _read_kept(self, checkpoint: Path | None) -> dict[str, Any]:
        with self._run.dist.preparing():
            assert checkpoint is not None
            return json.loads((checkpoint / ROLLOUTS).read_bytes())

    def _batch_of(self, kept: dict[str, Any]) -> tuple[Batch, dict[str, float]]:
        run, split = self._run, self._split_of("train", kept["records"])
        split = ready_to_step(run, split, microbatches=-(-split.count // run.engine.microbatch_size))
        if self._config.objective.num_iterations > 1:
            # The sampler's own log-probabilities differ by rounding, which the ratio would take for a change.
            old = dict(enumerate(np.array(row, np.float32) for row in kept.get("old", ())))
            missing = np.arange(0 if "old" in kept else split.count)
            split = ready_to_score(run, split, with_its_reference=False)
            split = with_reference(run, split, lambda: run.engine.state.model, old, missing, OLD)
            kept["old"] = [old[row].tolist() for row in sorted(old)]
        with run.loader(split, run.engine.train_batch).stream(range(1)) as batches:
            return next(batches), kept["metrics"]

    def _split_of(self, name: str, records: list[Record]) -> Split:
        read = partial(self._reader.of_rollouts, records, [not any(each["advantages"]) for each in records])
        return agreed_splits(self._run.dist, self._reader, lambda: {name: read()}, "rollouts")[name]

    def metrics(self, step: int, interrupted: Callable[[], object]) -> Line | None:
        """Of an evaluation: the held-out prompts' rewards, and the loss on their rollouts."""

        def check() -> None:
            if interrupted():
                raise _CutShortError

        run, splits, found = self._run, {}, {}
        try:
            for name in self._config.data.eval_sets or [""]:
                check()
                records, found[name] = self._rollouts(key := eval_split(name), range(run.splits[key].count), check)
                splits[name] = ready_to_score(run, self._split_of(key, records))
        except _CutShortError:
            return None
        loaders = {name: run.loader(split, run.engine.eval_batch) for name, split in splits.items()}
        if (line := Evaluation(run.engine, loaders).metrics(step, interrupted)) is None:
            return None
        counts = {name: run.splits[eval_split(name)].count for name, own in found.items() if "reward" in own}
        if counts:
            line = {
                "eval_reward": np.average([found[name]["reward"] for name in counts], weights=[*counts.values()])
            } | line
        named = ((f"eval_{name}_" if name else "eval_", own) for name, own in found.items())
        return line | {prefix + key: value for prefix, own in named for key, value in own.items()}

    def _rollouts(
        self, name: str, numbers: Sequence[int], progress: Callable[[], object] = lambda: None
    ) -> tuple[list[Record], dict[str, float]]:
        """Rewards are computed once, on the main process."""
        run, objective, rows = self._run, self._config.objective, self._run.splits[name].rows
        given = [self._records[name][rows.spans.owner[number]] for number in numbers] if rows else []
        if objective.rollout_func is None:
            groups = list(generate(run, run.splits[name], numbers, self._seeds, progress=progress))
            records = [as_record(run, rows, group) for group in groups] if rows else []
            metrics = statistics_of_samples(
                [sample for group in groups for sample in group.samples], run.tools is not None
            )
        else:
            given = run.dist.cluster.share(given) if self._config.data.dispatch else given
            self._calls = itertools.count()
            records, metrics = of_the_users_loop(objective.rollout_func(copy.deepcopy(given), self), len(given)), {}
        rewards, logged = run.dist.on_main_process(partial(self._score, rows, numbers, given, records))
        groups_rewards = [np.array(each, float) for each in rewards]
        gains = advantages(groups_rewards, objective.scale_rewards)
        metrics = (
            statistics(groups_rewards, records, objective.scale_rewards) | metrics
            if run.dist.cluster.is_main_process
            else {}
        )
        column = str(self._config.data.weight_column).lower()
        weights = [{key: x for key, x in raw.items() if key.lower() == column} for raw in given]
        # A weight of 0 leaves a record out, and a step needs a row. With no advantage, one adds as little.
        is_void = all(list(each.values()) == [0] for each in weights)
        for record, own, weight in zip(records, gains, weights, strict=False):
            prepare(record, own * (not is_void), objective.mask_truncated_completions)
            record |= {} if is_void else weight
        return records, run.dist.cluster.share(metrics | logged)

    def _score(
        self, rows: Rows | None, numbers: Sequence[int], given: list[Record], records: list[Record]
    ) -> tuple[list[list[float | None]], dict[str, float]]:
        assert rows is not None
        tokenizer, items, counts = self._run.saved_model.tokenizer, [], []
        for number, raw, record in zip(numbers, copy.deepcopy(given), records, strict=True):
            place, turns = rows.corpus.place(rows.index[rows.spans.owner[number]]), turns_of(record)
            counts.append(len(turns))
            known = {key.strip().lower(): x for key, x in raw.items() if x is not None}
            prompt = next((messages_or_text(name, known[name]) for name in PROMPTS[1:] if name in known), None)
            columns = {key: x for key, x in raw.items() if key not in ("prompt", "completion", "completion_ids")}
            if tokenizer and prompt is None:
                prompt = tokenizer.decode(turns[0][0]["prompt_ids"], special=False)
            for n, rollout in enumerate(turns):
                ids = [token for turn in rollout for token in turn["completion_ids"]]
                said = None
                if self._run.tools and "rollouts" not in record:
                    said = record["completions"][n]
                elif tokenizer and isinstance(prompt, list):
                    template = tokenizer.response_template()
                    said = [tokenizer.read_reply(x["completion_ids"], x["prompt_ids"], template) for x in rollout]
                elif tokenizer:
                    said = "".join(tokenizer.decode(turn["completion_ids"], special=False) for turn in rollout)
                extra = {key: x[n] for key, x in record.get("columns", {}).items()}
                own = {"prompts": prompt, "completions": said, "completion_ids": ids}
                items.append(Scored(place, columns | extra | own))
        if not self._rewards.functions:
            if not all("rewards" in record.get("columns", {}) for record in records):
                raise UserError("rollout_func gave no rewards, and there are no objective.reward_funcs. Give either.")
            return [record["columns"]["rewards"] for record in records], {}
        totals, logged = self._rewards(items, self._state())
        groups = np.split(totals, np.cumsum(counts)[:-1])
        return [[None if np.isnan(x) else x for x in each.tolist()] for each in groups], users_metrics(logged, ())


def _records_of(rows: Rows) -> dict[int, Record]:
    """For each prompt's document, its whole record. Reward functions may read any column."""
    found: dict[int, Record] = {}
    for number, path in enumerate(rows.corpus.files):
        documents, records = np.flatnonzero(rows.index["file"] == number).tolist(), list(Reader(path).records())
        if len(records) > len(documents):  # some were skipped
            lines = set(rows.index["line"][documents].tolist())
            if len(records := [each for each in records if each[0] in lines]) > len(documents):
                raise UserError(f"{path} has a bad record on one line with good ones. Mend it, or give each a line.")
        found |= {document: record for document, (_, record) in zip(documents, records, strict=True)}
    return found
