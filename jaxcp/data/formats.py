"""What a record means: text to tokenize, or documents with their labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcp.errors import UserError, brief

IGNORE = -100

_LABEL_MASKS = ("completion_mask", "assistant_masks")
_PER_TOKEN = ("labels", "attention_mask", "position_ids", *_LABEL_MASKS)
_COLUMNS = ("input_ids", "text", "seq_lengths", *_PER_TOKEN)


@dataclass(frozen=True)
class Document:
    """`labels` are unshifted: `labels[i]` is what position `i - 1` should predict."""

    ids: np.ndarray
    labels: np.ndarray


def parse_record(record: Any, vocab: int) -> str | list[Document]:
    """Errors say what is wrong; the caller adds the file and line."""
    if not isinstance(record, dict):
        raise UserError(
            f'a row is {brief(record)}. It must be an object, such as {{"text": "…"}} or {{"input_ids": […]}}.'
        )
    columns = _known_columns(record)
    if "input_ids" in columns:
        return _tokenized(columns, vocab)
    if "text" not in columns:
        names = [f"{key} (null)" if value is None else key for key, value in record.items()]
        raise UserError(f"the row has the columns {brief(names)}. It needs input_ids or text.")
    text = columns["text"]
    if not isinstance(text, str):
        raise UserError(f"text is {brief(text)}. It must be a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end + 20]
        raise UserError(f"the text is not valid UTF-8 at {brief(near)}. Save the file as UTF-8.") from None
    return text


def check_vocabulary(name: str, ids: np.ndarray, vocab: int) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocab)]):
        raise UserError(
            f"{name} has the token {outside[0]}, outside the model's vocabulary of 0 to {vocab - 1}. "
            "Use the tokenizer that belongs to the model."
        )


def _known_columns(record: dict[str, Any]) -> dict[str, Any]:
    """Columns in any letter case. A null is no column: tables write it for cells that a row lacks."""
    columns: dict[str, Any] = {}
    for key, value in record.items():
        name = key.strip().lower()
        if name in _COLUMNS and value is not None and columns.setdefault(name, value) != value:
            raise UserError(f"the row has {name} twice, once as {brief(key)}. Keep one.")
    return columns


def _tokenized(columns: dict[str, Any], vocab: int) -> list[Document]:
    ids = _integers("input_ids", columns["input_ids"])
    given = {name: _integers(name, columns[name]) for name in _PER_TOKEN if name in columns}
    for name, values in given.items():
        if len(values) != len(ids):
            raise UserError(
                f"{name} has {len(values)} values, and input_ids has {len(ids)}. They must be equally long."
            )
        if "mask" in name and len(odd := values[(values != 0) & (values != 1)]):
            raise UserError(f"{name} has the value {odd[0]}. It must hold only 0 and 1; position_ids mark documents.")
    real = np.flatnonzero(given["attention_mask"]) if "attention_mask" in given else np.arange(len(ids))
    starts = _document_starts(columns, given, real, len(ids))
    labels = given.get("labels", ids)
    for name in _LABEL_MASKS:
        if name in given:
            labels = np.where(given[name], labels, IGNORE)
    ids, labels = ids[real], labels[real]
    check_vocabulary("input_ids", ids, vocab)
    check_vocabulary("labels", labels[labels != IGNORE], vocab)
    return [Document(*piece) for piece in zip(np.split(ids, starts), np.split(labels, starts), strict=True)]


def _document_starts(
    columns: dict[str, Any], given: dict[str, np.ndarray], real: np.ndarray, length: int
) -> np.ndarray:
    """Among the tokens that are not padding, where each document after the first begins."""
    begins = np.zeros(max(len(real) - 1, 0), bool)
    if "seq_lengths" in columns:
        lengths = _integers("seq_lengths", columns["seq_lengths"])
        if lengths.sum() not in (length, len(real)) or (lengths < 0).any():
            raise UserError(f"seq_lengths is {brief(lengths.tolist())}. It must add up to the row's {length} tokens.")
        document = np.repeat(np.arange(len(lengths)), lengths)
        begins |= np.diff(document[real] if len(document) == length else document) > 0
    if "position_ids" in given:
        positions = given["position_ids"][real]
        steps = np.diff(positions)
        if len(jumps := np.flatnonzero(steps > np.diff(real))):
            before, after = positions[jumps[0] : jumps[0] + 2]
            raise UserError(f"position_ids jump from {before} to {after}. They must count up by 1, or restart.")
        begins |= steps <= 0
    return np.flatnonzero(begins) + 1


def _integers(name: str, values: Any) -> np.ndarray:
    if not isinstance(values, list):
        raise UserError(f"{name} is {brief(values)}. It must be a list of integers.")
    allowed = {int, bool} if "mask" in name else {int}
    if not set(map(type, values)) <= allowed:
        for value in values:
            if type(value) not in allowed and not (type(value) is float and value.is_integer()):
                raise UserError(f"{name} has the value {brief(value)}. It must be a flat list of integers.")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise UserError(f"{name} has the value {brief(max(values, key=abs))}, which is too large.") from None
