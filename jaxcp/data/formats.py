"""What a record means: text to tokenize, a conversation, or documents with their labels."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from jaxcp.config.fields import listed
from jaxcp.data.chat.conversations import OF_CHATS, Chat, from_alpaca, from_completion, from_messages
from jaxcp.data.files.text import MAX_RECORD, Unreadable, WholeText
from jaxcp.data.findings import Finding, Kind
from jaxcp.data.forms import CONVERSATIONS, NAMES, Form, rewritten
from jaxcp.data.refusals import CHANGES_MEANING, GUARDED, refuse_other_meanings, refuse_other_objectives
from jaxcp.data.tokenized import PER_TOKEN, Document, Weight, read_tokens
from jaxcp.data.trees.items import are_records, as_record, items_of, naming, numbered
from jaxcp.data.values import boolean_of, number_of, text_of, unpacked
from jaxcp.errors import SettingError, UserError, brief

# The columns that each format needs. A record that has the columns of several takes the first.
FORMATS = {
    "input_ids": ("input_ids",),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "completion": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "text": ("text",),
}
_OPTIONAL = dict.fromkeys(FORMATS, OF_CHATS) | {
    "input_ids": (*PER_TOKEN, "seq_lengths"),
    "text": (),
    "completion": (*OF_CHATS, "history"),
    "alpaca": (*OF_CHATS, "input", "history"),
}
VERDICTS = ("label", "kto_tag", "train", "trainable")  # false marks a record as a bad example
_TEXTUAL = {"text", "prompt", "completion", "instruction", "input", "output", "system"}
_MAY_BE_EMPTY = _TEXTUAL | {"chosen", "rejected", "rejected_response"}
_FORMAT_COLUMNS = {column for name in FORMATS for column in (*FORMATS[name], *_OPTIONAL[name])}
_NESTED = _FORMAT_COLUMNS - _TEXTUAL
_IMAGES = ("images", "image")
_WEIGHT = "weight column"  # under this name the parser holds `data.weight_column`
_HAS_IMAGES = "has images"  # and under this one the record's images, if it has any
_CHAT_MARKERS = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|\[INST\]|<start_of_turn>")
_PYTHON_MESSAGES = re.compile(r"\s*\[\{'(role': '|from': '(human|gpt|system)|content': .*?'role': ')", re.DOTALL)


class Completion(NamedTuple):
    text: str
    start: int  # of the part that is trained
    ends: bool = True  # whether EOS follows


Text = str | Completion | Chat
Finish = Callable[[list[list[Document]]], list[Document]]


class Parsed(NamedTuple):
    content: Text | tuple[Any, ...] | list[Document] | None  # None if it asks to be left out
    findings: tuple[Finding, ...] = ()
    weight: Weight = 1.0  # that is still to be applied to the tokens of `content`
    finish: Finish | None = None  # makes the record's documents from those of each text or item
    images: list[Any] | None = None  # the column of that name, if the record has it
    sampled: bool = False  # whether its documents are a prompt, and completions that a model wrote
    items: tuple[tuple[str, "Parsed"], ...] = ()  # in place of `content`, with their names, if the record is a list


@dataclass(frozen=True)
class Columns:
    """Which of a record's columns are trained on."""

    format: str = "auto"
    text: str | None = None  # the column that holds text, whatever else the record has
    weight: str | None = None
    weight_optional: bool = False
    ignored: tuple[str, ...] = ()  # columns, and keys of messages, in lower case
    sees: bool = False  # whether the model takes images
    expects_images: bool = False  # whether every sign of an image must have one. Otherwise it may be text
    names: tuple[str, ...] = ()  # of the columns that the loss reads
    flat: bool = False  # whether a conversation is one sequence under any template: see `DataConfig.first_rules`

    @property
    def verdicts(self) -> tuple[str, ...]:
        return VERDICTS

    @property
    def forms(self) -> tuple[Form, ...]:
        return () if self.text or self.format in ("text", "input_ids") else CONVERSATIONS

    @property
    def read_by_the_loss(self) -> list[str]:
        return list(map(normalized, self.names))

    def wants(self, column: str) -> bool:
        return _name_of(self, column) is not None

    def knows(self, name: str) -> bool:
        is_guarded = name in GUARDED or name in VERDICTS or CHANGES_MEANING.fullmatch(name)
        return bool(is_guarded) or (name in _FORMAT_COLUMNS | NAMES | {"sequences"} and not self.text)

    def name_of(self, column: str) -> str | None:
        return _name_of(self, column)

    def parse(self, record: Any, vocab: int) -> Parsed:
        """Errors say what is wrong; the caller adds where."""
        if isinstance(record, Unreadable):
            raise UserError(record.cause)
        if not isinstance(record, dict):
            raise UserError(
                f'a record is {brief(record)}. It must be an object, such as {{"text": "…"}} or {{"input_ids": […]}}.'
            )
        if isinstance(record, WholeText):
            return self.read_whole_text(check_text(record["text"]))
        columns, read = rewritten(self._known(record), self.forms)
        verdicts = tuple(name for name in self.verdicts if name in columns and boolean_of(columns[name]) is not None)
        if marked_bad := [name for name in verdicts if not boolean_of(columns[name])]:
            return Parsed(None, ((Kind.MARKED_BAD, marked_bad[0]),))
        refuse_other_meanings(columns, self.read_by_the_loss)
        images = self._take_images(columns) if self.sees else None
        read.update(verdicts, _IMAGES if images is not None else ())
        keys = tuple(key for key in record if _name_of(self, key) not in read) if read else tuple(record)
        parsed = self.read(keys, columns | {_HAS_IMAGES: images} if images else columns, vocab)
        return parsed if images is None else parsed._replace(images=images)

    def _take_images(self, columns: dict[str, Any]) -> list[Any] | None:
        """Beside plain text, `image` is most often a web page's address, and is left among the columns."""
        if not self.expects_images and _formats("text" if self.text else self.format, tuple(columns))[:1] == ("text",):
            return None
        given = [listed(unpacked(columns.pop(name))) for name in _IMAGES if name in columns]
        if len(given) > 1 and all(given):
            raise UserError("the record has both images and image. Keep one.")
        return max(given, key=len, default=None)

    def read_whole_text(self, text: str) -> Parsed:
        return Parsed(text)

    def read(self, keys: tuple[str, ...], columns: dict[str, Any], vocab: int) -> Parsed:
        """`keys` are all the record's, as it spells them. `columns` has those that are known and not null."""
        found = _formats("text" if self.text else self.format, tuple(columns))
        if len(found) > 1:  # a table that mixes formats has empty cells for the others
            found = tuple(kind for kind in found if any(columns[name] != "" for name in FORMATS[kind])) or found
        if found == ("alpaca", "text") and _is_rendering(columns):
            found = ("text",)  # Alpaca's own files have each record rendered, which is what TRL trains
        if "sequences" in columns and (not found or are_records(columns["sequences"])):
            return self._read_sequences(keys, columns, vocab, found)
        if not GUARDED.isdisjoint(columns):
            prompted = not found or found[0] != "text"
            refuse_other_objectives(columns, prompted, partial(self._trains, found, columns))
        if not found:
            raise UserError(f"the record has the columns {self.listed(keys, columns)}. It needs {self._needs()}")
        weight, findings = self.weight_of(columns), _findings(self, found, keys)
        if found[0] == "input_ids":
            return Parsed(read_tokens(columns, vocab, weight), findings)
        if "loss_mask" in columns:
            raise SettingError(
                "the record has a loss_mask, which needs input_ids. Mark a reply with train: false, or set "
                "data.ignore_columns=[loss_mask]."
            )
        return Parsed(_content(found[0], columns, self.ignored), findings, weight)

    def read_items(self, items: dict[str, Any], columns: dict[str, Any], vocab: int) -> tuple[tuple[str, Parsed], ...]:
        """Each as a record of SFT, within a record that has these `columns`."""
        inherited = {name: columns[name] for name in OF_CHATS if name in columns}
        inherited |= {"images": columns[_HAS_IMAGES]} if _HAS_IMAGES in columns else {}
        inherited |= {self.weight: columns[_WEIGHT]} if self.weight and _WEIGHT in columns else {}
        found = []
        for name, item in items.items():
            with naming(name):
                found.append((name, self.parse(as_record(item, inherited, self.name_of), vocab)))
        return tuple(found)

    def _read_sequences(
        self, keys: tuple[str, ...], columns: dict[str, Any], vocab: int, others: tuple[str, ...]
    ) -> Parsed:
        if others:
            raise SettingError(
                f"the record has both sequences and {FORMATS[others[0]][0]}. Name one in data.ignore_columns."
            )
        refuse_other_objectives(columns, True, lambda _: False)
        ignored = (key for key in keys if self.name_of(key) not in ("sequences", *OF_CHATS, _WEIGHT))
        items = self.read_items(items_of("sequences", columns["sequences"], "sequence"), columns, vocab)
        return Parsed(None, tuple((Kind.IGNORED_COLUMN, key[:80]) for key in ignored), finish=_as_tree, items=items)

    def images_of(self, columns: dict[str, Any]) -> list[Any] | None:
        return columns.get(_HAS_IMAGES)

    def _known(self, record: dict[str, Any]) -> dict[str, Any]:
        """Columns in any letter case. A null is no column: tables write it for cells that a record lacks."""
        columns: dict[str, Any] = {}
        for key, value in record.items():
            name = _name_of(self, key)
            if name and value is not None and (name in _MAY_BE_EMPTY or value != ""):
                value = unpacked(value) if name in _NESTED else value
                if columns.setdefault(name, value) is not value and columns[name] != value:
                    raise UserError(f"the record has {name} twice, once as {brief(key)}. Keep one.")
        return columns

    def listed(self, keys: tuple[str, ...], columns: dict[str, Any]) -> str:
        """For a message."""
        return brief([f"{key} (null)" if self.wants(key) and self.name_of(key) not in columns else key for key in keys])

    def weight_of(self, columns: dict[str, Any]) -> Weight:
        if _WEIGHT not in columns:
            if self.weight is None or self.weight_optional:
                return 1.0
            raise UserError(f"the record has no {brief(self.weight)}, which is the data.weight_column.")
        if isinstance(given := unpacked(columns[_WEIGHT]), list):
            return np.array([number_of(f"a value of {self.weight}", value) for value in given])
        return number_of(str(self.weight), given)

    def _trains(self, formats: tuple[str, ...], columns: dict[str, Any], reply: str) -> bool:
        """Tokens can't be read here, but the columns that they were made from may be beside them."""
        if self.text:
            return True
        readable = [name for name in formats if name != "input_ids"]
        content = _content(readable[0], columns, self.ignored) if readable else ""
        if isinstance(content, Chat):
            trained = (message for message, weight in zip(content.messages, content.weights, strict=True) if weight)
            return any(reply in message["content"] for message in trained)
        return reply in (content if isinstance(content, str) else content.text[content.start :])

    def _needs(self) -> str:
        if self.text:
            return f"{brief(self.text)}, which is the text_column."
        if self.format != "auto":
            return f"{' and '.join(FORMATS[self.format])}, since the format is {self.format}."
        return (
            "input_ids or text; messages or conversations; prompt and completion; instruction and output; or "
            "sequences. data.text_column names another column of text."
        )


def _as_tree(items: list[list[Document]]) -> list[Document]:
    """A tree with one leaf is a plain document."""
    return items[0] if len(items) == 1 and len(items[0]) == 1 else numbered(items)


def normalized(column: str) -> str:
    return column.strip().lower()


# The records of a file mostly have the same columns, so what depends only on their names is worked out once.


@lru_cache(1024)
def _name_of(columns: Columns, key: str) -> str | None:
    """Under which the parser knows a column; None if it has no use for it."""
    name = normalized(key)
    if columns.text and name == normalized(columns.text):
        return "text"
    if columns.weight and name == normalized(columns.weight):
        return _WEIGHT
    return name if columns.knows(name) and name not in columns.ignored else None


@lru_cache(256)
def _formats(asked: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name, needs in FORMATS.items() if asked in ("auto", name) and set(needs) <= set(names))


@lru_cache(256)
def _findings(columns: Columns, formats: tuple[str, ...], keys: tuple[str, ...]) -> tuple[Finding, ...]:
    kind = formats[0]
    used = {*FORMATS[kind], *_OPTIONAL[kind], _WEIGHT}
    findings = [(Kind.IGNORED_COLUMN, key[:80]) for key in keys if _name_of(columns, key) not in used]
    if columns.weight and _WEIGHT not in (_name_of(columns, key) for key in keys):
        findings.append((Kind.NOTE, f"there is no {columns.weight}, so the weight is 1"))
    return tuple(findings)


def _content(kind: str, columns: dict[str, Any], ignored: tuple[str, ...]) -> Text:
    match kind:
        case "text":
            return check_text(text_of("text", columns["text"]))
        case "alpaca":
            return from_alpaca(columns, columns["output"])
        case "completion":
            sides = {name: messages_or_text(name, columns[name]) for name in FORMATS[kind]}
            if any(isinstance(side, list) for side in sides.values()) or needs_a_template(columns, sides["prompt"]):
                return from_completion(columns | sides, ignored)
            return Completion(check_text(sides["prompt"] + sides["completion"]), len(sides["prompt"]))
    return from_messages(columns, FORMATS[kind][0], ignored)


def needs_a_template(columns: dict[str, Any], prompt: str) -> bool:
    """Whether the record says more than plain strings can, and its `prompt` has not been through a template yet."""
    system = str(columns.get("system", "")).strip()
    if not _CHAT_MARKERS.search(prompt):
        return system not in prompt or any(columns.get(name) for name in (*OF_CHATS[1:], "history", _HAS_IMAGES))
    if system not in prompt:
        raise SettingError(
            "the prompt has been through a chat template, and lacks the system message beside it. Give the prompt as "
            "messages, or set data.ignore_columns=[system]."
        )
    return False


def _is_rendering(columns: dict[str, Any]) -> bool:
    return all(str(columns[name]).strip() in str(columns["text"]) for name in FORMATS["alpaca"])


def messages_or_text(name: str, value: Any) -> Any:
    """A completion may well be JSON. It is taken for messages only if it is a list of them."""
    inner = unpacked(value)
    if isinstance(inner, list) and inner and all(map(_is_message, inner)):
        return inner
    if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
        raise UserError(f"{name} is {brief(value)}: messages as Python prints them. Save them as JSON.")
    return value if isinstance(value, list) else text_of(name, value)


def _is_message(item: Any) -> bool:
    keys = set(map(normalized, item)) if isinstance(item, dict) else set()
    return "role" in keys or keys >= {"from", "value"} or keys >= {"type", "call_id"} or keys >= {"type", "summary"}


def check_text(text: str) -> str:
    if len(text) > MAX_RECORD:
        raise UserError(f"a record is over {MAX_RECORD:,} characters. Split it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end + 20]
        raise UserError(f"the text is not valid UTF-8 at {brief(near)}. Save the file as UTF-8.") from None
    return text
