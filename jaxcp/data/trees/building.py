"""From a record's sequences to the documents that store their tree.

The first document is the trunk: a beginning that all share and none labels. Then comes one for each sequence, in the
record's order. It has the sequence from its first label on, or from where it leaves the others if that is sooner.

Two sequences share a token's place in a row only if it predicts the same in both. So each branch begins with its own
copy of the token before the fork, and that is all the room that a sequence takes beside its distinct beginnings.
"""

import hashlib
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxcp.data.tokenized import IGNORE, Document, Node
from jaxcp.data.trees.forks import fold


class _Subtree(NamedTuple):
    numbers: list[int]  # of its sequences, in the tree's order
    depth: int  # the most branches that one of them passes before its own


def tree_of(sequences: list[Document]) -> list[Document]:
    first, count = sequences[0], len(sequences)
    prompted = first.context is not None and all(each.context is first.context for each in sequences)
    order, shared, depth = _sorted(sequences, first.position * prompted)
    if prompted:
        trunk = first.position
    else:
        trunk = _before_image(first, min([*map(_first_predicting, sequences), *(shared[n] for n in order[1:])]))
    # Pairs and groups are stored whole, since checkpoints hold a digest of that.
    whole = prompted and sequences[-1].completion == count - 1
    stored, lenders = list(sequences), [(-1, -1)]
    for rank, number in enumerate(order):
        each = sequences[number]
        start = trunk if whole else max(trunk, _before_image(each, min(shared[number], _first_predicting(each))))
        while lenders[-1][0] >= start:
            lenders.pop()
        node = Node(rank, shared[number], start - trunk, lenders[-1][1] + 1)
        stored[number] = replace(_from(each, start), node=node)
        lenders.append((start, number))
    ids = first.all_ids(stop=trunk)
    images = tuple(image for image in first.images if image.starts[0] < trunk)
    return [Document(ids, np.full(trunk, IGNORE), images=images, node=Node(depth=depth)), *stored]


def _sorted(sequences: list[Document], known: int) -> tuple[list[int], list[int], int]:
    """The order of the tree, what each sequence shares with the one before it in that, and the tree's depth.

    All share their first `known` tokens. Of each sequence, only what follows its fork from the longest is held.
    """
    longest = _keys(max(sequences, key=lambda each: each.position + len(each.ids)), known)
    forks = []
    for each in sequences:
        common = _common(keys := _keys(each, known), longest)
        forks.append((common, keys[common:].tobytes()))
    order, between = sorted(range(len(forks)), key=forks.__getitem__), [0]
    for (one, rest), (other, others_rest) in pairwise(map(forks.__getitem__, order)):
        more = _common(np.frombuffer(rest, np.int64), np.frombuffer(others_rest, np.int64)) if one == other else 0
        between.append(known + one + more)
    shared = [0] * len(forks)

    def join(position: int, subtrees: list[_Subtree]) -> _Subtree:
        """As far as a tree allows, the sequences keep the record's order."""
        first, *others = sorted(subtrees, key=lambda tree: tree.numbers[0])
        for tree in others:
            shared[tree.numbers[0]] = position
            first.numbers.extend(tree.numbers)
        *_, second, deepest = sorted(tree.depth for tree in subtrees)
        return _Subtree(first.numbers, max(deepest, second + (position > 0)))

    order, depth = fold((_Subtree([number], 0) for number in order), between, join)
    return order, shared, depth


def _keys(sequence: Document, start: int) -> np.ndarray:
    """A number for each token from `start` on, which stands for the token and for what follows it."""
    ids = sequence.all_ids(start).astype(np.int64)
    following, labels = np.append(ids[1:], -1), sequence.labels[1:]
    own = following[len(ids) - len(labels) - 1 : -1]
    own[:] = np.where(labels == IGNORE, own, labels)
    keys = ids << 32 | following + 1
    for image, starts in sequence.images:  # their tokens all have one id
        for number, (at, (rows, columns)) in enumerate(zip(starts - start, image.views, strict=True)):
            if at >= 0:
                about = repr((image.digest, image.change, number, int(following[at + rows * columns - 1])))
                keys[at : at + rows * columns] = -1 - int.from_bytes(hashlib.sha256(about.encode()).digest()[:7])
    return keys


def _common(one: np.ndarray, other: np.ndarray) -> int:
    return int(np.append(one[: len(other)] != other[: len(one)], True).argmax())


def _first_predicting(sequence: Document) -> int:
    """The position of the token before its first label, or else of its last token."""
    return sequence.position + int(np.append(sequence.labels[1:] != IGNORE, True).argmax())


def _before_image(sequence: Document, position: int) -> int:
    """`position`, or the start of the image that it would cut."""
    for image, starts in sequence.images:
        if starts[0] < position < starts[-1] + np.prod(image.views[-1]):
            return int(starts[0])
    return position


def _from(sequence: Document, start: int) -> Document:
    more = sequence.position - start

    def moved(values: np.ndarray | None, fill: int) -> np.ndarray | None:
        if values is None or more <= 0:
            return values if values is None else values[-more:]
        return np.concatenate([np.full((more, *values.shape[1:]), fill, values.dtype), values])

    labels = np.append(IGNORE, moved(sequence.labels, IGNORE)[1:])  # type: ignore[index]
    images = tuple(each._replace(starts=each.starts - start) for each in sequence.images if each.starts[0] >= start)
    weights, columns = moved(sequence.weights, 1), moved(sequence.columns, 0)
    ids = sequence.all_ids(start)
    return replace(sequence, ids=ids, labels=labels, weights=weights, columns=columns, images=images, context=None)
