"""Where a tree's tokens lie in a row. Each sequence has one branch there: what it doesn't share with an earlier one.

    a b c d         ┌ a b c d ┬ c e ┬ a f ┐         A token sees its own branch up to itself, and the beginning of each
    a b c e         └─────────┴─────┴─────┘         branch that its sequence passes: e sees a b, and c e.
    a f

At each fork the branch goes on into the deepest subtree. So a sequence passes at most log₂(sequences) other branches.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxcp.data.trees.forks import fold


@dataclass(frozen=True)
class Subtree:
    """Some of a record's sequences, in the order of its tree."""

    documents: np.ndarray
    lengths: np.ndarray  # from the start of the trunk. A sequence that is cut has fewer than its document
    shared: np.ndarray  # with the one before
    first: int = 0  # the position from which they are taken

    @property
    def size(self) -> int:
        return int((self.lengths - np.maximum(self.shared, self.first)).sum())

    def take(self, chosen: np.ndarray) -> "Subtree":
        """`chosen` are ascending places in the list."""
        between = np.minimum.reduceat(self.shared[: chosen[-1] + 1], chosen[:-1] + 1) if len(chosen) > 1 else chosen[:0]
        return Subtree(self.documents[chosen], self.lengths[chosen], np.append(0, between), self.first)

    def cut(self, lengths: np.ndarray, first: int = 0) -> "Subtree":
        shared = np.minimum(self.shared, np.minimum(lengths, np.roll(lengths, 1)))
        return Subtree(self.documents, lengths, shared, first)


class Branch(NamedTuple):
    document: int
    start: int  # the position of its first token in its document's sequence
    stop: int  # the same as `start`, if the sequence is a repeat of another
    at: int = 0  # where it begins, among the tree's tokens
    earlier: tuple[tuple[int, int], ...] = ()  # where the sequence's tokens before it lie, as ranges

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def position(self) -> int:
        """Of its first token, for the model."""
        return sum(stop - start for start, stop in self.earlier)

    def places(self, positions: np.ndarray) -> np.ndarray:
        """Where these tokens of its sequence lie."""
        places, position = positions + (self.at - self.start), self.start
        for start, stop in reversed(self.earlier):
            places = np.where(positions < position, positions + (stop - position), places)
            position -= stop - start
        return places


def branches_of(tree: Subtree) -> list[Branch]:
    """In the order in which they lie: depth first, and otherwise as in the record."""
    documents, lengths = tree.documents.tolist(), tree.lengths.tolist()
    starts, depths = [tree.first] * len(documents), [0] * len(documents)
    children: list[list[int]] = [[] for _ in documents]

    def join(position: int, leads: list[int]) -> int:
        """Each subtree is known by the sequence that has its first branch."""
        lead = max(leads, key=lambda n: (lengths[n] > position, depths[n], -documents[n]))
        for other in filter(lambda n: n != lead, leads):
            starts[other] = max(position, tree.first)
            depths[lead] = max(depths[lead], depths[other] + (position > tree.first))
            children[lead].append(other)
        return lead

    root = fold(range(len(documents)), tree.shared.tolist(), join)
    branches: list[Branch] = []
    waiting: list[tuple[int, Branch | None]] = [(root, None)]
    at = 0
    while waiting:
        number, parent = waiting.pop()
        earlier = parent.earlier if parent else ()
        if parent and starts[number] > parent.start:
            earlier += ((parent.at, parent.at + starts[number] - parent.start),)
        branches.append(branch := Branch(documents[number], starts[number], lengths[number], at, earlier))
        at += branch.length
        waiting += [(child, branch) for child in sorted(children[number], key=documents.__getitem__, reverse=True)]
    return branches
