"""What reading a corpus found that the user should know."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

_MOST = 200  # of different findings of one kind: records may each have a column of their own
_NAMED_BAD = 5


class Kind(StrEnum):
    NOTE = "note"
    IGNORED_COLUMN = "ignored column"
    DROPPED = "dropped"  # by the chat template
    KEPT = "kept"  # by the chat template, in a reply that is trained
    CONVERSATION = "conversation"
    MARKED_BAD = "marked bad"  # by `label: false`
    WITHOUT_IMAGE = "without image"  # a sign of one, in a record that has none. It is harmless if no record has any


Finding = tuple[Kind, str]


class Occurrences(NamedTuple):
    records: int
    file: int  # this and the line are the first record's
    line: int


@dataclass
class Findings:
    """It is stored as JSON."""

    found: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # `Occurrences`, by kind and text
    bad_count: int = 0  # of the records that `data.bad_rows=skip` left out
    first_bad: list[tuple[int, int, str]] = field(default_factory=list)  # their file, line and cause

    def add(self, findings: Iterable[Finding], file: int, line: int) -> None:
        for kind, text in findings:
            of_kind = self.found.setdefault(kind, {})
            if text in of_kind:
                of_kind[text][0] += 1
            elif len(of_kind) < _MOST:
                of_kind[text] = [1, file, line]

    def add_bad(self, file: int, line: int, cause: str) -> None:
        self.bad_count += 1
        if len(self.first_bad) < _NAMED_BAD:
            self.first_bad.append((file, line, cause))

    def of(self, kind: Kind) -> dict[str, Occurrences]:
        return {text: Occurrences(*numbers) for text, numbers in sorted(self.found.get(kind, {}).items())}
