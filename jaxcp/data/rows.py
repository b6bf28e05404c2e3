"""Rows of a fixed length, built on demand from a corpus."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxcp.data.batch import REFERENCE, Batch, empty_batch
from jaxcp.data.cache import Corpus
from jaxcp.data.fitting import Fitting, Overlong, Piece, Spans
from jaxcp.data.packing import pack_in_order, pack_tightly
from jaxcp.data.reference import Reference
from jaxcp.data.tokenized import IGNORE

EMPTY = -1


class Part(NamedTuple):
    """A sequence in a row: a document, or one completion."""

    span: int
    completion: int | None  # from 0
    tokens: slice  # of the row


@dataclass(frozen=True)
class Rows:
    fitting: Fitting
    spans: Spans
    overlong: Overlong
    members: np.ndarray  # the spans, row after row
    bounds: np.ndarray  # row `r` holds `members[bounds[r] : bounds[r + 1]]`
    stored: tuple[str, ...] = ()  # the corpus's columns
    columns: tuple[str, ...] | None = None  # a batch's, if it has records. Those that the corpus lacks are 0
    reference: Reference | None = None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def corpus(self) -> Corpus:
        return self.fitting.corpus

    @property
    def index(self) -> np.ndarray:
        return self.fitting.index

    @property
    def seq_len(self) -> int:
        return self.fitting.rules.seq_len

    @property
    def unit(self) -> str:
        """What users call a span."""
        return "document" if self.columns is None else "record"

    @property
    def tokens(self) -> int:
        return int(self.spans.length.sum())

    @property
    def labels(self) -> int:
        return int(self.spans.targets.sum())

    @property
    def labels_by_row(self) -> np.ndarray:
        return np.add.reduceat(self.spans.targets[self.members], self.bounds[:-1])

    @cached_property
    def numbers(self) -> np.ndarray:
        """Of each span, for users. Each piece of a document has its own, and the parts of a group have the group's."""
        return np.cumsum((self.spans.part == 0) | (self.columns is None)) - 1

    def origin(self, span: int) -> tuple[Path, int]:
        """Its file and line."""
        entry = self.index[self.spans.owner[span]]
        return self.corpus.files[entry["file"]], int(entry["line"])

    def pieces(self, span: int) -> list[Piece]:
        return self.fitting.pieces(int(self.spans.owner[span]), int(self.spans.part[span]))

    def placed(self, row: int) -> Iterator[tuple[int, int, Piece]]:
        """Each piece in a row, with its span and where in the row that begins."""
        start = 0
        for span in self.members[self.bounds[row] : self.bounds[row + 1]].tolist():
            yield from ((span, start, piece) for piece in self.pieces(span))
            start += int(self.spans.length[span])

    def parts(self, row: int) -> Iterator[Part]:
        for span, start, piece in self.placed(row):
            if piece.completion or self.columns is None:
                completion = piece.completion - 1 if piece.completion else None
                yield Part(span, completion, slice(start + piece.at, start + piece.at + piece.length))

    def digest(self) -> str:
        """Of what every row holds. Checkpoints record it, so the same rows must give it in every release."""
        digest = hashlib.sha256(self.corpus.digest().encode())
        for numbers in (self.spans.start[self.members], self.spans.length[self.members], self.bounds):
            digest.update(numbers.astype("<i8").tobytes())
        if self.columns is not None:  # where the completions part
            digest = hashlib.sha256(digest.hexdigest()[:16].encode() + self.index["length"].astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def statistics(self, rows: np.ndarray) -> dict[str, float]:
        """What the data alone adds to the metrics of a step on these rows: TRL's, of their rollouts."""
        if self.columns is None or not (self.fitting.rules.may_part or self._has_rewards):
            return {}
        parts = [part for row in rows[rows != EMPTY] for part in self.parts(row)]
        roots = self.spans.owner[[part.span for part in parts]]
        found = self.index[roots + 1 + np.array([part.completion for part in parts])]
        is_rewarded, statistics = ~np.isnan(found["reward"]), {}
        if len(rewards := found["reward"][is_rewarded]):
            spreads = {root: np.ptp(self.index["reward"][self.fitting.completions(root)]) for root in set(roots)}
            statistics["reward"] = rewards.mean()
            statistics["reward_std"] = rewards.std(ddof=1) if len(rewards) > 1 else 0
            statistics["frac_reward_zero_std"] = np.mean([spreads[root] <= 1e-8 for root in roots[is_rewarded]])
        statistics |= {
            f"completions/{name}_length": getattr(found["targets"], name)() for name in ("mean", "min", "max")
        }
        if not np.isnan(found["cut_off"]).all():
            statistics["completions/clipped_ratio"] = np.nanmean(found["cut_off"])
        return {name: float(value) for name, value in statistics.items()}

    @cached_property
    def _has_rewards(self) -> bool:
        return not np.isnan(self.index["reward"]).all()

    def batch(self, rows: Int[np.ndarray, " *rows"]) -> Batch:
        """The rows with these numbers, of which `EMPTY` is all padding."""
        batch = empty_batch((*rows.shape, self.seq_len), self.columns)
        for at in filter(lambda at: rows[at] != EMPTY, np.ndindex(rows.shape)):
            self._fill(jax.tree.map(lambda x, at=at: x[at], batch), int(rows[at]))
        return batch

    def _fill(self, row: Batch, number: int) -> None:
        tokens, weights, values = self.corpus.tokens(), self.corpus.weights(), self.corpus.columns(len(self.stored))
        records, shared, segment, record = row.records, self.fitting.rules.shared, 0, 0
        for _, start, (completion, source, at, position, repeated) in self.placed(number):
            ids, labels = tokens[source].T
            here = slice(start + at, start + at + len(ids))
            segment, record = segment + (shared or not completion), record + (at == completion == repeated == 0)
            row.input_ids[here], row.segment_ids[here] = ids, segment
            row.position_ids[here] = position + np.arange(len(ids))
            row.targets[here][:-1] = labels[1:]
            if weights is not None:
                row.loss_weights[here][:-1] = weights[source][1:]
            if records is None:
                continue
            records.record_ids[here], records.completions[here] = record, completion
            records.repeated[here][:repeated] = 1
            if completion and shared:
                records.prompt_starts[here], records.prompt_ends[here] = start, start + position
            for column, name in enumerate(self.stored):
                records.columns[name][here][:-1] = values[source, column][1:]
        row.loss_weights[:] = np.where(row.loss_weights == 0, 1, row.loss_weights) * (row.targets != IGNORE)
        if records is not None and self.reference is not None:
            records.columns[REFERENCE][row.targets != IGNORE] = self.reference[number]


def pack(spans: Spans, seq_len: int, packing: bool, seed: int | None) -> tuple[np.ndarray, np.ndarray]:
    """`members` and `bounds`. With no `seed` they keep their order. Without `packing`, a row holds one record."""
    if packing and seed is not None:
        row = pack_tightly(spans.length, seq_len, seed)
    else:
        row = pack_in_order(spans.length, seq_len, spans.joined | packing)
    return np.argsort(row, kind="stable"), np.concatenate([[0], np.cumsum(np.bincount(row))])
