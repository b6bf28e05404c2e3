"""A corpus's documents, read as trees. Each is known by its root: a plain document, or the trunk of some sequences."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np

from jaxcp.data.cache import Corpus
from jaxcp.data.trees.layout import Branch, Subtree

# What a row holds only once: each distinct beginning, the trunk, or nothing.
Sharing = Enum("Sharing", "ALL TRUNK NOTHING")


@dataclass(frozen=True)
class Trees:
    corpus: Corpus
    sharing: Sharing = Sharing.ALL

    @cached_property
    def index(self) -> np.ndarray:
        return self.corpus.documents()

    @cached_property
    def starts(self) -> np.ndarray:
        """Of each document, among the corpus's tokens."""
        return np.r_[0, np.cumsum(self.index["length"], dtype=np.int64)]

    @cached_property
    def borders(self) -> np.ndarray:
        """The roots, and then the number of documents."""
        return np.r_[np.flatnonzero(self.index["completion"] < 0), len(self.index)]

    @cached_property
    def positions(self) -> np.ndarray:
        """Of each document's first token, in its sequence."""
        trunks = self.index["length"][self.borders[:-1]].repeat(np.diff(self.borders))
        return np.where(self.index["completion"] < 0, 0, trunks + self.index["skipped"])

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of each document's whole sequence. A trunk is none."""
        is_trunk = np.diff(np.sign(self.index["completion"] + 1), append=0) > 0
        return np.where(is_trunk, 0, self.positions + self.index["length"])

    @cached_property
    def sizes(self) -> np.ndarray:
        """For each root, the room that its tree takes whole."""
        sizes = np.zeros(len(self.index), np.int64)
        sizes[self.borders[:-1]] = self.totals(self.lengths - self._shared)
        return sizes

    @cached_property
    def _shared(self) -> np.ndarray:
        if self.sharing is Sharing.TRUNK:
            return (self.positions - self.index["skipped"]) * (self._ranks > 0)
        return self.index["shared"] * (self.sharing is Sharing.ALL)

    @cached_property
    def _ranks(self) -> np.ndarray:
        """Each sequence's place in its tree's list."""
        if self.sharing is Sharing.ALL:
            return self.index["rank"]
        return np.arange(len(self.index)) - self.borders[:-1].repeat(np.diff(self.borders)) - 1

    def totals(self, values: np.ndarray) -> np.ndarray:
        """For each tree, of a value for each document."""
        return np.diff(np.r_[0, np.cumsum(values, dtype=np.int64)][self.borders])

    def sequences(self, root: int) -> np.ndarray:
        """Their documents, in the record's order. A plain document has none."""
        return np.arange(root + 1, self.borders[self.borders.searchsorted(root, "right")])

    def whole(self, root: int) -> Subtree:
        documents = self.sequences(root)
        documents = documents[np.argsort(self._ranks[documents])]
        return Subtree(documents, self.lengths[documents], self._shared[documents])

    def depths(self, roots: np.ndarray) -> np.ndarray:
        """The most branches that a sequence passes before its own, in these trees and in any part of them."""
        return np.minimum(self.index["depth"][roots], {Sharing.NOTHING: 0, Sharing.TRUNK: 1}.get(self.sharing, 64))

    def tokens(self, root: int, branch: Branch) -> Iterator[tuple[slice, int]]:
        """The slices of the corpus that make up the branch, from its end, and where in the branch each begins."""
        document, stop = branch.document, branch.stop
        while stop > branch.start:
            position = int(self.positions[document])
            if (start := max(position, branch.start)) < stop:
                offset = int(self.starts[document]) - position
                yield slice(offset + start, offset + stop), start - branch.start
                stop = start
            document = root + int(self.index["lender"][document])

    def labels(self, branch: Branch) -> tuple[slice, int]:
        """The slice of the corpus that may hold its sequence's labels, and the position that predicts the first."""
        position, document = int(self.positions[branch.document]), branch.document
        first, offset = max(position, branch.start - branch.position), int(self.starts[document]) - position
        return slice(offset + first + 1, offset + max(branch.stop, first + 1)), first
