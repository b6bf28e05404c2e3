"""The records of JSON, CSV, TSV and plain text files, one at a time, each with the line on which it starts.

`datasets` reads a JSON array whole, `pyarrow` reads none, and neither goes on after a broken line.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jaxcp.errors import UserError, brief, one_line

MAX_RECORD = 2**27  # characters; a million tokens with labels and masks take about a sixth of this
_READ = 2**16
_CONTENT = re.compile(r"[^\s\ufeff]")  # files joined with cat have a BOM in the middle
_DECODER = json.JSONDecoder()


class WholeText(dict[str, str]):
    """The record of a .txt file, which has no columns to choose from."""


class Unreadable(NamedTuple):
    """A broken line, after which the file can still be read."""

    cause: str


def whole_text(path: Path, file: TextIO) -> Iterator[tuple[int, WholeText]]:
    if len(text := file.read(MAX_RECORD + 1)) > MAX_RECORD:
        raise UserError(f"{path} is one document of over {MAX_RECORD:,} characters. Split it into files.")
    if text.strip():
        yield 1, WholeText(text=text)


def delimited_records(path: Path, open_text: Callable[[], TextIO], usual: str) -> Iterator[tuple[int, Any]]:
    """The header shows the delimiter; with one column, it is `usual`."""
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    header_line, lines, start = _from_header(open_text())
    delimiter = next((mark for mark in (usual, *",\t;") if mark in header_line), usual)
    quoted = delimiter != "\t" or _has_quoting(path, lines, start)
    _, lines, line = _from_header(open_text())
    reader = csv.reader(
        lines, delimiter=delimiter, strict=True, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    )
    try:
        header = next(reader)
        if twice := [name for name in header if name.strip() and header.count(name) > 1]:
            raise UserError(f"{path}, line {line}: the header has {brief(twice[0])} twice. Keep one.")
        line = start + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, _record(header, cells, delimiter)
            line = start + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {one_line(error)}. A cell with a quote must be quoted, with its own quotes doubled."
        ) from None


def _from_header(file: TextIO) -> tuple[str, Iterator[str], int]:
    """The first line that is not blank, the lines from that one on, and its number."""
    lines, first, number = iter(lambda: file.readline(MAX_RECORD), ""), "", 0
    while not first.strip(" \t\n,;") and (first := next(lines, "")):
        number += 1
    return first, itertools.chain([first], lines), number


def _has_quoting(path: Path, lines: Iterator[str], start: int) -> bool:
    """Spreadsheets and pandas quote the cells of a TSV file as in CSV. To other programs a quote is plain text.

    So the file is read as quoted until a record shows which it is. Lines that quoting would join, or can't read, are
    plain if each of them is a whole record. `csv`, pandas and `pyarrow` must be told, and join or refuse such lines.
    """
    taken: list[str] = []  # the lines of the record that is being read

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    def are_records() -> bool:
        counts = [line.count("\t") + 1 for line in taken if line.strip()]
        return 2 * counts.count(width) > len(counts) and counts[0] == counts[-1] == width

    reader, width = csv.reader(remembered(), delimiter="\t", strict=True), 0
    try:
        for cells in reader:
            width = width or len(cells)
            if len(taken) > 1 and any('"' in cell and "\n" in cell for cell in cells):
                return True  # it was doubled
            if len(taken) > 1 and width == 1:
                raise UserError(
                    f"{path}, line {start + reader.line_num - len(taken)}: a quote opens here and closes on "
                    "a later line, so these may be one record or several. Save the records as JSON lines."
                )
            if len(taken) > 1:
                return not are_records()
            if '"' in taken[0] and any('"' in cell and cell in taken[0].rstrip("\n").split("\t") for cell in cells):
                return False  # quoting would have doubled that quote
            taken.clear()
    except csv.Error:
        return not are_records()
    return True


def _record(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | Unreadable:
    if len(cells) < len(header) or any(cells[len(header) :]):
        return Unreadable(
            f"the record has {len(cells)} cells, and the header {brief(header)} has {len(header)}. The header must "
            f"come first, and a cell with {brief(delimiter)} needs quotes."
        )
    return dict(zip(header, cells, strict=False))


class JsonStream:
    """Values one after another, or an array of them. It holds about one in memory, even if all are on one line.

    `datasets` reads an array whole, and `pyarrow.json` reads none. Neither goes on after a broken line.
    """

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._buffer, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while first := self._peek():
            if first in (",]" if in_array else "["):
                in_array = first != "]"
                self._advance(self._at + 1)
                continue
            line, value = self._line, self._value()
            # After a broken record the next starts on the next line, unless records are printed over many lines.
            if isinstance(value, Unreadable) and (in_array or self._take_line() == "{"):
                raise UserError(f"{self._path}, line {line}: {value.cause}")
            yield line, value
        if in_array:
            raise UserError(f"{self._path}, line {self._line}: not valid JSON: the array has no closing bracket.")

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (cut_short and self._read_more()):
                    return self._broken(error.msg.removesuffix(" at").removesuffix(" starting"))
            except (RecursionError, ValueError) as error:
                return self._broken(one_line(error))
            else:
                self._advance(end)
                return value

    def _take_line(self) -> str:
        while (end := self._buffer.find("\n", self._at)) < 0 and self._read_more():
            pass
        start = self._at
        self._advance(len(self._buffer) if end < 0 else end)
        return self._buffer[start : self._at].strip()

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while not (content := _CONTENT.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(content.start())
        return content.group()

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """What is held grows fourfold, so that the failed tries at a long record cost less than the last."""
        held = len(self._buffer) - self._at
        if held >= MAX_RECORD:
            raise UserError(f"{self._path}, line {self._line}: a record is over {MAX_RECORD:,} characters. Split it.")
        more = self._file.read(min(max(_READ, 3 * held), MAX_RECORD - held))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _broken(self, why: str) -> Unreadable:
        found = self._buffer[self._at : self._at + 80].partition("\n")[0]
        return Unreadable(
            f"not valid JSON ({why}) in the record that starts {brief(found)}. "
            "The file must be UTF-8, with one JSON object on each line or one array of objects."
        )
