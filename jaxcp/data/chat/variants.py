"""Other ways to hand a template the same conversation, for templates that refuse it as it is."""

import hashlib
import itertools
import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import IMAGE, REASONING_PARTS, Message
from jaxcp.data.chat.providers import REASONING_FIELDS

_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")


def variants(chat: Chat) -> Iterator[Chat]:
    """The conversation itself, and then with more and more changes."""
    yield chat
    changes = (
        _with_arguments_as_text,
        _with_null_content,
        _with_empty_part,
        _with_descriptions,
        _with_short_ids,
        _with_empty_tools,
    )
    changes_that_apply = [change for change in changes if change(chat) != chat]
    for count in range(1, len(changes_that_apply) + 1):
        for chosen in itertools.combinations(changes_that_apply, count):
            variant = chat
            for change in chosen:
                variant = change(variant)
            yield variant


def for_template(message: Message, chat: Chat, in_parts: bool) -> Message:
    """As the template is handed it in this variant."""
    calls = message.get("tool_calls")
    if calls and chat.arguments_as_text:
        message = message | {"tool_calls": list(map(_as_text, calls))}
    if calls and not message["content"]:  # templates write a separator after a content that is true, as `[""]` is
        return message | {"content": chat.no_content}
    if not in_parts:
        return message
    first, *rest = ({"type": "text", "text": text} for text in message["content"].split(IMAGE))
    parts = [first, *(part for text in rest for part in ({"type": "image"}, text))]
    return message | {"content": [part for part in parts if part.get("text") != ""] or [first]}


def _as_text(call: dict[str, Any]) -> dict[str, Any]:
    given = call["function"].get("arguments", {})
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def with_reasoning_in(field: str | None, message: Message) -> Message:
    """`field` is the one that the template reads. Where there is none, reasoning parts go into the content."""
    parts = message.get(REASONING_PARTS)
    message = {key: value for key, value in message.items() if key != REASONING_PARTS}
    if field is None:
        return message | {"content": f"<think>\n{parts}\n</think>\n\n{message['content']}"} if parts else message
    thoughts = (x for x in map(message.get, (field, *REASONING_FIELDS)) if x and isinstance(x, str))
    thought = parts or next(thoughts, None)
    return message | {field: thought} if thought else message


def _with_arguments_as_text(chat: Chat) -> Chat:
    return replace(chat, arguments_as_text=any("tool_calls" in message for message in chat.messages))


def _with_null_content(chat: Chat) -> Chat:
    return replace(chat, no_content=None) if _has_bare_call(chat) else chat


def _with_empty_part(chat: Chat) -> Chat:
    """For a template that reads the first part of every message."""
    return replace(chat, no_content=[{"type": "text", "text": ""}]) if _has_bare_call(chat) else chat


def _has_bare_call(chat: Chat) -> bool:
    return any("tool_calls" in message and not message["content"] for message in chat.messages)


def _with_empty_tools(chat: Chat) -> Chat:
    return replace(chat, tools=chat.tools or [])


def _with_descriptions(chat: Chat) -> Chat:
    def described(tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"]
        return tool | {"function": function | {"description": function.get("description") or ""}}

    return replace(chat, tools=chat.tools and list(map(described, chat.tools)))


def _with_short_ids(chat: Chat) -> Chat:
    """Mistral's ids have nine letters and digits. A result that names no known call answers the oldest open one."""
    renamed: dict[str, str] = {}
    unanswered: deque[str] = deque()
    messages = []
    for number, message in enumerate(chat.messages):
        if "tool_calls" in message:
            calls = message["tool_calls"]
            unanswered = deque(_short_id(call.get("id"), (number, n, call)) for n, call in enumerate(calls))
            renamed = {str(call["id"]): new for call, new in zip(calls, unanswered, strict=True) if "id" in call}
            message = message | {
                "tool_calls": [call | {"id": new} for call, new in zip(calls, unanswered, strict=True)]
            }
        elif message["role"] in ("tool", "ipython"):
            given = message.get("tool_call_id")
            answered = renamed.get(str(given)) or (unanswered.popleft() if unanswered else _short_id(given, number))
            message = message | {"tool_call_id": answered}
        messages.append(message)
    return replace(chat, messages=messages)


def _short_id(given: Any, call: object) -> str:
    """It varies from call to call, as a model's own do, and is the same in every run."""
    if isinstance(given, str) and _CALL_ID.fullmatch(given):
        return given
    return hashlib.sha256(ascii(call).encode()).hexdigest()[:9]
