"""Making records fit rows. A record is a set of trees: each is a document, or a prompt with its completions.

    a document     │ its tokens │
    shared         │ prompt │ completion 1 │ completion 2 │           each completion sees the prompt too
    repeated       │ prompt   completion 1 │ prompt   completion 2 │  two ordinary documents

A tree is known by the number of its root among the corpus's documents. It becomes no span (it is left out), one (whole
or cut) or several (a split document, or a group whose parts each have the prompt).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxcp.data.cache import Corpus
from jaxcp.data.images.store import ImageSpans
from jaxcp.data.packing import pack_in_order
from jaxcp.data.tokenized import IGNORE
from jaxcp.errors import UserError

SHORTEN = "shorten"  # as `data.overlong`, for `verify` alone: a document is split, and a prompt loses its beginning


@dataclass(frozen=True)
class Spans:
    """What goes into rows."""

    start: np.ndarray  # among the corpus's tokens
    length: np.ndarray
    targets: np.ndarray  # how many labels something predicts
    joined: np.ndarray  # whether it came in the same record as the one before
    owner: np.ndarray  # its tree
    part: np.ndarray  # which of that tree's parts it is, from 0

    def take(self, chosen: np.ndarray) -> "Spans":
        return Spans(*(column[chosen] for column in vars(self).values()))


@dataclass(frozen=True)
class Overlong:
    """What `data.overlong` did."""

    documents: int  # how many trees were longer than a row
    labels: int  # that those had
    labels_lost: int
    cut: int = 0  # of those
    dropped: int = 0  # likewise. The others were split, or parted
    which: np.ndarray = field(default_factory=lambda: np.zeros(0, int), compare=False)
    rollouts_dropped: int = 0  # from groups whose others were kept
    share_dropped: float = 0.0  # of the records with completions. A rollout counts as its share of its group
    longest_dropped: int = 0  # the row that would have held all of those
    unlabelled: int = 0  # spans that were left out for having no label


class Piece(NamedTuple):
    """Some of one document's tokens, where they lie in their span."""

    completion: int  # counted from 1; 0 is the root
    source: slice  # of the corpus's tokens
    at: int = 0
    position: int = 0  # of its first token
    repeated: int = 0  # how many of its first tokens are copies of earlier ones

    @property
    def length(self) -> int:
        return self.source.stop - self.source.start


@dataclass(frozen=True)
class Rules:
    seq_len: int
    policy: str = "auto"  # `data.overlong`
    shared: bool = True  # whether the model lets completions share a prompt
    may_part: bool = False  # whether a completion's loss is independent of the others
    may_cut_lone: bool = False  # whether a tree's only completion means the same without its end
    needs_labels: bool = False  # whether a span with no label left is left out


@dataclass(frozen=True)
class Fitting:
    corpus: Corpus
    rules: Rules
    _parts: dict[int, list[list[Piece]]] = field(default_factory=dict)  # of the trees that are too long

    @cached_property
    def index(self) -> np.ndarray:
        return self.corpus.documents()

    @cached_property
    def starts(self) -> np.ndarray:
        return np.r_[0, np.cumsum(self.index["length"], dtype=np.int64)]

    @cached_property
    def _borders(self) -> np.ndarray:
        return np.r_[np.flatnonzero(~self.index["is_completion"]), len(self.index)]

    @cached_property
    def _images(self) -> ImageSpans:
        return ImageSpans(self.corpus.views())

    @cached_property
    def lengths(self) -> np.ndarray:
        """For each root, the room that its tree takes whole."""
        roots, lengths = self._borders[:-1], np.zeros(len(self.index), np.int64)
        copies = 0 if self.rules.shared else np.maximum(np.diff(self._borders) - 2, 0)
        lengths[roots] = np.diff(self.starts[self._borders]) + copies * self.index["length"][roots]
        return lengths

    def completions(self, root: int) -> np.ndarray:
        """Their documents."""
        return np.arange(root + 1, self._borders[self._borders.searchsorted(root, "right")])

    def pieces(self, root: int, part: int) -> list[Piece]:
        return self._parts[root][part] if root in self._parts else self._laid_out(root, self.completions(root))

    def fit(self, chosen: np.ndarray | bool = True) -> tuple[Spans, Overlong]:
        """The spans of the trees whose documents are `chosen`."""
        targets = np.diff(np.r_[0, np.cumsum(self.index["targets"], dtype=np.int64)][self._borders])
        is_chosen = np.broadcast_to(chosen, len(self.index))[self._borders[:-1]]
        roots, targets = self._borders[:-1][is_chosen], targets[is_chosen]
        is_long = self.lengths[roots] > self.rules.seq_len
        self._parts.update({root: self._made_to_fit(root) for root in roots[is_long].tolist()})
        counts = np.ones(len(roots), int)
        counts[is_long] = [len(self._parts[root]) for root in roots[is_long]]
        owner, part = roots.repeat(counts), np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)
        spans = Spans(
            self.starts[owner], self.lengths[owner], targets.repeat(counts), np.zeros(len(owner), bool), owner, part
        )
        for span in np.flatnonzero(changed := is_long.repeat(counts)):
            pieces = self.pieces(owner[span], part[span])
            spans.start[span], spans.length[span] = pieces[0].source.start, sum(piece.length for piece in pieces)
            spans.targets[span] = sum(map(self._labels, pieces))
        overlong = self._account(
            roots[is_long], len(roots), int(targets[is_long].sum()), int(spans.targets[changed].sum())
        )
        kept = self._worth_a_row(spans, changed)
        return kept, replace(overlong, unlabelled=len(owner) - len(kept.owner))

    def _worth_a_row(self, spans: Spans, changed: np.ndarray) -> Spans:
        """A document with no label stays if others of its record have some. So do rollouts, which TRL counts."""
        record = np.cumsum(~self.index["joined"])[spans.owner]
        has_completions = np.r_[self.index["is_completion"], False][spans.owner + 1]
        labels = np.where(changed, spans.targets, np.bincount(record, spans.targets)[record])
        kept = (labels > 0) | has_completions | (not self.rules.needs_labels)
        return replace(spans.take(kept), joined=(np.diff(record[kept], prepend=-1) == 0) & ~has_completions[kept])

    def _account(self, long: np.ndarray, trees: int, labels: int, labels_kept: int) -> Overlong:
        cut = dropped = rollouts = longest = 0
        share = 0.0
        for root in long.tolist():
            completions, parts = self.completions(root), self._parts[root]
            lost = len(completions) - sum(piece.completion > 0 for pieces in parts for piece in pieces)
            cut, dropped = cut + (bool(parts) and self._cuts(root)), dropped + (not parts)
            if lost:
                alone = self.index["length"][root] + self.index["length"][completions].max()
                longest = max(longest, int(alone if self.rules.may_part else self.lengths[root]))
                rollouts, share = rollouts + lost * bool(parts), share + lost / len(completions) / trees
        return Overlong(len(long), labels, labels - labels_kept, cut, dropped, long, rollouts, share, longest)

    def _cuts(self, root: int) -> bool:
        rules, count = self.rules, len(self.completions(root))
        if rules.policy == "auto":
            return rules.may_cut_lone and count == 1 if count else bool(self.index["prompted"][root])
        return rules.policy == "cut" or (rules.policy == SHORTEN and count > 0)

    def _made_to_fit(self, root: int) -> list[list[Piece]]:
        rules, completions = self.rules, self.completions(root)
        if rules.policy == "error":
            what = "the prompt and its completions take" if len(completions) else "a document has"
            raise UserError(
                f"{self.corpus.place(self.index[root])}: {what} {self.lengths[root]} tokens, and data.seq_len is "
                f"{rules.seq_len}. Raise it, or give data.overlong another value."
            )
        if rules.policy == "drop":
            return []
        if not len(completions):
            return [[Piece(0, slice(*ends))] for ends in pairwise(self._ends(root, only_first=self._cuts(root)))]
        if self._cuts(root):
            return list(self._with_ends_cut(root, completions))
        return list(self._parted(root, completions)) if rules.may_part else []

    def _ends(self, root: int, only_first: bool) -> list[int]:
        """Between which a document is split. No image is cut in two, so one that is longer than a row leaves none."""
        ends, stop = [int(self.starts[root])], int(self.starts[root + 1])
        while ends[-1] < stop and not (only_first and len(ends) > 1):
            if (end := self._images.whole_up_to(min(ends[-1] + self.rules.seq_len, stop))) == ends[-1]:
                return []
            ends.append(end)
        return ends

    def _parted(self, root: int, completions: np.ndarray) -> Iterator[list[Piece]]:
        """Without the completions that don't fit a row even alone."""
        prompt, seq_len = int(self.index["length"][root]), self.rules.seq_len
        if len(kept := completions[prompt + self.index["length"][completions] <= seq_len]):
            once = prompt * self.rules.shared
            part = pack_in_order(self.index["length"][kept] + prompt - once, seq_len - once, np.ones(len(kept), bool))
            yield from (self._laid_out(root, some) for some in np.split(kept, np.flatnonzero(np.diff(part)) + 1))

    def _with_ends_cut(self, root: int, completions: np.ndarray) -> Iterator[list[Piece]]:
        """Nothing, if that would take all of a completion's labels."""
        seq_len, copies = self.rules.seq_len, 1 if self.rules.shared else len(completions)
        prompt = int(self.index["length"][root])
        prompt = min(prompt, seq_len // (2 * copies)) if self.rules.policy == SHORTEN else prompt
        lengths = cut_evenly(self.index["length"][completions], seq_len - copies * prompt)
        if len(completions) == 1:  # only a lone completion may have images
            start = int(self.starts[root + 1])
            lengths = np.array([self._images.whole_up_to(start + int(lengths[0])) - start])
        pieces = self._laid_out(root, completions, prompt, lengths)
        has_labels = [self._labels(piece) > 0 for piece in pieces if piece.completion]
        if (
            sum(piece.length for piece in pieces) <= seq_len
            and (has_labels == (self.index["targets"][completions] > 0)).all()
        ):
            yield pieces

    def _laid_out(
        self, root: int, completions: np.ndarray, prompt: int | None = None, lengths: np.ndarray | None = None
    ) -> list[Piece]:
        """With the last `prompt` tokens of the root, and these `lengths` of the completions; by default, all."""
        start, end = self.starts[root : root + 2].tolist()
        prompt = end - start if prompt is None else prompt
        lengths = self.index["length"][completions] if lengths is None else lengths
        pieces, at = [trunk := Piece(0, slice(end - prompt, end))], prompt
        for number, (document, length) in enumerate(zip(completions.tolist(), lengths.tolist(), strict=True)):
            if number and not self.rules.shared:
                pieces.append(trunk._replace(at=at, repeated=prompt))
                at += prompt
            first = int(self.starts[document])
            pieces.append(Piece(document - root, slice(first, first + length), at, prompt, int(number > 0)))
            at += length
        return pieces

    def _labels(self, piece: Piece) -> int:
        return int(np.count_nonzero(self.corpus.tokens()[piece.source, 1][1:] != IGNORE))


def cut_evenly(lengths: np.ndarray, room: int) -> np.ndarray:
    """The longest are cut first, to one length, until they fit. Each keeps at least its first token."""
    ascending = np.sort(lengths).astype(np.int64)
    before = np.cumsum(ascending) - ascending
    limit = ((room - before) // np.arange(len(lengths), 0, -1)).max()
    return np.minimum(lengths, max(limit, 1))
