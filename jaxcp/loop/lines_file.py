"""The files of JSON lines that `predict` and `generate` write."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxcp.checkpoints.buckets import commits
from jaxcp.checkpoints.names import PARTIAL
from jaxcp.errors import UserError
from jaxcp.runtime.buckets.addresses import as_given


class Lines:
    """Iterating over it gives a file's lines, even after a later call has replaced the file."""

    def __init__(self, path: Path, content: Any = b"") -> None:
        self.path, self._content = as_given(path), content

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (json.loads(line[0]) for line in re.finditer(rb".+", self._content))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(path={self.path!r})"


class LinesFile(ExitStack):
    """It appears whole, and has one writer at a time. Only process 0 opens it."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self._partial = path, path.with_suffix(PARTIAL)

    def open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(filelock.FileLock(self.path.with_suffix(".lock"), timeout=0))
        except filelock.Timeout:
            raise UserError(
                f"Another command is writing {self.path}. Wait for it, or choose another output_dir."
            ) from None
        self.callback(self._partial.unlink, missing_ok=True)
        self._partial.write_text("")

    def write(self, lines: Iterable[str]) -> None:
        try:
            with self._partial.open("a", encoding="utf-8") as file:
                file.writelines(lines)
        except OSError as error:
            raise UserError(f"Can't write {self.path}: {error.strerror}.") from None

    def finish(self) -> None:
        commits.send(self.path, self._partial)
        self._partial.replace(self.path)

    def content(self) -> Any:
        """Empty on a host that doesn't share the folder."""
        return np.memmap(self.path, mode="r").data if self.path.exists() and self.path.stat().st_size else b""
