"""Tokenized documents on disk.

A corpus is a folder, named by a digest of what it was made from, with two files:

    tokens.bin      int32 [token, 2]: each token's id and unshifted label
    documents.bin   one `_ENTRY` for each document
"""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from jaxcp.data.formats import IGNORE, Document
from jaxcp.errors import UserError

FORMAT = 1  # part of the digest: raise it when the same files would give other bytes here

_ENTRY = np.dtype([("length", "<i4"), ("targets", "<i4"), ("file", "<i4"), ("line", "<i8"), ("joined", "?")])


class Record(NamedTuple):
    file: int
    line: int
    documents: list[Document]


@dataclass(frozen=True)
class Corpus:
    folder: Path
    files: list[Path]

    def documents(self) -> np.ndarray:
        """The index. `targets` counts labels that something predicts; `joined` is of the same record as the last."""
        return np.fromfile(self.folder / "documents.bin", _ENTRY)

    def tokens(self) -> np.ndarray:
        """A new mapping. The pages read through it leave the process when it is dropped, so don't keep it."""
        return np.memmap(self.folder / "tokens.bin", "<i4", "r").reshape(-1, 2)


def cache_folder() -> Path:
    folder = Path(os.environ.get("JAXCP_CACHE") or platformdirs.user_cache_dir("jaxcp"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from None
    return folder


def is_whole(folder: Path) -> bool:
    """Cleaners of cache folders delete single files, so a corpus that exists may be damaged."""
    try:
        tokens = int(Corpus(folder, []).documents()["length"].sum(dtype=np.int64))
        return (folder / "tokens.bin").stat().st_size == 8 * tokens
    except FileNotFoundError:
        return False


def write_corpus(folder: Path, records: Iterable[Record]) -> None:
    """Each file appears whole or not at all. Runs that build the same corpus at once write the same bytes."""
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as scratch:
            files = Path(scratch, "tokens.bin"), Path(scratch, "documents.bin")
            with files[0].open("wb") as tokens, files[1].open("wb") as index:
                for file, line, documents in records:
                    for n, document in enumerate(documents):
                        tokens.write(np.stack([document.ids, document.labels], axis=1).astype("<i4").tobytes())
                        targets = np.count_nonzero(document.labels[1:] != IGNORE)
                        index.write(np.array((len(document.ids), targets, file, line, n > 0), _ENTRY).tobytes())
            folder.mkdir(exist_ok=True)
            for built in files:
                built.replace(folder / built.name)
    except OSError as error:
        raise unwritable(folder.parent, error) from None


def unwritable(folder: Path, error: OSError) -> UserError:
    return UserError(f"Can't write the token cache in {folder}: {error.strerror}. Set JAXCP_CACHE to another folder.")
