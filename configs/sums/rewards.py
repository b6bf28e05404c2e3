"""Reward functions as TRL takes them. `answer` is a column of the records."""

import re

END_OF_TURN = 2  # SmolLM2's <|im_end|>


def finished(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(ids[-1] == END_OF_TURN) for ids in completion_ids]


def right(
    completions: list[list[dict[str, str]]], completion_ids: list[list[int]], answer: list[int], **_: object
) -> list[float]:
    """The reply's last number must be the sum. One that was cut off doesn't count, or running on would pay."""
    numbers = (re.findall(r"\d+", messages[-1]["content"]) for messages in completions)
    return [
        ends * (x[-1:] == [str(total)])
        for x, total, ends in zip(numbers, answer, finished(completion_ids), strict=True)
    ]
