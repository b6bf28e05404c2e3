"""Reading, checking and tokenizing files, once."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxcp.data.cache import FORMAT, Corpus, Record, build_once, cache_folder
from jaxcp.data.formats import Document, check_vocabulary, parse_record
from jaxcp.data.records import read_records
from jaxcp.data.sources import suffix
from jaxcp.errors import UserError

_BATCH = 2**20  # characters handed to the tokenizer at once, which spreads them over the cores


class Encoder(Protocol):
    def fingerprint(self) -> str: ...

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...


def load_corpus(files: list[Path], tokenizer: Encoder | None, vocab: int, progress: Callable[[int], None]) -> Corpus:
    """`progress` hears how many records are done, and nothing if the cache has them all."""
    digest = hashlib.sha256(f"{FORMAT} {vocab} {tokenizer and tokenizer.fingerprint()}".encode())
    for path in files:
        try:
            with path.open("rb") as file:
                digest.update(suffix(path).encode() + hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise UserError(f"Can't read {path}: {error.strerror}.") from None
    folder = cache_folder() / digest.hexdigest()[:32]
    build_once(folder, lambda: _records(files, tokenizer, vocab, progress))
    return Corpus(folder, files)


def _records(
    files: list[Path], tokenizer: Encoder | None, vocab: int, progress: Callable[[int], None]
) -> Iterator[Record]:
    done = 0
    for batch in _batches(files, vocab):
        texts = [content for _, _, content in batch if isinstance(content, str)]
        encoded = iter(tokenizer.encode(texts) if texts and tokenizer else [])
        for file, line, content in batch:
            if isinstance(content, str):
                where = f"{files[file]}, line {line}"
                if tokenizer is None:
                    raise UserError(
                        f"{where}: text needs a tokenizer. Set model.tokenizer to a folder, a hub name or bytes."
                    )
                ids = next(encoded)
                check_vocabulary(f"{where}: the tokenized text", ids, vocab)
                content = [Document(ids, ids)]
            yield Record(file, line, content)
        done += len(batch)
        progress(done)


def _batches(files: list[Path], vocab: int) -> Iterator[list[tuple[int, int, str | list[Document]]]]:
    batch, size = [], 0
    for file, path in enumerate(files):
        for line, record in read_records(path, is_text=suffix(path) == ".txt"):
            try:
                content = parse_record(record, vocab)
            except UserError as error:
                raise UserError(f"{path}, line {line}: {error}") from None
            batch.append((file, line, content))
            size += 64 + (len(content) if isinstance(content, str) else sum(len(document.ids) for document in content))
            if size >= _BATCH:
                yield batch
                batch, size = [], 0
    yield batch
