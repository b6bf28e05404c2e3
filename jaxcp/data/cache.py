"""Tokenized documents, on disk or in memory.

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
import io
import json
import shutil
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import numpy as np

from jaxcp.data.files.sources import place
from jaxcp.data.findings import Finding, Findings
from jaxcp.data.images.sources import Stamp
from jaxcp.data.images.store import VIEW, changes, write_images
from jaxcp.data.tokenized import IGNORE, Document, Node
from jaxcp.runtime.cache import CORPUS_FILES, hold, size_limit, trim, unwritable

FORMAT = 12  # part of the folder's name: raise it when the same files would give other bytes here

_ENTRY = np.dtype(
    [
        *(("length", "<i4"), ("targets", "<i4"), ("file", "<i4"), ("line", "<i8"), ("joined", "?"), ("prompted", "?")),
        *(("reward", "<f8"), ("cut_off", "<f4"), *((name, "<i4") for name in ("completion", "turn", *Node._fields))),
    ]
)
_PACK_ENTRY = struct.Struct("<iiiq??df7i").pack
_BLOCK = 2**20  # tokens


class TokenizedRecord(NamedTuple):
    file: int
    line: int
    documents: list[Document]
    prompted: bool  # a conversation or completion, whose later part makes no sense without its start
    findings: Iterable[Finding] = ()
    bad: str | None = None  # why it was skipped
    pixel_settings: str = ""  # of the processor, if it has images
    stamps: Sequence[Stamp] = ()


@dataclass(frozen=True)
class Corpus:
    files: list[Path]  # that it was read from
    folder: Path | dict[str, bytes]  # or, if it is in memory, what each of its files would hold

    def buffer(self, name: str) -> Any:
        """A new mapping. The pages read through it leave the process when it is dropped, so don't keep it."""
        if isinstance(self.folder, dict):
            return self.folder[name]
        return np.memmap(path, mode="r").data if (path := self.folder / name).stat().st_size else b""

    def documents(self) -> np.ndarray:
        """The index. `targets` counts trained labels. `joined` is set where a document continues the same record."""
        return np.frombuffer(self.buffer("documents.bin"), _ENTRY).copy()

    def place(self, entry: np.void) -> str:
        """Where one of `documents` came from, for a message."""
        return place(self.files[entry["file"]], entry["line"])

    def tokens(self) -> np.ndarray:
        return np.frombuffer(self.buffer("tokens.bin"), "<i4").reshape(-1, 2)

    def weights(self) -> np.ndarray | None:
        """0 stands for 1. None if every weight is 1."""
        return np.frombuffer(content, "<f4") if len(content := self.buffer("weights.bin")) else None

    def columns(self, count: int) -> np.ndarray:
        return np.frombuffer(self.buffer("columns.bin"), "<f4").reshape(-1, count) if count else np.zeros((0, 0))

    def views(self) -> np.ndarray:
        return np.frombuffer(self.buffer("views.bin"), VIEW).copy()

    def count_labels(self, token: int) -> int:
        starts = range(0, len(self.tokens()), _BLOCK)
        return sum(int(np.count_nonzero(self.tokens()[start : start + _BLOCK, 1] == token)) for start in starts)

    def findings(self) -> Findings:
        return Findings(**json.loads(bytes(self.buffer("notes.json"))))

    def digest(self) -> str:
        """Of the tokens, labels and weights, however their files were spelled."""
        return bytes(self.buffer("digest")).decode()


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
    return Corpus(files, folder)


def corpus_in_memory(files: list[Path], records: Iterable[TokenizedRecord]) -> Corpus:
    _write(written := defaultdict[str, io.BytesIO](io.BytesIO), records)
    return Corpus(files, {name: written[name].getvalue() for name in CORPUS_FILES})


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
        scratch.mkdir(exist_ok=True)
        with ExitStack() as files:
            _write({name: files.enter_context((scratch / name).open("wb")) for name in CORPUS_FILES}, records)
        (scratch / "checksums").write_bytes(_checksums(scratch))
        folder.mkdir(exist_ok=True)
        for name in CORPUS_FILES:
            (scratch / name).replace(folder / name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write(files: Mapping[str, IO[bytes]], records: Iterable[TokenizedRecord]) -> None:
    tokens, weights, columns, index = (files[f"{name}.bin"] for name in ("tokens", "weights", "columns", "documents"))
    digest, findings = hashlib.sha256(), Findings()
    for file, line, documents, prompted, found, bad, pixel_settings, stamps in records:
        files["stamps.json"].writelines(json.dumps(stamp).encode() + b"\n" for stamp in stamps)
        if pixel_settings:
            digest.update(pixel_settings.encode() + write_images(files, documents, tokens.tell() // 8))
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
            in_tree = document.completion, document.turn
            if document.node.skipped or document.completion not in (-1, n - 1):  # more than a prompt's completion
                digest.update(repr((in_tree, document.node)).encode())
            tokens.write(pairs)
            sizes, flags = (len(document.ids), np.count_nonzero(document.labels[1:] != IGNORE)), (n > 0, prompted)
            index.write(_PACK_ENTRY(*sizes, file, line, *flags, *document.outcome, *in_tree, *document.node))
    if 0 < weights.tell() < tokens.tell() // 2:
        weights.seek(tokens.tell() // 2 - 1)
        weights.write(b"\0")
    files["notes.json"].write(json.dumps(asdict(findings)).encode())
    files["digest"].write(digest.hexdigest().encode())
