"""Tokenized documents on disk.

A corpus is a folder, named by a digest of what it was made from, with these files:

    tokens.bin      int32 [token, 2]: each token's id and unshifted label
    weights.bin     float32 [token]: the labels' weights, where 0 stands for 1. Empty if no label has another
    columns.bin     float32 [token, column]: the values that a loss reads. Empty if it reads none
    documents.bin   one `_ENTRY` for each document
    digest          the SHA-256 of the tokens, labels, weights, columns and images, which checkpoints record
    notes.json      the `Findings`
    checksums       the size and CRC-32 of each of the others, checked whenever the corpus is opened

Three more hold its images: see `jaxcp.data.images.store`.
"""

import hashlib
import json
import shutil
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from jaxcp.data.findings import Finding, Findings
from jaxcp.data.images.sources import Stamp
from jaxcp.data.images.store import VIEW, ImageWriter, changes
from jaxcp.data.images.tokens import RecordImages
from jaxcp.data.tokenized import IGNORE, Document
from jaxcp.runtime.cache import CORPUS_FILES, hold, size_limit, trim, unwritable

FORMAT = 10  # part of the folder's name: raise it when the same files would give other bytes here

_ENTRY = np.dtype(
    [
        *(("length", "<i4"), ("targets", "<i4"), ("file", "<i4"), ("line", "<i8"), ("joined", "?"), ("prompted", "?")),
        *(("reward", "<f8"), ("cut_off", "<f4")),
    ]
)
_PACK_ENTRY = struct.Struct("<iiiq??df").pack
_BLOCK = 2**20  # tokens


class TokenizedRecord(NamedTuple):
    file: int
    line: int
    documents: list[Document]
    prompted: bool  # a conversation or completion, whose later part makes no sense without its start
    findings: Iterable[Finding] = ()
    bad: str | None = None  # why it was skipped
    images: tuple[RecordImages, np.ndarray] | None = None  # with where each view begins among the record's tokens
    stamps: Sequence[Stamp] = ()


@dataclass(frozen=True)
class Corpus:
    folder: Path
    files: list[Path]

    def documents(self) -> np.ndarray:
        """The index. `targets` counts trained labels. `joined` is set where a document continues the same record."""
        return np.fromfile(self.folder / "documents.bin", _ENTRY)

    def tokens(self) -> np.ndarray:
        """A new mapping. The pages read through it leave the process when it is dropped, so don't keep it."""
        return np.memmap(self.folder / "tokens.bin", "<i4", "r").reshape(-1, 2)

    def weights(self) -> np.ndarray | None:
        """A new mapping, like `tokens`, in which 0 stands for 1. None if every weight is 1."""
        path = self.folder / "weights.bin"
        return np.memmap(path, "<f4", "r") if path.stat().st_size else None

    def columns(self, count: int) -> np.ndarray:
        """A new mapping, like `tokens`."""
        return np.memmap(self.folder / "columns.bin", "<f4", "r").reshape(-1, count) if count else np.zeros((0, 0))

    def views(self) -> np.ndarray:
        return np.fromfile(self.folder / "views.bin", VIEW)

    def count_labels(self, token: int) -> int:
        starts = range(0, len(self.tokens()), _BLOCK)
        return sum(int(np.count_nonzero(self.tokens()[start : start + _BLOCK, 1] == token)) for start in starts)

    def findings(self) -> Findings:
        return Findings(**json.loads((self.folder / "notes.json").read_bytes()))

    def digest(self) -> str:
        """Of the tokens, labels and weights, however their files were spelled."""
        return (self.folder / "digest").read_text()


def open_corpus(folder: Path, files: list[Path], records: Callable[[], Iterable[TokenizedRecord]]) -> Corpus:
    """Builds it from `records` if it is missing or damaged. Of processes that start together, only one does so.

    If an image file has changed, the corpus goes to another folder, since a run may still be reading the old one.
    """
    limit = size_limit()
    hold(folder)
    while (whole := _is_whole(folder)) and (state := changes(folder)):
        hold(folder := folder.with_name(f"jaxcp-{state[:32]}"))
    if not whole:
        try:
            with filelock.FileLock(folder.with_suffix(".lock")):
                if not _is_whole(folder):
                    _build(folder, records())
        except OSError as error:
            raise unwritable(folder.parent, error) from None
    trim(folder.parent, limit)
    return Corpus(folder, files)


def write_corpus(folder: Path, files: list[Path], records: Iterable[TokenizedRecord]) -> Corpus:
    """One that is used once, outside the cache."""
    _write(folder, records)
    return Corpus(folder, files)


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "checksums").read_bytes() == _checksums(folder)
    except OSError:
        return False


def _checksums(folder: Path) -> bytes:
    lines = []
    for name in sorted(set(CORPUS_FILES) - {"checksums"}):
        with (folder / name).open("rb") as file:
            crc = 0
            while block := file.read(2**20):
                crc = zlib.crc32(block, crc)
            lines.append(f"{name} {file.tell()} {crc:08x}\n")
    return "".join(lines).encode()


def _build(folder: Path, records: Iterable[TokenizedRecord]) -> None:
    """Files are replaced one by one, so that a run which is reading a damaged corpus never finds one missing."""
    scratch = folder.with_suffix(".partial")
    try:
        _write(scratch, records)
        folder.mkdir(exist_ok=True)
        for name in CORPUS_FILES:
            (scratch / name).replace(folder / name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write(folder: Path, records: Iterable[TokenizedRecord]) -> None:
    folder.mkdir(exist_ok=True)
    digest, findings = hashlib.sha256(), Findings()
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "weights.bin").open("wb") as weights,
        (folder / "columns.bin").open("wb") as columns,
        (folder / "documents.bin").open("wb") as index,
        ImageWriter(folder) as image_files,
    ):
        for file, line, documents, prompted, found, bad, images, stamps in records:
            image_files.stamp(stamps)
            if images:
                digest.update(image_files.add(images[0], tokens.tell() // 8 + images[1]))
            findings.add(found, file, line)
            if bad:
                findings.add_bad(file, line, bad)
            for n, document in enumerate(documents):
                pairs = np.array([document.ids, document.labels], "<i4").tobytes("F")
                digest.update(pairs)
                if document.weights is not None:
                    weights.seek(tokens.tell() // 2)  # what is passed over reads as 0, and takes no room
                    weights.write(own := document.weights.astype("<f4").tobytes())
                    digest.update(own)
                if document.columns is not None:  # a record's last document has them, so the file is long enough
                    columns.seek(tokens.tell() // 2 * document.columns.shape[1])
                    columns.write(own := document.columns.astype("<f4").tobytes())
                    digest.update(own)
                tokens.write(pairs)
                targets = np.count_nonzero(document.labels[1:] != IGNORE)
                index.write(_PACK_ENTRY(len(document.ids), targets, file, line, n > 0, prompted, *document.outcome))
        if weights.tell():
            weights.truncate(tokens.tell() // 2)
    (folder / "notes.json").write_text(json.dumps(asdict(findings)))
    (folder / "digest").write_text(digest.hexdigest())
    (folder / "checksums").write_bytes(_checksums(folder))
