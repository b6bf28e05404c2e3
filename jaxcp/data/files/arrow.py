"""The records of Parquet and Arrow files, one at a time.

`datasets` stores a field whose type varies as JSON text, marked with Arrow's JSON type. Its own decoder is not used,
because it changes what would be trained: 0.3 in a tool's arguments becomes 0.30000000000000004, and since a string that
happens to be JSON is stored without quotes, the replies "3.10" and "true" become 3.1 and True.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

_BATCH_BYTES = 2**22
_TEXT_FIELDS = ("content", "value", "text")
_NEVER_TEXT = (
    "images",
    "image",
    "tools",
    "functions",
    "tool_calls",
    "function_call",
    "arguments",
    "chat_template_kwargs",
)
_PART_TYPE = re.compile(r"(\w+_)?(text|reasoning|thinking|tool_call|image|video|audio)(_\w+)?")
_TOOL_ROLES = ("tool", "ipython", "observation", "function", "tool_response", "function_response")

Decoder = Callable[[Any], Any]


def arrow_records(file: BinaryIO, suffix: str, wanted: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
    """A column that isn't `wanted` holds `...`, and is not decoded."""
    schema, batches = _parquet(file, wanted) if suffix == ".parquet" else _ipc(file)
    unread = {name: ... for name in schema.names if not wanted(name)}
    for batch in batches:
        batch = batch.select([n for n, name in enumerate(batch.schema.names) if wanted(name)])
        size = _rows_at_once(len(batch), batch.nbytes)
        for first in range(0, len(batch), size):
            for record in table_records(batch.slice(first, size)):
                yield record | unread


def table_records(table: Any) -> Iterator[dict[str, Any]]:
    """Of an Arrow table or batch."""
    decoders = [(field.name, _decoder(field.type, field.name.lower() not in _NEVER_TEXT)) for field in table.schema]
    for record in table.to_pylist() if decoders else [{}] * len(table):
        for name, decode in decoders:
            if decode and record[name] is not None:
                record[name] = decode(record[name])
        yield record


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column. A template would print them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _decoder(kind: Any, may_be_text: bool, is_text: bool = True) -> Decoder | None:
    """From what Arrow gives for a value of this type to what was saved; None where they are the same."""
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return _text_or_json if may_be_text and is_text else _json
    if pyarrow.types.is_struct(kind):
        inner = {
            field.name: _decoder(
                field.type, may_be_text and field.name.lower() not in _NEVER_TEXT, field.name.lower() in _TEXT_FIELDS
            )
            for field in kind
        }
        return partial(_object, inner)
    if (
        pyarrow.types.is_nested(kind)
        and hasattr(kind, "value_type")
        and (item := _decoder(kind.value_type, may_be_text))
    ):
        return lambda items: [None if value is None else item(value) for value in items]
    return None


def _object(decoders: dict[str, Decoder | None], stored: dict[str, Any]) -> dict[str, Any]:
    if stored.keys() == {"bytes", "path"}:  # an image of `datasets`, which is known by having both
        return stored
    from_tool = stored.get("role", stored.get("from")) in _TOOL_ROLES
    found = {}
    for key, value in stored.items():
        if value is not None:  # as in `without_nulls`
            decode = decoders[key]
            if decode is _text_or_json and from_tool and '":' in value and '": ' not in value:
                decode = _json  # `datasets` writes no spaces, so this was an object and not text
            found[key] = decode(value) if decode else value
    return found


def _json(stored: str) -> Any:
    try:
        return json.loads(stored)
    except (ValueError, RecursionError):  # `datasets` took it for JSON, such as 007, and left it unquoted
        return stored


def _text_or_json(stored: str) -> Any:
    """Where text is expected, only a string, messages or parts are decoded. Anything else was text as it stands."""
    value = _json(stored)
    listed = value if isinstance(value, list) else [value]
    return value if isinstance(value, str) or any(map(_is_message_or_part, listed)) else stored


def _is_message_or_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    keys, kind = {key.lower() for key in item}, str(item.get("type"))
    is_message = bool(keys & {"role", "from"} and keys & {*_TEXT_FIELDS, "tool_calls", "function_call"})
    return is_message or keys == {"text"} or bool(_PART_TYPE.fullmatch(kind))


def _rows_at_once(rows: int, size: int) -> int:
    return min(max(rows * _BATCH_BYTES // max(size, 1), 1), 1024)


def _parquet(file: BinaryIO, wanted: Callable[[str], bool]) -> tuple[Any, Iterator[Any]]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    sizes = (_rows_at_once(group.num_rows, group.total_byte_size) for group in groups)
    columns = list(filter(wanted, table.schema_arrow.names))
    of_groups = (table.iter_batches(size, [n], columns, use_threads=False) for n, size in enumerate(sizes))
    return table.schema_arrow, itertools.chain.from_iterable(of_groups)


def _ipc(file: BinaryIO) -> tuple[Any, Iterator[Any]]:
    """`datasets` writes Arrow's stream format, and most other programs its file format."""
    import pyarrow.ipc

    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = pyarrow.ipc.open_file(file) if is_file else pyarrow.ipc.open_stream(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
