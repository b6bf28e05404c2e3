"""Online GRPO: the model that is being trained samples each step's rollouts, and reward functions score them.

A step's prompts follow from its number, and its samples from the weights and the seed. So a checkpoint holds no more
than any other run's.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxcp.data.batch import Batch, empty_batch
from jaxcp.data.files.records import Reader
from jaxcp.data.loader import DataLoader
from jaxcp.data.prompts import PROMPTS
from jaxcp.data.rows import EMPTY, Rows
from jaxcp.data.splits import eval_split
from jaxcp.data.values import unpacked
from jaxcp.errors import UserError, brief
from jaxcp.loop.evaluation import Evaluation
from jaxcp.loop.generating import as_record, generate, generate_records
from jaxcp.loop.growing import ready_to_score, ready_to_step
from jaxcp.loop.loop import Loop
from jaxcp.loop.metrics import Line, users_metrics
from jaxcp.loop.rewards import Scored, advantages, deviation
from jaxcp.loop.run import Split, agreed_splits

Record = dict[str, Any]


class Policy:
    """A `rollout_func` gets it as the run: see `generate` and `global_step`."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._run, self._config, self._rewards = loop, loop.run, loop.run.config, loop.rewards
        with self._run.dist.preparing():
            self._records = {name: _records_of(rows) for name, rows in self._run.rows.items()}
        self._reader = replace(self._run.reader, prompts=False)
        self.row_count = sum(split.count for name, split in self._run.splits.items() if name != "train")

    @property
    def global_step(self) -> int:
        return self._loop.metrics.step

    def generate(self, records: Iterable[Any], num_generations: int | None = None) -> list[Record]:
        """With the present weights: for each record, what its line of generations.jsonl would have."""
        return generate_records(self._run, records, self.global_step, num_generations)

    def next_batch(self) -> tuple[Batch, dict[str, float]]:
        """For the next step, with what there is to log of its rollouts."""
        run, seed = self._run, self._config.train.seed if self._config.data.shuffle else None
        order = DataLoader(None, run.splits["train"].count, empty_batch((run.engine.batch_size, 1)), seed)
        numbers = order.row_numbers(self.global_step)
        split, metrics = self._rollouts("train", numbers[numbers != EMPTY].tolist())
        split = ready_to_step(run, split, microbatches=-(-split.count // run.engine.microbatch_size))
        with run.loader(split, run.engine.train_batch).stream(range(1)) as batches:
            return next(batches), metrics

    def metrics(self, step: int, interrupted: Callable[[], object]) -> Line | None:
        """Of an evaluation: the held-out prompts' rewards, and the loss on their rollouts."""
        run, splits, found = self._run, {}, {}
        for name in self._config.data.eval_sets or [""]:
            splits[name], found[name] = self._rollouts(eval_split(name), range(run.splits[eval_split(name)].count))
            splits[name] = ready_to_score(run, splits[name])
            if interrupted():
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

    def _rollouts(self, name: str, numbers: Sequence[int]) -> tuple[Split, dict[str, float]]:
        """Rewards are computed once, on the main process."""
        run, objective, rows = self._run, self._config.objective, self._run.splits[name].rows
        given = [self._records[name][rows.spans.owner[number]] for number in numbers] if rows else []
        if objective.rollout_func is None:
            groups = list(generate(run, run.splits[name], numbers, self.global_step))
            records = [as_record(run, rows, group) for group in groups] if rows else []
            entropies = [x for group in groups for sample in group.samples for x in sample.entropies]
            metrics = {"entropy": float(np.mean(entropies))}
        else:
            given = run.dist.cluster.share(given) if self._config.data.dispatch else given
            records, metrics = _of_the_users_loop(objective.rollout_func(given, self), len(given)), {}
        rewards, logged = run.dist.on_main_process(partial(self._score, rows, numbers, given, records))
        groups_rewards = [np.array(each, float) for each in rewards]
        gains = advantages(groups_rewards, objective.scale_rewards)
        metrics = (
            _statistics(groups_rewards, records, objective.scale_rewards) | metrics
            if run.dist.cluster.is_main_process
            else {}
        )
        for record, own, raw in zip(records, gains, given, strict=False):
            _prepare(record, own, objective.mask_truncated_completions)
            record |= {key: x for key, x in raw.items() if key.lower() == str(self._config.data.weight_column).lower()}
        read = partial(self._reader.of_rollouts, records, [not own.any() for own in gains])
        split = agreed_splits(run.dist, self._reader, lambda: {name: read()}, "rollouts")[name]
        return split, run.dist.cluster.share(metrics | logged)

    def _score(
        self, rows: Rows | None, numbers: Sequence[int], given: list[Record], records: list[Record]
    ) -> tuple[list[list[float | None]], dict[str, float]]:
        assert rows is not None
        tokenizer, items, counts = self._run.saved_model.tokenizer, [], []
        for number, raw, record in zip(numbers, given, records, strict=True):
            place, turns = rows.corpus.place(rows.index[rows.spans.owner[number]]), _turns(record)
            counts.append(len(turns))
            name = next((key for key in raw if key.strip().lower() in PROMPTS[1:] and raw[key] is not None), None)
            prompt = raw[name] if name else None
            prompt = unpacked(prompt) if isinstance(unpacked(prompt), list) else prompt
            columns = {key: x for key, x in raw.items() if key not in ("prompt", "completion", "completion_ids")}
            if tokenizer and prompt is None:
                prompt = tokenizer.decode(turns[0][0]["prompt_ids"], special=False)
            for n, rollout in enumerate(turns):
                ids = [token for turn in rollout for token in turn["completion_ids"]]
                texts = (
                    [tokenizer.decode(turn["completion_ids"], special=False) for turn in rollout] if tokenizer else []
                )
                said = (
                    [{"role": "assistant", "content": x} for x in texts] if isinstance(prompt, list) else "".join(texts)
                )
                extra = {key: x[n] for key, x in record.get("columns", {}).items()}
                own = {"prompts": prompt, "completions": said if tokenizer else None, "completion_ids": ids}
                items.append(Scored(place, columns | extra | own))
        if not self._rewards.functions:
            if not all("rewards" in record.get("columns", {}) for record in records):
                raise UserError("rollout_func gave no rewards, and there are no objective.reward_funcs. Give either.")
            return [record["columns"]["rewards"] for record in records], {}
        totals, logged = self._rewards(items, self._loop.callbacks.state())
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


def _of_the_users_loop(returned: Any, count: int) -> list[Record]:
    """Whatever else stands beside a record's `rollouts` is a column for the reward functions."""
    if not isinstance(returned, list) or len(returned) != count:
        raise UserError(f"rollout_func returned {brief(returned)}. It must give an item for each of {count} records.")
    records = []
    for number, item in enumerate(returned):
        columns = dict(item) if isinstance(item, dict) else {"rollouts": item}
        rollouts = columns.pop("rollouts", None)
        are_turns = isinstance(rollouts, list) and rollouts and all(isinstance(x, list) and x for x in rollouts)
        if not are_turns or not all(
            isinstance(turn, dict) and {"prompt_ids", "completion_ids"} <= turn.keys() for x in rollouts for turn in x
        ):
            raise UserError(
                f"For record {number}, rollout_func gave {brief(item)}. It must give a list of rollouts, each a list "
                "of turns with prompt_ids and completion_ids."
            )
        assert isinstance(rollouts, list)
        if uneven := [key for key, x in columns.items() if not isinstance(x, list) or len(x) != len(rollouts)]:
            raise UserError(f"For record {number}, rollout_func's {uneven[0]} needs an item for each rollout.")
        if not all(x is None or (isinstance(x, int | float) and abs(x) < 1e30) for x in columns.get("rewards", ())):
            raise UserError(
                f"For record {number}, rollout_func's rewards are {brief(columns['rewards'])}, and not finite."
            )
        records.append({"rollouts": [[dict(turn) for turn in each] for each in rollouts], "columns": columns})
    return records


def _turns(record: Record) -> list[list[Record]]:
    if "rollouts" in record:
        return record["rollouts"]
    pairs = zip(record["completion_ids"], record["finish_reasons"], strict=True)
    return [[{"prompt_ids": record["prompt_ids"], "completion_ids": ids, "finish_reason": why}] for ids, why in pairs]


def _prepare(record: Record, gains: np.ndarray, mask_truncated: bool) -> None:
    """Make it a record that GRPO reads."""
    rollouts = _turns(record)
    for turn in (turn for turns in rollouts if mask_truncated and _is_cut(turns) for turn in turns):
        turn["completion_mask"] = [0] * len(turn["completion_ids"])
    if mask_truncated and "rollouts" not in record:
        record["completion_mask"] = [x.get("completion_mask", [1] * len(x["completion_ids"])) for (x,) in rollouts]
    for unread in ("columns", "completions"):
        record.pop(unread, None)
    record["advantages"] = gains.tolist()


def _is_cut(turns: list[Record]) -> bool:
    return turns[-1].get("finish_reason") == "length"


def _statistics(groups: list[np.ndarray], records: list[Record], scale: str) -> dict[str, float]:
    """TRL's."""
    known, rollouts = [each[~np.isnan(each)] for each in groups], [x for record in records for x in _turns(record)]
    lengths, found = [sum(len(turn["completion_ids"]) for turn in turns) for turns in rollouts], {}
    if len(rewards := np.concatenate(known)):
        found = {"reward": rewards.mean(), "reward_std": deviation(rewards)}
        are_equal = [len(each) > 1 and np.ptp(rewards if scale == "batch" else each) <= 1e-8 for each in known]
        found["frac_reward_zero_std"] = np.average(are_equal, weights=list(map(len, groups)))
    found |= {f"completions/{name}_length": getattr(np, name)(lengths) for name in ("mean", "min", "max")}
    found["completions/clipped_ratio"] = np.mean(list(map(_is_cut, rollouts)))
    return {name: float(value) for name, value in found.items()}
