"""Columns which show that a record is meant for another objective, or for more than its text."""

from collections.abc import Callable
from typing import Any

from jaxcp.data.values import unpacked
from jaxcp.errors import SettingError

WEIGHTS = ("loss_weight", "loss_weights", "sample_weight", "sample_weights", "token_weights", "weight")
_OTHER_SENSES = {
    "images": "a model that sees images in a conversation",
    "pixel_values": "a model that sees images, which jaxcp takes as files or bytes",
    "videos": "a model that sees video, which jaxcp doesn't train",
    "audios": "a model that hears",
}
# Beside plain text these are most often a web page's addresses. Beside a prompt, they are what it asks about.
_BESIDE_A_PROMPT = {name: _OTHER_SENSES[f"{name}s"] for name in ("image", "video", "audio")}
_OTHER_OBJECTIVES = {
    **dict.fromkeys(("chosen_ids", "chosen_input_ids"), "preference tuning (objective.type=dpo)"),
    **dict.fromkeys(("rewards", "advantages", "advantage"), "reinforcement learning (objective.type=grpo)"),
}
GUARDED = frozenset(("chosen", *WEIGHTS, *_OTHER_SENSES, *_BESIDE_A_PROMPT, *_OTHER_OBJECTIVES))


def refuse_other_objectives(columns: dict[str, Any], prompted: bool, is_trained: Callable[[str], bool]) -> None:
    """Under SFT."""
    _refuse(columns, _OTHER_OBJECTIVES | _OTHER_SENSES | (_BESIDE_A_PROMPT if prompted else {}))
    if (reply := _last_text(unpacked(columns.get("chosen")))) and not is_trained(reply.strip()):
        raise SettingError(
            "the record has a chosen reply that would go untrained, so it is meant for preference tuning "
            "(objective.type=dpo). To fine-tune on that reply, put it in messages, or in completion. "
            + _let_through("chosen")
        )


def refuse_unused_columns(unused: dict[str, Any]) -> None:
    """Under another objective."""
    _refuse(unused, _OTHER_SENSES | _BESIDE_A_PROMPT)


def _refuse(columns: dict[str, Any], meanings: dict[str, str]) -> None:
    for name in sorted(GUARDED.intersection(columns)):
        if (value := unpacked(columns[name])) in ("", [], {}):
            continue
        if name in WEIGHTS and _changes_the_loss(name, value):
            raise SettingError(f"the record has {name}. To use it, set data.weight_column={name}. {_let_through(name)}")
        if name in meanings:
            raise SettingError(
                f"the record has {name}, so it is meant for {meanings[name]}, and this run would train on its text "
                f"alone. {_let_through(name)}"
            )


def _changes_the_loss(name: str, value: Any) -> bool:
    """A bare `weight` may be anything's, so only a 0 is taken to mean the loss."""
    if name == "weight":
        return value in (0, "0", "0.0")
    return any(x not in (1, "1", "1.0") for x in (value if isinstance(value, list) else [value]))


def _let_through(name: str) -> str:
    return f"To train without it, set data.ignore_columns=[{name}]."


def _last_text(value: Any) -> str | None:
    """Of a string, a message or a list of messages. A number in `chosen` is no reply."""
    while isinstance(value, list | dict) and value:
        if isinstance(value, list):
            value = value[-1]
        else:
            value = next(
                (x for key, x in value.items() if key.lower() in ("content", "value", "text") and x), str(value)
            )
    return value if isinstance(value, str) else None
