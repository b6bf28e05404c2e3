"""Columns which show that a record is meant for another objective, or means more than jaxcp would take from it."""

import re
from collections.abc import Callable, Collection
from typing import Any

from jaxcp.config.fields import listed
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
_LABELS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_IMAGE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)$|^(data:image/|iVBORw0K|/9j/)", re.I)


def _beside_a_prompt(_: str, columns: dict[str, Any]) -> bool:
    return not columns.keys().isdisjoint(("messages", "conversations", "prompt", "instruction", "chosen"))


def _beside_tokens(_: str, columns: dict[str, Any]) -> bool:
    return "input_ids" in columns


def _are_others(name: str, columns: dict[str, Any]) -> bool:
    """Than the record's own."""
    own = name.partition("_")[2].removesuffix("s")
    given = [listed(unpacked(columns[key])) for key in (own, f"{own}s") if key in columns]
    return _beside_a_prompt(name, columns) and listed(unpacked(columns[name])) not in given


def _are_the_only_ones(name: str, columns: dict[str, Any]) -> bool:
    has_own = (
        unpacked(columns.get("image")) or unpacked(columns.get("images")) or "'image" in str(columns.get("messages"))
    )
    return _beside_a_prompt(name, columns) and not (has_own and name.startswith("image"))


def _are_other_images(name: str, columns: dict[str, Any]) -> bool:
    first = listed(unpacked(columns[name]))[0]
    is_image = "bytes" in first if isinstance(first, dict) else isinstance(first, bytes) or _IMAGE.search(str(first))
    own = [image for key in ("image", "images") for image in listed(unpacked(columns.get(key)))]
    return _beside_a_prompt(name, columns) and bool(is_image) and first not in own


def _fill_placeholders(name: str, columns: dict[str, Any]) -> bool:
    value, texts = unpacked(columns[name]), str([value for key, value in columns.items() if key != name])
    is_swifts = isinstance(value, dict) and "bbox" in value and "ref" in value
    return _beside_a_prompt(name, columns) and (is_swifts or "<bbox>" in texts or "<ref-object>" in texts)


def _are_for_the_template(name: str, columns: dict[str, Any]) -> bool:
    given = listed(unpacked(columns[name]))
    return "messages" in columns and all(isinstance(each, dict) and "text" in each for each in given)


# Columns that change what a record means in the programs that write them: the names, when they do, and what to do.
_MEANINGS: dict[str, tuple[Callable[[str, dict[str, Any]], bool], str]] = {
    r"objects|bbox(es)?|boxes": (_fill_placeholders, "Write the boxes into the text, as the model should say them"),
    r"(chosen|rejected|positive|negative|ref|reference|source|target|extra)_(image|video|audio)s?": (
        _are_others,
        "A record has one list of images, which all its completions see",
    ),
    r"(image|video|audio)s?_?\d+": (_are_others, "Put all the images in the column images"),
    r"(image|video|audio)_(path|file|url)s?": (_are_the_only_ones, "If the model should see it, call it images"),
    r"(\w+_)?(image|img)s?_(?!id$|name$|filename$)\w+|\w+_(image|img)s?|imgs?": (
        _are_other_images,
        "Put all the images in the column images",
    ),
    r"history": (
        lambda _, columns: isinstance(unpacked(columns.get("prompt", columns.get("messages"))), list),
        "Put those turns among the messages",
    ),
    r"(chosen|rejected)_(tool|system|prompt)s?": (_are_others, "All of a record's completions follow one prompt"),
    r"margin": (lambda _, columns: "rejected" in columns, "For a loss with a margin, use Trainer(loss=…)"),
    r"documents": (_are_for_the_template, "To hand them to the template, put them in chat_template_kwargs"),
    r"shift_labels|label_mask|labels_mask|loss_masks|response_mask|assistant_mask|prompt_length|prompt_len": (
        _beside_tokens,
        "Say what is trained by labels or loss_mask",
    ),
    r"cu_seqlens|cu_seq_lens(_[qk])?|document_ids|doc_ids|segment_ids|sequence_ids?|doc_lens|seq_lens": (
        lambda name, columns: _beside_tokens(name, columns) and _marks_documents(name, columns),
        "Mark the documents by position_ids or seq_lengths",
    ),
}
CHANGES_MEANING = re.compile("|".join(f"(?:{names})" for names in _MEANINGS))


def _marks_documents(name: str, columns: dict[str, Any]) -> bool:
    values = listed(unpacked(columns[name]))
    if not columns.keys().isdisjoint(("position_ids", "seq_lengths")):
        return False
    if name.endswith("lens") or name.startswith("cu_"):
        return len(values) > 1 + name.startswith("cu_")
    return len(values) == len(listed(columns["input_ids"])) and len(set(map(str, values)) - {"0"}) > 1


def refuse_other_meanings(columns: dict[str, Any], allowed: Collection[str] = ()) -> None:
    """`allowed` are those that the loss reads."""
    for name in filter(CHANGES_MEANING.fullmatch, columns):
        applies, remedy = next(found for names, found in _MEANINGS.items() if re.fullmatch(names, name))
        if name.endswith(("mask", "masks", "length", "len")) and not columns.keys().isdisjoint(_LABELS):
            continue  # the labels were made from it
        if name not in allowed and unpacked(columns[name]) not in (0, [], {}) and applies(name, columns):
            raise SettingError(f"the record has {name}, which would be ignored. {remedy}. {_let_through(name)}")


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
