"""A step's rollouts as records: checking those of a user's loop, readying them for GRPO, and their metrics."""

from typing import Any

import numpy as np

from jaxcp.engine.sampler import Sample
from jaxcp.errors import UserError, brief
from jaxcp.loop.rewards import deviation

Record = dict[str, Any]


def of_the_users_loop(returned: Any, count: int) -> list[Record]:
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


def turns_of(record: Record) -> list[list[Record]]:
    if "rollouts" in record:
        return record["rollouts"]
    masks = record.get("completion_mask") or [[1] * len(ids) for ids in record["completion_ids"]]
    return [
        [{"prompt_ids": record["prompt_ids"], "completion_ids": ids, "completion_mask": mask, "finish_reason": why}]
        for ids, mask, why in zip(record["completion_ids"], masks, record["finish_reasons"], strict=True)
    ]


def prepare(record: Record, gains: np.ndarray, mask_truncated: bool) -> None:
    """Make it a record that GRPO reads."""
    rollouts = turns_of(record)
    for turn in (turn for turns in rollouts if mask_truncated and _is_cut(turns) for turn in turns):
        turn["completion_mask"] = [0] * len(turn["completion_ids"])
    if mask_truncated and "rollouts" not in record:
        record["completion_mask"] = [turn["completion_mask"] for (turn,) in rollouts]
    for unread in ("columns", "completions"):
        record.pop(unread, None)
    record["advantages"] = gains.tolist()


def _is_cut(turns: list[Record]) -> bool:
    return turns[-1].get("finish_reason") == "length"


def _sampled_tokens(turn: Record) -> int:
    return len(turn["completion_ids"]) if turn.get("completion_mask") is None else int(sum(turn["completion_mask"]))


def statistics_of_samples(samples: list[Sample], has_tools: bool) -> dict[str, float]:
    entropies, calls = [x for each in samples for x in each.entropies], [x for each in samples for x in each.calls]
    found = {"entropy": float(np.mean(entropies))} if entropies else {}  # a server gives none
    if has_tools:
        found["tools/call_frequency"] = len(calls) / len(samples)
        found["tools/failure_frequency"] = sum(calls) / max(len(calls), 1)
    return found


def statistics(groups: list[np.ndarray], records: list[Record], scale: str) -> dict[str, float]:
    """TRL's."""
    known, rollouts = [each[~np.isnan(each)] for each in groups], [x for record in records for x in turns_of(record)]
    lengths, found = [sum(map(_sampled_tokens, turns)) for turns in rollouts], {}
    if len(rewards := np.concatenate(known)):
        found = {"reward": rewards.mean(), "reward_std": deviation(rewards)}
        are_equal = [len(each) > 1 and np.ptp(rewards if scale == "batch" else each) <= 1e-8 for each in known]
        found["frac_reward_zero_std"] = np.average(are_equal, weights=list(map(len, groups)))
    found |= {f"completions/{name}_length": getattr(np, name)(lengths) for name in ("mean", "min", "max")}
    found["completions/clipped_ratio"] = np.mean(list(map(_is_cut, rollouts)))
    return {name: float(value) for name, value in found.items()}
