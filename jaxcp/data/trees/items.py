"""Records that are lists: `sequences` of SFT's records, and `rollouts` of turns or of conversations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from jaxcp.data.tokenized import Document
from jaxcp.data.values import unpacked
from jaxcp.errors import UserError, brief


@contextmanager
def naming(item: str) -> Iterator[None]:
    """So that a mistake says where in its record it is."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"in {item}, {error}") if item else error from None


def items_of(name: str, value: Any, what: str) -> dict[str, Any]:
    """Each by a name for messages."""
    if not isinstance(items := unpacked(value), list) or not items:
        raise UserError(f"{name} is {brief(items)}. It must be a list with an item for each {what}.")
    return {f"{name}[{number}]": item for number, item in enumerate(items)}


def are_records(value: Any) -> bool:
    """Otherwise a column called `sequences` is something else, such as proteins beside their description."""
    items = unpacked(value)
    return isinstance(items, list) and any(isinstance(x, dict) or are_records(x) for x in map(unpacked, items))


def as_record(item: Any, inherited: dict[str, Any], name_of: Callable[[str], str | None]) -> Any:
    """A bare list is a conversation. The item has the columns of the record round it, unless it has its own."""
    item = {"messages": item} if isinstance(item := unpacked(item), list) else item
    if not isinstance(item, dict):
        return item
    own = {name_of(key) for key, value in item.items() if value is not None}
    if "sequences" in own:
        raise UserError("there are sequences within sequences. Put them all in one list.")
    own |= {"images"} if "image" in own else set()
    given = {key: value for key, value in inherited.items() if name_of(key) not in own}
    return {key: value for key, value in item.items() if key not in given} | given


def numbered(items: list[list[Document]]) -> list[Document]:
    """The sequences of all items. One that packs several documents has them as its turns."""
    return [
        replace(each, completion=number, turn=turn if each.completion < 0 and len(documents) > 1 else each.turn)
        for number, documents in enumerate(items)
        for turn, each in enumerate(documents)
    ]
