"""Which of a record's images stands where in its conversation."""

import re
from dataclasses import replace
from typing import Any

from jaxcp.data.chat.conversations import Chat
from jaxcp.data.chat.messages import IMAGE, IMAGE_PARTS, MARKER
from jaxcp.errors import UserError
from jaxcp.formatting import amount

_PLACES = re.compile(f"{IMAGE}|{MARKER}")


def has_image_parts(chat: Chat) -> bool:
    return any(IMAGE_PARTS in message for message in chat.messages)


def has_markers(chat: Chat) -> bool:
    return any(MARKER in message["content"] for message in chat.messages)


def place_images(chat: Chat, column: list[Any]) -> tuple[Chat, list[Any]]:
    """The conversation with `IMAGE` in each image's place, and the images in that order.

    A part may hold its own image, or its `index` in the column. Other parts and markers take the column's in turn.
    """
    places: list[Any] = []
    for message in chat.messages:
        parts = iter(message.get(IMAGE_PARTS, ()))
        places += [next(parts, None) if found == IMAGE else None for found in _PLACES.findall(message["content"])]
    wanting = [number for number, place in enumerate(places) if place is None or isinstance(place, int)]
    taken = [turn if places[number] is None else places[number] for turn, number in enumerate(wanting)]
    if set(taken) != set(range(len(column))):
        raise UserError(
            f"the record has {amount(len(column), 'image')} in its column, and its messages have "
            f"{amount(len(wanting), 'place')} for them. Each needs a part of the type image, or {MARKER} in the text."
        )
    for number, index in zip(wanting, taken, strict=True):
        places[number] = column[index]
    messages = [
        {key: value for key, value in message.items() if key != IMAGE_PARTS}
        | {"content": message["content"].replace(MARKER, IMAGE)}
        for message in chat.messages
    ]
    return replace(chat, messages=messages, in_parts=True), places
