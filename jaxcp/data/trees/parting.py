"""Parting a tree that is longer than a row into subtrees. Each has its own copy of what it shares with the others."""

from collections import deque
from itertools import pairwise

import numpy as np

from jaxcp.data.trees.layout import Subtree


def least_repeated(tree: Subtree, room: int) -> list[Subtree]:
    """Of all ways to cut its list of sequences, the one that repeats the fewest tokens. Each sequence must fit alone.

    A cut costs what the sequence after it shares with the one before. The best way to end a part at each sequence
    follows from the cheapest of the starts that are near enough, which a queue keeps.
    """
    shared = np.maximum(tree.shared, tree.first) - tree.first
    added, repeated = np.r_[0, np.cumsum(tree.lengths - tree.first - shared)].tolist(), shared.tolist()
    starts: deque[tuple[int, int]] = deque()  # each with the cost of cutting there, ascending
    best, cost = [], 0
    for last in range(len(repeated)):
        cost += repeated[last] + 1  # so that fewer parts win a tie
        while starts and starts[-1][1] >= cost:
            starts.pop()
        starts.append((last, cost))
        while repeated[starts[0][0]] + added[last + 1] - added[starts[0][0]] > room:
            starts.popleft()
        start, cost = starts[0]
        best.append(start)
    borders = [len(best)]
    while borders[-1]:
        borders.append(best[borders[-1] - 1])
    return [
        Subtree(tree.documents[a:b], tree.lengths[a:b], np.append(0, tree.shared[a + 1 : b]), tree.first)
        for a, b in pairwise(reversed(borders))
    ]


def keeping_together(tree: Subtree, groups: np.ndarray, room: int) -> list[Subtree]:
    """Sequences with the same number in `groups` stay in one part. Each group must fit alone."""
    parts, chosen = [], np.zeros(0, int)
    for group in dict.fromkeys(groups.tolist()):
        own = np.flatnonzero(groups == group)
        if tree.take(more := np.union1d(chosen, own)).size > room:
            parts.append(tree.take(chosen))
            more = own
        chosen = more
    return [*parts, tree.take(chosen)]


def cut_evenly(lengths: np.ndarray, room: int) -> np.ndarray:
    """The longest are cut first, to one length, until they fit. Each keeps at least its first token."""
    ascending = np.sort(lengths).astype(np.int64)
    before = np.cumsum(ascending) - ascending
    limit = ((room - before) // np.arange(len(lengths), 0, -1)).max()
    return np.minimum(lengths, max(limit, 1))
