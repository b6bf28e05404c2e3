"""Rows of records that have completions. A record lies whole in one row, in one of two ways:

shared:     │ prompt │ completion 1 │ completion 2 │       three segments; each completion sees the prompt too
repeated:   │ prompt   completion 1 │ prompt   completion 2 │       two ordinary documents
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxcp.data.batch import REFERENCE, Batch, empty_batch
from jaxcp.data.cache import Corpus
from jaxcp.data.completions.reference import ReferenceFile
from jaxcp.data.files.sources import place
from jaxcp.data.images.store import ImageSpans
from jaxcp.data.overlong import Overlong, Spans
from jaxcp.data.rows import EMPTY, Part, Rows
from jaxcp.data.tokenized import IGNORE
from jaxcp.errors import UserError

SHORTEN = "shorten"  # as `data.overlong`, for `verify` alone: a prompt loses its beginning too


class Piece(NamedTuple):
    """A record's prompt or one of its completions, where it lies in a row."""

    completion: int  # counted from 1; 0 is the prompt
    source: slice  # of the corpus's tokens
    at: int  # counted from the record's start
    position: int  # of its first token
    repeated: int  # how many of its first tokens are copies of earlier ones

    @property
    def length(self) -> int:
        return self.source.stop - self.source.start


@dataclass(frozen=True)
class Arrangement:
    """Where the tokens of each record go. A record is known by the number of its first document, the prompt."""

    corpus: Corpus
    seq_len: int
    policy: str  # `data.overlong`
    shared: bool

    @cached_property
    def index(self) -> np.ndarray:
        return self.corpus.documents()

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.r_[0, np.cumsum(self.index["length"], dtype=np.int64)]

    @cached_property
    def _borders(self) -> np.ndarray:
        return np.r_[np.flatnonzero(~self.index["joined"]), len(self.index)]

    @cached_property
    def _images(self) -> ImageSpans:
        return ImageSpans(self.corpus.views())

    @cached_property
    def lengths(self) -> np.ndarray:
        """For each document, the room that its record takes uncut, or 0 if it is not the record's first."""
        records, ends = self._borders[:-1], self._borders[1:]
        copies = 0 if self.shared else ends - records - 2
        lengths = np.zeros(len(self.index), np.int64)
        lengths[records] = np.diff(self._starts[self._borders]) + copies * self.index["length"][records]
        return lengths

    def pieces(self, record: int) -> Iterator[Piece]:
        end = self._borders[np.searchsorted(self._borders, record, "right")]
        prompt, lengths = int(self.index["length"][record]), self.index["length"][record + 1 : end]
        copies = 1 if self.shared else len(lengths)
        if self.lengths[record] > self.seq_len:
            prompt = min(prompt, self.seq_len // (2 * copies)) if self.policy == SHORTEN else prompt
            lengths = cut_evenly(lengths, self.seq_len - copies * prompt)
            if len(lengths) == 1:  # only a lone completion may have images
                start = int(self._starts[record + 1])
                lengths = np.array([self._images.whole_up_to(start + int(lengths[0])) - start])
        at, starts = 0, self._starts[record + 1 : end].tolist()
        for number, (start, length) in enumerate(zip(starts, lengths.tolist(), strict=True), 1):
            if number <= copies:
                yield Piece(0, slice(starts[0] - prompt, starts[0]), at, 0, prompt * (number > 1))
                at += prompt
            yield Piece(number, slice(start, start + length), at, prompt, int(number > 1))
            at += length

    def fit(self, chosen: np.ndarray | bool = True) -> tuple[Spans, Overlong]:
        """A span for each `chosen` record. One is dropped if cutting would take all of a completion's labels."""
        records, index = self._borders[:-1], self.index
        targets = np.diff(np.r_[0, np.cumsum(index["targets"], dtype=np.int64)][self._borders])
        is_chosen = np.broadcast_to(chosen, len(index))[records]
        records, targets = records[is_chosen], targets[is_chosen]
        spans = Spans(self._starts[records], self.lengths[records], targets, np.zeros(len(records), bool), records)
        long = np.flatnonzero(spans.length > self.seq_len)
        if self.policy == "error" and len(long):
            first = index[records[long[0]]]
            raise UserError(
                f"{place(self.corpus.files[first['file']], first['line'])}: the prompt and its completions take "
                f"{spans.length[long[0]]} tokens, and data.seq_len is {self.seq_len}. Raise it, or set data.overlong "
                "to cut or drop."
            )
        labels, kept = int(targets[long].sum()), np.ones(len(records), bool)
        for span in long:
            pieces = list(self.pieces(records[span]))
            left = np.array([self._labels(piece) for piece in pieces if piece.completion])
            had = index["targets"][records[span] + 1 :][: len(left)]
            spans.length[span], spans.targets[span] = sum(piece.length for piece in pieces), left.sum()
            fits = spans.length[span] <= self.seq_len and ((left > 0) == (had > 0)).all()
            kept[span] = fits and self.policy != "drop"
        lost, cut = labels - int((spans.targets * kept)[long].sum()), int(kept[long].sum())
        return spans.take(kept), Overlong(len(long), labels, lost, cut, len(long) - cut, records[long])

    def _labels(self, piece: Piece) -> int:
        return int(np.count_nonzero(self.corpus.tokens()[piece.source, 1] != IGNORE))


def cut_evenly(lengths: np.ndarray, room: int) -> np.ndarray:
    """The longest are cut first, to one length, until they fit. Each keeps at least its first token."""
    ascending = np.sort(lengths).astype(np.int64)
    before = np.cumsum(ascending) - ascending
    limit = ((room - before) // np.arange(len(lengths), 0, -1)).max()
    return np.minimum(lengths, max(limit, 1))


@dataclass(frozen=True)
class CompletionRows(Rows):
    """What `Rows` calls a document is a whole record here."""

    arrangement: Arrangement
    stored: tuple[str, ...]  # the corpus's columns
    columns: tuple[str, ...]  # a batch's. Those that the corpus lacks are 0
    reference: ReferenceFile | None = None
    unit: ClassVar[str] = "record"

    @property
    def uncut_lengths(self) -> np.ndarray:
        return self.arrangement.lengths

    def pieces(self, document: int) -> Iterator[Piece]:
        return self.arrangement.pieces(self.spans.owner[document])

    def parts(self, row: int) -> Iterator[Part]:
        for document, _, whole in super().parts(row):
            for piece in filter(lambda piece: piece.completion, self.pieces(document)):
                start = whole.start + piece.at
                yield Part(document, piece.completion - 1, slice(start, start + piece.length))

    def runs(self, row: int) -> Iterator[tuple[slice, int]]:
        for document, _, whole in super().parts(row):
            yield from ((piece.source, whole.start + piece.at) for piece in self.pieces(document))

    def digest(self) -> str:
        borders = self.index["length"].astype("<i8").tobytes()
        return hashlib.sha256(super().digest().encode() + borders).hexdigest()[:16]

    def batch(self, rows: Int[np.ndarray, " *rows"]) -> Batch:
        batch = empty_batch((rows.size, self.seq_len), self.columns)
        for at in np.flatnonzero(rows != EMPTY):
            self._fill(jax.tree.map(lambda x, at=at: x[at], batch), int(rows.flat[at]))
        return jax.tree.map(lambda x: x.reshape(*rows.shape, self.seq_len), batch)

    def _fill(self, row: Batch, number: int) -> None:
        tokens, weights, values = self.corpus.tokens(), self.corpus.weights(), self.corpus.columns(len(self.stored))
        records, shared, start, segment = row.records, self.arrangement.shared, 0, 0
        assert records is not None
        for record_id, document in enumerate(self.documents_in(number), 1):
            for completion, source, at, position, repeated in self.pieces(document):
                ids, labels = tokens[source].T
                here = slice(start + at, start + at + len(ids))
                segment += shared or not completion
                row.input_ids[here], row.segment_ids[here] = ids, segment
                row.position_ids[here] = position + np.arange(len(ids))
                records.record_ids[here], records.completions[here] = record_id, completion
                records.repeated[here][:repeated] = 1
                if not completion:
                    continue
                if shared:
                    records.prompt_starts[here], records.prompt_ends[here] = start, start + position
                row.targets[here][:-1] = labels[1:]
                if weights is not None:
                    row.loss_weights[here][:-1] = weights[source][1:]
                for column, name in enumerate(self.stored):
                    records.columns[name][here][:-1] = values[source, column][1:]
            start += self.spans.length[document]
        row.loss_weights[:] = np.where(row.loss_weights == 0, 1, row.loss_weights) * (row.targets != IGNORE)
        if self.reference is not None:
            records.columns[REFERENCE][row.targets != IGNORE] = self.reference.read(number)
