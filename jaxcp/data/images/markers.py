"""Which of a record's images stands where in its conversation."""

import re
from dataclasses import replace
from typing import Any

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import IMAGE, IMAGE_PARTS, MARKER, Message
from jaxcp.errors import UserError
from jaxcp.formatting import amount

_PLACES = re.compile(f"{IMAGE}|{MARKER}")


def has_image_parts(chat: Chat) -> bool:
    return any(IMAGE_PARTS in message for message in chat.messages)


def has_markers(chat: Chat) -> bool:
    return any(MARKER in message["content"] for message in chat.messages if message["role"] != "assistant")


def place_images(chat: Chat, column: list[Any]) -> tuple[Chat, list[Any]]:
    """The conversation with `IMAGE` in each image's place, and the images in that order.

    A part may hold its own image, or its `index` in the column. Other parts and markers take the column's in turn.
    A marker in a reply is text, unless it takes that one too for the column's images to have a place each.
    """
    messages, everywhere = _with_places(chat.messages, in_replies=False), _with_places(chat.messages, in_replies=True)
    if (places := _places(messages)) and len(column) == sum(map(_is_open, _places(everywhere))):
        messages, places = everywhere, _places(everywhere)
    if (
        not places
        and (asked := next((n for n, each in enumerate(messages) if each["role"] == "user"), None)) is not None
    ):
        places = [None] * len(column)  # as in TRL, they go before the first question
        messages[asked] |= {"content": IMAGE * len(column) + messages[asked]["content"]}
    wanting = [number for number, place in enumerate(places) if _is_open(place)]
    taken = [turn if places[number] is None else places[number] for turn, number in enumerate(wanting)]
    if set(taken) != set(range(len(column))):
        raise UserError(
            f"the record has {amount(len(column), 'image')} in its column, and its messages have "
            f"{amount(len(wanting), 'place')} for them. Each needs a part of the type image, or {MARKER} in the text."
        )
    for number, index in zip(wanting, taken, strict=True):
        places[number] = column[index]
    messages = [{key: value for key, value in message.items() if key != IMAGE_PARTS} for message in messages]
    return replace(chat, messages=messages, in_parts=True), places


def _with_places(messages: list[Message], in_replies: bool) -> list[Message]:
    """Each marker becomes a part with no image of its own."""

    def placed(message: Message) -> Message:
        parts = iter(message.get(IMAGE_PARTS, ()))
        places = [next(parts, None) if found == IMAGE else None for found in _PLACES.findall(message["content"])]
        return message | {"content": message["content"].replace(MARKER, IMAGE), IMAGE_PARTS: places}

    return [placed(each) if in_replies or each["role"] != "assistant" else dict(each) for each in messages]


def _places(messages: list[Message]) -> list[Any]:
    return [place for message in messages for place in message.get(IMAGE_PARTS, ())]


def _is_open(place: Any) -> bool:
    return place is None or isinstance(place, int)
