"""The records of a file of any format, one at a time."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from jaxcp.data.files.arrow import arrow_records
from jaxcp.data.files.sources import ARROW, COMPRESSIONS, TABLES, suffix
from jaxcp.data.files.text import JsonStream, delimited_records, whole_text
from jaxcp.errors import UserError, one_line


class Reader:
    def __init__(self, path: Path, wanted: Callable[[str], bool] = lambda _: True) -> None:
        """Columns that aren't `wanted` may be left undecoded."""
        self._path, self._wanted = path, wanted
        self.done: Callable[[], float] = lambda: 0  # the fraction of the file that has been read

    def records(self) -> Iterator[tuple[int, Any]]:
        """Each with the line on which it starts, or in Parquet and Arrow with its row's number."""
        import pyarrow  # slow to import

        path, kind = self._path, suffix(self._path)
        codec = COMPRESSIONS.get(path.suffix.lower())

        def open_bytes() -> BinaryIO:
            raw, size = opened.enter_context(path.open("rb")), path.stat().st_size
            self.done = lambda: raw.tell() / max(size, 1)
            return pyarrow.CompressedInputStream(raw, codec) if codec else raw

        def open_text() -> TextIO:
            """A byte that is not UTF-8 is reported where it is used, with its line."""
            return opened.enter_context(io.TextIOWrapper(open_bytes(), "utf-8-sig", "surrogateescape"))

        try:
            with ExitStack() as opened:
                if kind in ARROW:
                    yield from enumerate(arrow_records(open_bytes(), kind, self._wanted), 1)
                elif kind in TABLES:
                    yield from delimited_records(path, open_text, "," if kind == ".csv" else "\t")
                elif kind == ".txt":
                    yield from whole_text(path, open_text())
                else:
                    yield from JsonStream(path, open_text()).records()
        except (OSError, pyarrow.ArrowException, UnicodeDecodeError) as error:
            form = f" as {codec}" if codec else ""
            raise UserError(f"Can't read {path}{form}: {one_line(error)}") from None
