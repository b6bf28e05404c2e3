"""Records that the model is to continue."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxcp.data.chat.conversations import OF_CHATS, Chat, chat_of, from_alpaca, prompt_of
from jaxcp.data.chat.messages import read_messages
from jaxcp.data.completions.turns import tokens_of
from jaxcp.data.findings import Kind
from jaxcp.data.formats import Columns, Completion, Parsed, check_text, messages_or_text, needs_a_template
from jaxcp.data.forms import SYSTEM, Form
from jaxcp.data.refusals import refuse_unused_columns
from jaxcp.data.tokenized import IGNORE, Document
from jaxcp.errors import UserError

PROMPTS = ("prompt_ids", "prompt", "messages", "conversations", "instruction")


@dataclass(frozen=True)
class PromptColumns(Columns):
    """A record takes the first of `PROMPTS` that it has. Its other columns are for reward functions."""

    tools: tuple[str, ...] = ()  # the run's, as JSON. They take the place of a record's own

    @property
    def verdicts(self) -> tuple[str, ...]:
        return ()

    @property
    def forms(self) -> tuple[Form, ...]:
        return SYSTEM

    def knows(self, name: str) -> bool:
        return name in PROMPTS or super().knows(name)

    def read(self, keys: tuple[str, ...], columns: dict[str, Any], vocab: int) -> Parsed:
        if (name := next((name for name in PROMPTS if name in columns), None)) is None:
            raise UserError(
                f"the record has the columns {self.listed(keys, columns)}. To be continued, it needs prompt_ids, a "
                "prompt, or messages that end before a reply."
            )
        refuse_unused_columns({key: value for key, value in columns.items() if key.rstrip("s") in _SENSES})
        used = (name, *(() if name == "prompt_ids" else (*OF_CHATS, "history", "input")))
        ignored = tuple((Kind.IGNORED_COLUMN, key[:80]) for key in keys if self.name_of(key) not in used)
        if name == "prompt_ids":
            return Parsed(_unlabelled([[Document(ids := tokens_of(name, columns[name], vocab), ids)]]), ignored)
        if self.tools:
            columns = columns | {"tools": list(map(json.loads, self.tools)), "functions": []}
        return Parsed(self._text(name, columns), ignored, finish=_unlabelled)

    def _text(self, name: str, columns: dict[str, Any]) -> Completion | Chat:
        if name == "instruction":
            messages = from_alpaca(columns, reply="").messages[:-1]
        elif name != "prompt":
            messages = read_messages(name, columns[name], self.ignored)[0]
        elif isinstance(prompt := messages_or_text(name, columns[name]), list) or needs_a_template(columns, prompt):
            messages = prompt_of(columns, prompt, self.ignored)
        else:
            return Completion(check_text(prompt), len(prompt), ends=False)
        if messages[-1]["role"] == "assistant":
            raise UserError(f"{name} ends with a reply of the assistant's. It must end where the model is to go on.")
        return replace(chat_of(columns, messages, [0.0] * len(messages)), prompted=True)


_SENSES = ("image", "video", "audio", "pixel_value")


def as_prompts(records: Any) -> Any:
    """In a list from a program, a string is a prompt."""
    is_list = isinstance(records, list | tuple)
    return [{"prompt": each} if isinstance(each, str) else each for each in records] if is_list else records


def _unlabelled(texts: list[list[Document]]) -> list[Document]:
    ((prompt,),) = texts
    if not len(prompt.ids):
        raise UserError("the prompt has no tokens, so nothing would predict a completion's first.")
    return [Document(prompt.ids, np.full(len(prompt.ids), IGNORE))]
