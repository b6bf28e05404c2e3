"""Rows of records that have completions. A prompt and its completions lie in a row in one of two ways:

shared:     │ prompt │ completion 1 │ completion 2 │       three segments; each completion sees the prompt too
repeated:   │ prompt   completion 1 │ prompt   completion 2 │       two ordinary documents

A group of rollouts that is too long for one row is parted over several, each with the prompt.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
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
from jaxcp.data.packing import pack_in_order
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


class _Fitted(NamedTuple):
    """What becomes of a record that is longer than a row."""

    sizes: list[tuple[int, int]]  # the tokens and the labels of each part
    completions: int
    left_out: int = 0  # of those
    needs: int = 0  # the row that would hold them
    cut: bool = False


@dataclass(frozen=True)
class Arrangement:
    """Where the tokens of each record go. A record is known by the number of its first document, the prompt."""

    corpus: Corpus
    seq_len: int
    policy: str  # `data.overlong`
    shared: bool
    may_part: bool = False  # whether a completion's loss is independent of the others
    may_cut_lone: bool = False  # whether a record's only completion means the same without its end
    _parted: dict[int, list[np.ndarray]] = field(default_factory=dict)  # by `fit`: the completions in each part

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

    def completions(self, record: int, part: int | None = None) -> np.ndarray:
        """Their documents: all, or those in one part."""
        if part is not None and record in self._parted:
            return self._parted[record][part]
        return np.arange(record + 1, self._borders[np.searchsorted(self._borders, record, "right")])

    def source(self, document: int) -> slice:
        return slice(*self._starts[document : document + 2].tolist())

    def pieces(self, record: int, part: int = 0) -> Iterator[Piece]:
        documents = self.completions(record, part)
        prompt, lengths = int(self.index["length"][record]), self.index["length"][documents]
        copies, prompt_end = 1 if self.shared else len(lengths), int(self._starts[record + 1])
        if self.lengths[record] > self.seq_len and record not in self._parted:
            prompt = min(prompt, self.seq_len // (2 * copies)) if self.policy == SHORTEN else prompt
            lengths = cut_evenly(lengths, self.seq_len - copies * prompt)
            if len(lengths) == 1:  # only a lone completion may have images
                lengths = np.array([self._images.whole_up_to(prompt_end + int(lengths[0])) - prompt_end])
        at = 0
        for number, (document, length) in enumerate(zip(documents.tolist(), lengths.tolist(), strict=True)):
            if number < copies:
                yield Piece(0, slice(prompt_end - prompt, prompt_end), at, 0, prompt * (number > 0))
                at += prompt
            start = int(self._starts[document])
            yield Piece(document - record, slice(start, start + length), at, prompt, int(number > 0))
            at += length

    def fit(self, chosen: np.ndarray | bool = True) -> tuple[Spans, Overlong]:
        """A span for each `chosen` record that fits a row, and for each part of one that was made to."""
        records, index = self._borders[:-1], self.index
        targets = np.diff(np.r_[0, np.cumsum(index["targets"], dtype=np.int64)][self._borders])
        is_chosen = np.broadcast_to(chosen, len(index))[records]
        records, targets = records[is_chosen], targets[is_chosen]
        long = np.flatnonzero(self.lengths[records] > self.seq_len)
        if self.policy == "error" and len(long):
            first = index[records[long[0]]]
            raise UserError(
                f"{place(self.corpus.files[first['file']], first['line'])}: the prompt and its completions take "
                f"{self.lengths[records[long[0]]]} tokens, and data.seq_len is {self.seq_len}. Raise it, or set "
                "data.overlong to auto."
            )
        fitted, counts = [self._fitted(record) for record in records[long].tolist()], np.ones(len(records), int)
        counts[long] = [len(each.sizes) for each in fitted]
        which = np.repeat(np.arange(len(records)), counts)
        owner, part = records[which], np.arange(len(which)) - (np.cumsum(counts) - counts)[which]
        spans = Spans(self._starts[owner], self.lengths[owner], targets[which], np.zeros(len(owner), bool), owner, part)
        changed, sizes = np.isin(which, long), np.array([x for each in fitted for x in each.sizes], int).reshape(-1, 2)
        spans.length[changed], spans.targets[changed] = sizes.T
        labels, left_out = int(targets[long].sum()), [each for each in fitted if each.left_out]
        return spans, Overlong(
            documents=len(long),
            labels=labels,
            labels_lost=labels - int(sizes[:, 1].sum()),
            cut=sum(each.cut for each in fitted),
            dropped=sum(not each.sizes for each in fitted),
            which=records[long],
            rollouts_dropped=sum(each.left_out for each in left_out if each.sizes),
            share_dropped=sum(each.left_out / each.completions for each in left_out) / max(len(records), 1),
            longest_dropped=max((each.needs for each in left_out), default=0),
        )

    def _fitted(self, record: int) -> "_Fitted":
        """One is left out if cutting would take all of a completion's labels."""
        documents, prompt = self.completions(record), int(self.index["length"][record])
        count, lengths, targets = len(documents), self.index["length"][documents], self.index["targets"][documents]
        if self.policy == "auto" and self.may_part:
            kept = documents[fits := prompt + lengths <= self.seq_len]
            trunk = prompt * self.shared  # what a part holds once
            rooms = lengths[fits] + prompt - trunk
            part = pack_in_order(rooms, self.seq_len - trunk, np.ones(len(kept), bool))
            self._parted[record] = np.split(kept, np.flatnonzero(np.diff(part)) + 1)
            sizes = zip(trunk + np.bincount(part, rooms), np.bincount(part, targets[fits]), strict=True)
            return _Fitted(list(sizes), count, count - len(kept), prompt + int(lengths.max()))
        if self.policy in ("cut", SHORTEN) or (self.policy == "auto" and self.may_cut_lone and count == 1):
            pieces = list(self.pieces(record))
            left = np.array([self._labels(piece) for piece in pieces if piece.completion])
            length = sum(piece.length for piece in pieces)
            if length <= self.seq_len and ((left > 0) == (targets > 0)).all():
                return _Fitted([(length, left.sum())], count, cut=True)
        return _Fitted([], count, count, int(self.lengths[record]))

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
    """What `Rows` calls a document is a record here, or one part of a group."""

    arrangement: Arrangement
    stored: tuple[str, ...]  # the corpus's columns
    columns: tuple[str, ...]  # a batch's. Those that the corpus lacks are 0
    reference: ReferenceFile | None = None
    unit: ClassVar[str] = "record"

    @property
    def uncut_lengths(self) -> np.ndarray:
        return self.arrangement.lengths

    def pieces(self, document: int) -> Iterator[Piece]:
        return self.arrangement.pieces(int(self.spans.owner[document]), int(self.spans.part[document]))

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.cumsum(self.spans.part == 0) - 1

    def statistics(self, rows: np.ndarray) -> dict[str, float]:
        """TRL's, of the rollouts in these rows."""
        spans = [span for row in rows[rows != EMPTY] for span in self.documents_in(row)]
        records, parts = self.spans.owner[spans].tolist(), self.spans.part[spans].tolist()
        own = list(map(self.arrangement.completions, records, parts))
        found = self.index[np.concatenate(own)]
        rewards, lengths, cut_off = found["reward"], found["targets"], found["cut_off"]
        is_rewarded, statistics = ~np.isnan(rewards), {}
        if is_rewarded.any():
            groups = (self.index["reward"][self.arrangement.completions(record)] for record in records)
            tied = np.repeat([np.ptp(group) <= 1e-8 for group in groups], list(map(len, own)))
            statistics["reward"] = rewards[is_rewarded].mean()
            statistics["reward_std"] = rewards[is_rewarded].std(ddof=1) if is_rewarded.sum() > 1 else 0
            statistics["frac_reward_zero_std"] = tied[is_rewarded].mean()
        if is_rewarded.any() or self.arrangement.may_part:
            statistics |= {f"completions/{name}_length": getattr(lengths, name)() for name in ("mean", "min", "max")}
        if not np.isnan(cut_off).all():
            statistics["completions/clipped_ratio"] = np.nanmean(cut_off)
        return {name: float(value) for name, value in statistics.items()}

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
