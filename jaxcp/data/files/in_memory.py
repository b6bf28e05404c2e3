"""Records from Python. A dataset becomes a file in the cache, so that a run on it continues like any other."""

import base64
import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxcp.data.files.arrow import table_records, without_nulls
from jaxcp.errors import UserError, one_line
from jaxcp.runtime.cache import hold, token_folder, unwritable


def write_rows(name: str, rows: Iterable[Any]) -> Path:
    """Write a dataset as JSON lines, to a file that stays while this process lives. A string is a record of text."""
    partial = token_folder() / f"jaxcp-{uuid.uuid4().hex}.partial"
    hold(partial)
    try:
        path = _write(name, rows, partial)
        hold(path)
        return partial.replace(path)  # even if it exists: that copy may be damaged
    except OSError as error:
        raise unwritable(partial.parent, error) from None
    finally:
        with suppress(OSError):  # it was renamed, or never made
            partial.unlink()


def _write(name: str, rows: Iterable[Any], partial: Path) -> Path:
    """Returns the path that the file should get, which has its digest."""
    digest = hashlib.sha256()
    with partial.open("wb") as file:
        for text in as_json(name, rows):
            file.write(line := f"{text}\n".encode())
            digest.update(line)
    return partial.with_name(f"{name}-{digest.hexdigest()[:16]}.rows.jsonl")


def as_json(name: str, rows: Iterable[Any]) -> Iterator[str]:
    """Each record, so that it means just what it would in a file."""
    is_table = hasattr(rows, "to_dict") and not hasattr(rows, "features")
    if rows is None or isinstance(rows, Mapping | str | bytes | int | float | Path) or is_table:
        raise UserError(
            f"{name} is a {type(rows).__name__}. Give a list of records or a datasets.Dataset, such as splits['train']."
        )
    for number, record in enumerate(_records(rows)):
        try:
            yield json.dumps({"text": record} if isinstance(record, str) else record, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{name}[{number}] is not a record of plain values: {one_line(error)}.") from None


def _records(rows: Any) -> Iterator[Any]:
    """A `datasets.Dataset` is read as its file would be, unless it has a format or a transform."""
    if not hasattr(rows, "features"):
        yield from rows
    elif hasattr(rows, "format") and rows.format["type"] is None:
        for table in rows.with_format("arrow", columns=rows.format["columns"]).iter(64):
            yield from table_records(table)
    else:
        yield from map(without_nulls, rows)


def _plain(value: Any) -> Any:
    """Arrays become lists, and images base64. Anything else, such as a date, is left as the name of its type."""
    from PIL import Image, ImageOps

    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    with suppress(OSError):  # other bytes, such as sound, are not worth a copy
        if isinstance(value, Image.Image):
            lossless = "PNG" if value.mode in ("RGB", "RGBA", "P", "L", "1") else "TIFF"
            ImageOps.exif_transpose(value).save(encoded := io.BytesIO(), lossless)
            value = encoded.getvalue()
        if isinstance(value, bytes):
            with suppress(Image.DecompressionBombError):  # it is refused when it is read
                Image.open(io.BytesIO(value))
            return {"bytes": base64.b64encode(value).decode()}
    return value.tolist() if hasattr(value, "tolist") else {"type": type(value).__name__}
