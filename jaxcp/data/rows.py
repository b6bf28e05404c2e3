"""Rows of a fixed length, built on demand from a corpus."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxcp.data.batch import OLD, Batch, Records, TreeShape, empty_batch
from jaxcp.data.cache import Corpus
from jaxcp.data.fitting import Fitting, Overlong, Spans
from jaxcp.data.packing import pack_in_order, pack_tightly
from jaxcp.data.reference import Reference
from jaxcp.data.tokenized import IGNORE
from jaxcp.data.trees.layout import Branch

EMPTY = -1


class Labelled(NamedTuple):
    """The labels of one sequence in a row."""

    span: int
    document: int
    places: np.ndarray  # in the row, of the tokens that predict them
    stored: np.ndarray  # where they are in the corpus


@dataclass(frozen=True)
class Rows:
    fitting: Fitting
    spans: Spans
    overlong: Overlong
    members: np.ndarray  # the spans, row after row
    bounds: np.ndarray  # row `r` holds `members[bounds[r] : bounds[r + 1]]`
    stored: tuple[str, ...] = ()  # the corpus's columns
    columns: tuple[str, ...] | None = None  # a batch's, if it has records. Those that the corpus lacks are 0
    scored: dict[str, Reference] = field(default_factory=dict)  # the columns that a model has computed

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
        return "record" if self.columns is not None or self.spans.sequences.any() else "document"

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
        """Of each span, for users. Each piece of a document has its own, and the parts of a tree have the tree's."""
        return (
            np.cumsum(
                (np.diff(self.spans.owner, prepend=-1) != 0) | (self.spans.part == 0) | (self.spans.sequences == 0)
            )
            - 1
        )

    def origin(self, span: int) -> tuple[Path, int]:
        """Its file and line."""
        entry = self.index[self.spans.owner[span]]
        return self.corpus.files[entry["file"]], int(entry["line"])

    def branches(self, span: int) -> list[Branch]:
        return self.fitting.branches(int(self.spans.owner[span]), int(self.spans.part[span]))

    def placed(self, row: int) -> Iterator[tuple[int, int, list[Branch]]]:
        """Each span in a row, with where in the row it begins."""
        start = 0
        for span in self.members[self.bounds[row] : self.bounds[row + 1]].tolist():
            yield span, start, self.branches(span)
            start += int(self.spans.length[span])

    def sources(self, row: int) -> Iterator[tuple[slice, int]]:
        """The slices of the corpus that make up a row, and where in the row each begins."""
        for span, start, branches in self.placed(row):
            for branch in branches:
                found = self.fitting.trees.tokens(int(self.spans.owner[span]), branch)
                yield from ((source, start + branch.at + at) for source, at in found)

    def labelled(self, row: int) -> Iterator[Labelled]:
        """Each span's sequences come in their record's order."""
        labels = self.corpus.tokens()[:, 1]
        for span, start, branches in self.placed(row):
            for branch in sorted(branches):
                source, position = self.fitting.trees.labels(branch)
                found = np.flatnonzero(labels[source] != IGNORE)
                yield Labelled(span, branch.document, start + branch.places(position + found), source.start + found)

    def weights(self, stored: np.ndarray) -> np.ndarray:
        """Of these labels of the corpus."""
        own = np.zeros(len(stored), np.float32) if (weights := self.corpus.weights()) is None else weights[stored]
        return np.where(own == 0, np.float32(1), own)

    @cached_property
    def tree_shape(self) -> TreeShape:
        """The least that holds every row."""
        sequences = self.spans.sequences[self.members]
        forks, count = (np.add.reduceat(x, self.bounds[:-1]) for x in (np.maximum(sequences - 1, 0), sequences))
        labels = 1 if self.columns is None else int(-(-(self.labels_by_row + count).max() // self.seq_len))
        ranges = int(self.fitting.trees.depths(self.spans.owner).max())
        return TreeShape(ranges, int(forks.max()) * (ranges > 0), labels)

    def digest(self) -> str:
        """Of what every row holds. Checkpoints record it, so the same rows must give it in every release."""
        digest = hashlib.sha256(self.corpus.digest().encode())
        for numbers in (self.spans.start[self.members], self.spans.length[self.members], self.bounds):
            digest.update(numbers.astype("<i8").tobytes())
        if self.spans.sequences.any():  # where they part
            digest = hashlib.sha256(digest.hexdigest()[:16].encode() + self.index["length"].astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def statistics(self, rows: np.ndarray) -> dict[str, float]:
        """What the data alone adds to the metrics of a step on these rows: TRL's, of their rollouts."""
        if self.columns is None or not (self.fitting.rules.may_part or self._has_rewards):
            return {}
        spans = [span for row in rows[rows != EMPTY] for span in self.members[self.bounds[row] : self.bounds[row + 1]]]
        documents = np.array([branch.document for span in spans for branch in self.branches(span)])
        documents = documents[self.index["completion"][documents] != self.index["completion"][documents - 1]]
        if not len(documents):  # a rollout that is parted counts with its first turn
            return {}
        borders, found = self.fitting.trees.borders, self.index[documents]
        roots, lengths = borders[borders.searchsorted(documents) - 1], self._completion_labels[documents]
        is_rewarded, statistics = ~np.isnan(found["reward"]), {}
        if len(rewards := found["reward"][is_rewarded]):
            spreads = {root: np.ptp(self.index["reward"][self.fitting.trees.sequences(root)]) for root in set(roots)}
            statistics["reward"] = rewards.mean()
            statistics["reward_std"] = rewards.std(ddof=1) if len(rewards) > 1 else 0
            statistics["frac_reward_zero_std"] = np.mean([spreads[root] <= 1e-8 for root in roots[is_rewarded]])
        statistics |= {f"completions/{name}_length": getattr(lengths, name)() for name in ("mean", "min", "max")}
        if not np.isnan(found["cut_off"]).all():
            statistics["completions/clipped_ratio"] = np.nanmean(found["cut_off"])
        return {name: float(value) for name, value in statistics.items()}

    @cached_property
    def _has_rewards(self) -> bool:
        return not np.isnan(self.index["reward"]).all()

    @cached_property
    def _completion_labels(self) -> np.ndarray:
        """For each document, how many its whole completion has."""
        group = np.cumsum(np.diff(self.index["completion"], prepend=-2) != 0)
        return np.bincount(group, self.index["targets"])[group]

    def batch(self, rows: Int[np.ndarray, " *rows"], trees: TreeShape | None = None) -> Batch:
        """The rows with these numbers, of which `EMPTY` is all padding."""
        batch = empty_batch((*rows.shape, self.seq_len), self.columns, trees or self.tree_shape)
        for at in filter(lambda at: rows[at] != EMPTY, np.ndindex(rows.shape)):
            row, number = jax.tree.map(lambda x, at=at: x[at], batch), int(rows[at])
            self._fill_tokens(row, number)
            self._fill_labels(row, number)
        return batch

    def _fill_tokens(self, row: Batch, number: int) -> None:
        ids, segment = self.corpus.tokens()[:, 0], 0
        for source, at in self.sources(number):
            row.input_ids[at : at + source.stop - source.start] = ids[source]
        for _, start, branches in self.placed(number):
            for branch in branches:
                here, segment = slice(start + branch.at, start + branch.at + branch.length), segment + 1
                row.segment_ids[here], row.position_ids[here] = segment, branch.position + np.arange(branch.length)
                for level, (first, stop) in enumerate(branch.earlier if branch.length else ()):
                    assert row.tree is not None
                    seen = row.tree.earlier[level]
                    seen.start[here], seen.end[here] = start + first, start + stop

    def _fill_labels(self, row: Batch, number: int) -> None:
        sequences = list(self.labelled(number))
        places, stored = (np.concatenate(each) for each in zip(*(each[2:] for each in sequences), strict=True))
        weights = self.weights(stored)
        row.targets[places] = self.corpus.tokens()[stored, 1]
        row.loss_weights[:] = np.bincount(places, weights, self.seq_len)
        if row.tree is not None:
            row.tree.counts[:] = np.bincount(places, minlength=self.seq_len)
        if (records := row.records) is None:
            return
        self._fill_completions(records, sequences)
        is_label, values = records.places >= 0, self.corpus.columns(len(self.stored))
        records.weights[is_label] = weights
        for column, name in enumerate(self.stored):
            records.columns[name][is_label] = values[stored, column]
        if OLD in records.columns:  # an evaluation has none
            records.columns[OLD][is_label] = np.nan
        for name, scores in self.scored.items():
            records.columns[name][is_label] = scores[number]

    def _fill_completions(self, records: Records, sequences: list[Labelled]) -> None:
        """One that has no label takes a place all the same, since a mean over completions counts it."""
        at, record, last_span = 0, 0, None
        completions = groupby(sequences, lambda each: (each.span, int(self.index["completion"][each.document])))
        for number, ((span, completion), group) in enumerate(completions, 1):
            turns = list(group)
            places, first = np.concatenate([each.places for each in turns]), turns[0].document
            record, last_span = record + (span != last_span), span
            here = slice(at, at := at + max(len(places), 1))
            records.places[here][: len(places)] = places
            records.record_ids[here], records.completion_ids[here], records.completions[here] = (
                record,
                number,
                completion,
            )
            labels, is_first = self._completion_labels[first], self.index["completion"][first - 1] != completion
            own = sum(int(self.index["targets"][each.document]) for each in turns)
            records.shares[here] = own / labels if labels else is_first


def pack(spans: Spans, seq_len: int, packing: bool, seed: int | None) -> tuple[np.ndarray, np.ndarray]:
    """`members` and `bounds`. With no `seed` they keep their order. Without `packing`, a row holds one record."""
    if packing and seed is not None:
        row = pack_tightly(spans.length, seq_len, seed)
    else:
        row = pack_in_order(spans.length, seq_len, spans.joined | packing)
    return np.argsort(row, kind="stable"), np.concatenate([[0], np.cumsum(np.bincount(row))])
