"""The reference model's log-probabilities on disk.

For each row in turn the file has a checksum, and then a float32 for each of the row's labels. Rows are written in any
order, and one counts only if its checksum is right. So a run that is killed keeps those that it has finished, and
damage costs only the rows that it touches.
"""

import os
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxcp.errors import UserError
from jaxcp.runtime.cache import unwritable


@dataclass(frozen=True)
class ReferenceFile:
    path: Path
    labels: np.ndarray  # how many each row has

    @cached_property
    def _offsets(self) -> np.ndarray:
        return 4 * np.r_[0, np.cumsum(self.labels + 1, dtype=np.int64)]

    def checksums(self, rows: np.ndarray) -> np.ndarray:
        """0 for a row that is missing or damaged."""
        if not self.path.exists():
            return np.zeros(len(rows), np.uint32)
        with self.path.open("rb", buffering=0) as file:
            return np.array([self._read(file.fileno(), row)[0] for row in rows], np.uint32)

    def __getitem__(self, row: int) -> np.ndarray:
        with self.path.open("rb", buffering=0) as file:
            checksum, values = self._read(file.fileno(), row)
        if not checksum:
            raise UserError(f"{self.path}, the reference's log-probabilities, was damaged just now. Start again.")
        return np.frombuffer(values, "<f4")

    def __setitem__(self, row: int, logprobs: np.ndarray) -> None:
        values = logprobs.astype("<f4").tobytes()
        try:
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(self._offsets[row])
                file.write(_checksum(values).to_bytes(4, "little") + values)
        except OSError as error:
            raise unwritable(self.path.parent, error) from None

    def _read(self, descriptor: int, row: int) -> tuple[int, bytes]:
        start, end = self._offsets[row : row + 2]
        content = os.pread(descriptor, end - start, start)
        checksum, values = int.from_bytes(content[:4], "little"), content[4:]
        return checksum if checksum == _checksum(values) else 0, values


Reference = ReferenceFile | dict[int, np.ndarray]  # by row. Records that are used once keep theirs in memory


def _checksum(values: bytes) -> int:
    """Never 0, which is what a part of the file that was never written holds."""
    return zlib.crc32(values) | 1
