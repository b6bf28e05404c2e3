"""A tree as a list. Its sequences are sorted, so that each subtree is a run of them, and each has one number: how many
tokens it shares with the one before.

    a b c d    0
    a b c e    3        Two sequences share the least of the numbers between them. So the list is the whole tree, and
    a f        1        taking some of it, or cutting it in two, needs no walk.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def fold(leaves: Iterable[T], shared: list[int], join: Callable[[int, list[T]], T]) -> T:
    """From the leaves to the root, with no recursion. At each fork, `join` gets its position and its subtrees."""
    unfinished: list[tuple[int, list[T]]] = [(-1, [])]
    for tree, position in zip(leaves, [*shared[1:], -1], strict=True):
        while unfinished[-1][0] > position:
            at, subtrees = unfinished.pop()
            tree = join(at, [*subtrees, tree])
        if unfinished[-1][0] < position:
            unfinished.append((position, []))
        unfinished[-1][1].append(tree)
    return unfinished[0][1][0]
