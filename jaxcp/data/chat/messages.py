"""One message, from any of its spellings to the one that chat templates take."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from jaxcp.config.fields import listed
from jaxcp.data.chat.flags import message_weight, refuse_flagged_part
from jaxcp.data.chat.providers import NAMES_OF_ARGUMENTS, REASONING_FIELDS, ROLES, as_messages, as_part
from jaxcp.data.values import number_of, text_of, unpacked
from jaxcp.errors import SettingError, UserError, brief

Message = dict[str, Any]

REASONING_PARTS = "reasoning_parts"  # where a message keeps their text until the template is known
REASONING_KEYS = frozenset((REASONING_PARTS, *REASONING_FIELDS))

MARKER = "<image>"  # where an image stands, as people write it in a message's text
IMAGE = "<image_v8wkq>"  # stands in a message's text for a part of the type image
IMAGE_PARTS = "image_parts"  # where a message keeps, for each of those, its own image, its index, or None

_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "tool_call")
_PART_BODIES = ("text", "value", "thinking", "reasoning", "content")
_MEDIA = frozenset(("image", "images", "image_url", "video", "videos", "audio", "audios"))


def read_messages(column: str, value: Any, ignored: Collection[str]) -> tuple[list[Message], list[float]]:
    """With each one's weight in the loss. Logs give a turn's reasoning, its text and its calls apart: they join."""
    messages: list[Message] = []
    weights: list[float] = []
    for name, message in _each_message(column, list_of(column, value), ignored):
        if is_call := message["role"] == "tool_call":
            message["role"] = "assistant"
        weight = message_weight(name, message, message["role"] == "assistant")
        if messages and weights[-1] == weight and _can_join(messages[-1], message, is_call):
            messages[-1] = _joined(messages[-1], message)
        else:
            messages.append(message)
            weights.append(weight)
    if not messages:
        raise UserError(f"{column} is empty. It needs at least one message.")
    return messages, weights


def function_of(name: str, given: Any) -> dict[str, Any]:
    """A tool or a call, in the wrapping that templates expect, and with its arguments as an object."""
    given = unpacked(given)
    wrapped = given if isinstance(given, dict) and "function" in given else {"type": "function", "function": given}
    function = wrapped["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f'{name} has {brief(given)}. It must be JSON with a name, such as {{"name": "f", …}}.')
    nested = ("arguments", "parameters")
    return wrapped | {"function": {key: unpacked(x) if key in nested else x for key, x in function.items()}}


def list_of(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise UserError(f"{name} is {brief(value)}. It must be a list, or in a table the JSON of one.")
    return value


def _each_message(column: str, items: list[Any], ignored: Collection[str]) -> Iterator[tuple[str, Message]]:
    """With its name, for errors."""
    for number, item in enumerate(map(unpacked, items)):
        name = f"{column}[{number}]"
        for message in as_messages(_keys(item, ignored) if isinstance(item, dict) else {}):
            yield name, _message(name, item, message, ignored)


def _can_join(reply: Message, later: Message, is_call: bool) -> bool:
    if not reply["role"] == later["role"] == "assistant":
        return False
    if not reply["content"] and "tool_calls" not in reply:
        return not _reasoning(reply) or _reasoning(later).keys() <= _reasoning(reply).keys()
    return is_call and not (_reasoning(reply) and _reasoning(later))  # a message has room for one piece of reasoning


def _joined(reply: Message, later: Message) -> Message:
    thoughts = {key: f"{reply[key]}\n\n{x}" if reply.get(key) else x for key, x in _reasoning(later).items()}
    calls = [*reply.get("tool_calls", []), *later.get("tool_calls", [])]
    content = {"content": reply["content"] + later["content"]}
    return later | reply | thoughts | content | ({"tool_calls": calls} if calls else {})


def _reasoning(message: Message) -> Message:
    """`true` is a switch, and no reasoning."""
    return {key: message[key] for key in REASONING_KEYS if message.get(key) and message[key] is not True}


def _message(name: str, given: Any, message: Message, ignored: Collection[str]) -> Message:
    """`given` is the item as the data has it, for errors."""
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", None))
    if not isinstance(role, str):
        raise UserError(f"{name} is {brief(given)}. It needs role and content, or ShareGPT's from and value.")
    role = ROLES.get(role := role.strip().lower(), role)
    if role not in _KNOWN_ROLES:
        raise UserError(f"{name} has the role {brief(role)}. The known ones are {', '.join([*_KNOWN_ROLES, *ROLES])}.")
    if message:
        _refuse_media(name, message)
        message |= {key: _thought(name, key, value) for key, value in _reasoning(message).items()}
    calls = _calls(name, message.pop("tool_calls", None) or message.pop("function_call", None))
    if role == "tool" and _is_result(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list) and (role != "tool_call" or all(map(_is_part, content))):
        content, reasoning, called, images = _parts(name, content, ignored)
        message |= {IMAGE_PARTS: images} if images else {}
        calls += called
        role = "tool_call" if role == "assistant" and called and not content else role
        message |= {REASONING_PARTS: reasoning} if reasoning else {}
    if role == "tool_call":
        calls, content = calls + _calls(name, content), ""
    if calls:
        message["tool_calls"] = calls
    elif (content is None and not _reasoning(message)) or role == "tool_call":
        raise UserError(f"{name} is {brief(given)}. It needs content, or tool_calls.")
    if role not in ("assistant", "tool_call") and (calls or REASONING_PARTS in message):
        raise UserError(f"{name} has reasoning or a tool call, which only the assistant's messages can have.")
    return {"role": role, "content": "" if content is None else text_of(f"the content of {name}", content)} | message


def _refuse_media(name: str, message: Message) -> None:
    for key in sorted(_MEDIA.intersection(message)):
        if unpacked(message[key]):
            raise SettingError(
                f"{name} has {key}, and this run would train on its text alone. To train without it, set "
                f"data.ignore_columns=[{key}]."
            )


def _thought(name: str, key: str, value: Any) -> Any:
    """Templates skip reasoning that is not a string."""
    if isinstance(value, list | dict):
        text, reasoning, _, images = _parts(f"the {key} of {name}", listed(value), ())
        if images:
            raise UserError(f"the {key} of {name} has an image. Put it in the content.")
        return reasoning + text
    return value


def _keys(given: dict[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    """In lower case, and without the null ones."""
    kept = {key.lower(): value for key, value in given.items() if value is not None}
    return {key: value for key, value in kept.items() if key not in ignored} if ignored else kept


def _calls(name: str, given: Any) -> list[dict[str, Any]]:
    if not given or not (calls := unpacked(given)):
        return []
    return [_with_arguments(function_of(f"a tool call of {name}", call)) for call in listed(calls)]


def _with_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Templates read `arguments` alone, and would train a call that has them under another name as one without."""
    function = dict(call["function"])
    if key := next((key for key in NAMES_OF_ARGUMENTS if function.get(key) is not None), None):
        function["arguments"] = unpacked(function[key] if key == "arguments" else function.pop(key))
    if isinstance(text := function.get("arguments"), str) and text.startswith('"{'):  # encoded twice
        with suppress(ValueError):
            function["arguments"] = unpacked(json.loads(text))
    return call | {"function": function, "type": call.get("type", "function")}


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and "name" not in item and any(key in item for key in _PART_BODIES)


def _is_result(content: Any) -> bool:
    """A tool may answer with any JSON. A list is its answer unless it holds text, or parts that say their type."""
    if isinstance(content, list):
        return not all(isinstance(item, str) for item in content) and not any(map(_is_typed_part, content))
    return isinstance(content, dict | float | bool)


def _is_typed_part(item: Any) -> bool:
    kinds = ("text", "image", "audio", "video")
    return isinstance(item, dict) and ((as_part(item) or {}).get("type") in kinds or item.keys() == {"text"})


def _parts(name: str, parts: list[Any], ignored: Collection[str]) -> tuple[str, str, list[dict[str, Any]], list[Any]]:
    """The text, the reasoning, the tool calls and the images."""
    texts, thoughts, calls, images = [], [], [], []
    for given in parts:
        if (part := as_part(_keys(given, ignored)) if isinstance(given, dict) else {"text": given}) is None:
            continue
        refuse_flagged_part(name, part)
        kind = part.get("type", "image" if "image" in part else "text")
        body = next((part[key] for key in _PART_BODIES if key in part), None)
        has_media = kind == "image" or any(part.get(key) for key in _MEDIA)
        if has_media and str(part.get("text", "")).strip() not in ("", MARKER):
            raise UserError(f"{name} has the part {brief(given)}, with text and more. Give each a part of its own.")
        if kind == "tool_call":
            calls += _calls(name, body or part.get("tool_call") or {k: x for k, x in part.items() if k != "type"})
        elif kind == "image":
            texts.append(IMAGE)
            images.append(_image_of(name, part))
        elif kind == "text" and isinstance(body, str):
            texts.append(body)
        elif kind == "reasoning" and isinstance(body, str | list):
            thoughts.append(_thought(name, "reasoning", body))
        elif "type" in part and kind in ("text", "reasoning"):
            raise UserError(f"{name} has the part {brief(given)}, whose text is missing or is not a string.")
        else:
            raise UserError(
                f"{name} has the part {brief(given)}. Only text, image, reasoning and tool_call parts are taken, "
                'such as {"type": "text", "text": …}.'
            )
    return "".join(texts), "\n\n".join(filter(None, thoughts)), calls, images


def _image_of(name: str, part: dict[str, Any]) -> Any:
    """What says where it is; or its index in the record's images; or None for the next of those."""
    own = {
        key: value
        for key, value in part.items()
        if key not in ("type", "index", "detail", "cache_control") and value != ""
    }
    if resized := sorted(own.keys() & {"resized_height", "resized_width", "min_pixels", "max_pixels"}):
        raise SettingError(
            f"an image of {name} has {resized[0]}, but data.image_processor sizes all images alike. To train without "
            f"it, set data.ignore_columns=[{resized[0]}]."
        )
    if own or part.get("index", "") == "":
        return own or None
    if not (index := number_of(f"the index of an image of {name}", part["index"])).is_integer():
        raise UserError(f"an image of {name} has the index {index}. It must be a whole number.")
    return int(index)
