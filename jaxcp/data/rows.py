"""Rows of a fixed length, built on demand from the token cache."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxcp.config.schema import DataConfig
from jaxcp.data.batch import Batch, empty_batch
from jaxcp.data.cache import Corpus
from jaxcp.data.overlong import Overlong, Spans
from jaxcp.data.packing import pack_in_order, pack_tightly
from jaxcp.data.tokenized import IGNORE

EMPTY = -1


class Part(NamedTuple):
    """A document in a row, or one completion of a record."""

    document: int
    completion: int | None  # from 0
    tokens: slice  # of the row


@dataclass(frozen=True)
class Rows:
    corpus: Corpus
    seq_len: int
    spans: Spans
    overlong: Overlong
    members: np.ndarray  # the documents, row after row
    bounds: np.ndarray  # row `r` holds `members[bounds[r] : bounds[r + 1]]`
    unit: ClassVar[str] = "document"  # what users call a span

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def tokens(self) -> int:
        return int(self.spans.length.sum())

    @property
    def labels(self) -> int:
        return int(self.spans.targets.sum())

    @property
    def labels_by_row(self) -> np.ndarray:
        return np.add.reduceat(self.spans.targets[self.members], self.bounds[:-1])

    @property
    def uncut_lengths(self) -> np.ndarray:
        """Of each document of the corpus."""
        return self.index["length"]

    @cached_property
    def index(self) -> np.ndarray:
        return self.corpus.documents()

    @cached_property
    def numbers(self) -> np.ndarray:
        """Of each document, for users."""
        return np.arange(len(self.spans.start))

    def statistics(self, rows: np.ndarray) -> dict[str, float]:
        """What the data alone adds to the metrics of a step on these rows."""
        return {}

    def origin(self, document: int) -> tuple[Path, int]:
        """Its file and line."""
        entry = self.index[self.spans.owner[document]]
        return self.corpus.files[entry["file"]], int(entry["line"])

    def documents_in(self, row: int) -> np.ndarray:
        return self.members[self.bounds[row] : self.bounds[row + 1]]

    def parts(self, row: int) -> Iterator[Part]:
        at = 0
        for document in self.documents_in(row).tolist():
            yield Part(document, None, slice(at, at := at + self.spans.length[document]))

    def runs(self, row: int) -> Iterator[tuple[slice, int]]:
        """Each run of the corpus's tokens in a row, with the place in the row where it begins."""
        for document, _, own in Rows.parts(self, row):
            start = int(self.spans.start[document])
            yield slice(start, start + own.stop - own.start), own.start

    def digest(self) -> str:
        """Of what every row holds. Checkpoints record it, so the same rows must give it in every release."""
        digest = hashlib.sha256(self.corpus.digest().encode())
        for numbers in (self.spans.start[self.members], self.spans.length[self.members], self.bounds):
            digest.update(numbers.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def batch(self, rows: Int[np.ndarray, " *rows"]) -> Batch:
        """The rows with these numbers, of which `EMPTY` is all padding."""
        batch, tokens, weights = empty_batch((rows.size, self.seq_len)), self.corpus.tokens(), self.corpus.weights()
        for place in np.flatnonzero(rows != EMPTY):
            at = 0
            for segment, document in enumerate(self.documents_in(rows.flat[place]), 1):
                start, length = self.spans.start[document], self.spans.length[document]
                ids, labels = tokens[start : start + length].T
                batch.input_ids[place, at : at + length] = ids
                batch.targets[place, at : at + len(labels[1:])] = labels[1:]
                batch.segment_ids[place, at : at + length] = segment
                batch.position_ids[place, at : at + length] = np.arange(length)
                if weights is not None:
                    batch.loss_weights[place, at : at + len(labels[1:])] = weights[start + 1 : start + length]
                at += length
        batch.loss_weights[:] = np.where(batch.loss_weights == 0, 1, batch.loss_weights) * (batch.targets != IGNORE)
        return jax.tree.map(lambda x: x.reshape(*rows.shape, self.seq_len), batch)


def build_rows(
    corpus: Corpus, spans: Spans, overlong: Overlong, config: DataConfig, keep_order: bool, seed: int
) -> Rows:
    return Rows(corpus, config.seq_len, spans, overlong, *pack(spans, config, keep_order, seed))


def pack(spans: Spans, config: DataConfig, keep_order: bool, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """`members` and `bounds`. Without packing, a row holds one record: a document, or those that it had packed."""
    if config.packing and not keep_order:
        row = pack_tightly(spans.length, config.seq_len, seed)
    else:
        row = pack_in_order(spans.length, config.seq_len, spans.joined | config.packing)
    return np.argsort(row, kind="stable"), np.concatenate([[0], np.cumsum(np.bincount(row))])
