"""Making records fit rows.

A tree becomes no span (it is left out), one (whole or cut) or several (a split document, or subtrees that each have
the trunk). Whatever a span came from, a row takes it as a list of branches.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from jaxcp.data.cache import Corpus
from jaxcp.data.images.store import ImageSpans
from jaxcp.data.tokenized import IGNORE
from jaxcp.data.trees.layout import Branch, Subtree, branches_of
from jaxcp.data.trees.parting import cut_evenly, keeping_together, least_repeated
from jaxcp.data.trees.stored import Sharing, Trees
from jaxcp.errors import UserError

SHORTEN = "shorten"  # as `data.overlong`, for `verify` alone: a document is split, and a trunk loses its beginning
DROP_WHOLE = "drop whole"  # what `drop` did in the first release: a group was not parted first


@dataclass(frozen=True)
class Spans:
    """What goes into rows."""

    start: np.ndarray  # among the corpus's tokens
    length: np.ndarray
    targets: np.ndarray  # how many labels something predicts
    sequences: np.ndarray  # how many it has; 0 in a plain document
    apart: np.ndarray  # the tokens that those would take if they shared none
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


@dataclass(frozen=True)
class Rules:
    seq_len: int
    policy: str = "auto"  # `data.overlong`
    sharing: Sharing = Sharing.ALL
    by_label: bool = False  # whether a label's loss is independent of all others, as under SFT
    may_part: bool = False  # whether a completion's loss is independent of the others
    whole_completions: bool = False  # whether a completion's sequences must then still share a row
    may_cut_lone: bool = False  # whether a tree's only completion means the same without its end
    needs_labels: bool = False  # whether a span with no label left is left out


@dataclass(frozen=True)
class Fitting:
    corpus: Corpus
    rules: Rules
    _parts: dict[int, list[list[Branch]]] = field(default_factory=dict)  # of the trees that are too long

    @cached_property
    def trees(self) -> Trees:
        return Trees(self.corpus, self.rules.sharing)

    @property
    def index(self) -> np.ndarray:
        return self.trees.index

    @cached_property
    def _images(self) -> ImageSpans:
        return ImageSpans(self.corpus.views())

    def branches(self, root: int, part: int) -> list[Branch]:
        if root in self._parts:
            return self._parts[root][part]
        if (length := int(self.trees.lengths[root])) or not len(self.trees.sequences(root)):
            return [Branch(root, 0, length)]
        return branches_of(self.trees.whole(root))

    def fit(self, chosen: np.ndarray | bool = True) -> tuple[Spans, Overlong]:
        """The spans of the trees whose documents are `chosen`."""
        trees = self.trees
        is_chosen = np.broadcast_to(chosen, len(self.index))[trees.borders[:-1]]
        roots, targets = trees.borders[:-1][is_chosen], trees.totals(self.index["targets"])[is_chosen]
        is_long = trees.sizes[roots] > self.rules.seq_len
        self._parts.update({root: self._made_to_fit(root) for root in roots[is_long].tolist()})
        counts = np.ones(len(roots), int)
        counts[is_long] = [len(self._parts[root]) for root in roots[is_long]]
        owner, part = roots.repeat(counts), np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)
        sequences, apart = np.diff(trees.borders)[is_chosen] - 1, trees.totals(trees.lengths)[is_chosen]
        own = targets.repeat(counts), sequences.repeat(counts), apart.repeat(counts)
        spans = Spans(trees.starts[owner], trees.sizes[owner], *own, np.zeros(len(owner), bool), owner, part)
        for span in np.flatnonzero(changed := is_long.repeat(counts)):
            branches = self.branches(owner[span], part[span])
            spans.start[span] += branches[0].start
            spans.length[span] = sum(branch.length for branch in branches)
            spans.targets[span] = sum(map(self._labels, branches))
            spans.sequences[span] = min(spans.sequences[span], len(branches))
            spans.apart[span] = sum(branch.position + branch.length for branch in branches)
        overlong = self._account(
            roots[is_long], len(roots), int(targets[is_long].sum()), int(spans.targets[changed].sum())
        )
        kept = self._worth_a_row(spans, changed)
        return kept, replace(overlong, unlabelled=len(owner) - len(kept.owner))

    def _worth_a_row(self, spans: Spans, changed: np.ndarray) -> Spans:
        """A document with no label stays if others of its record have some. So do rollouts, which TRL counts."""
        record, is_tree = np.cumsum(~self.index["joined"])[spans.owner], spans.sequences > 0
        labels = np.where(changed, spans.targets, np.bincount(record, spans.targets)[record])
        kept = (labels > 0) | (is_tree & (not self.rules.by_label)) | (not self.rules.needs_labels)
        return replace(spans.take(kept), joined=(np.diff(record[kept], prepend=-1) == 0) & ~is_tree[kept])

    def _account(self, long: np.ndarray, records: int, labels: int, labels_kept: int) -> Overlong:
        cut = dropped = rollouts = longest = 0
        share, completions = 0.0, self.index["completion"]
        for root in long.tolist():
            sequences, parts = self.trees.sequences(root), self._parts[root]
            kept = [branch for branches in parts for branch in branches]
            is_cut = any(each.stop < self.trees.lengths[each.document] for each in kept)
            cut, dropped = cut + (is_cut and (len(sequences) > 0 or len(parts) == 1)), dropped + (not parts)
            if self.rules.by_label or not len(sequences):
                continue
            count = int(completions[sequences[-1]]) + 1
            if lost := count - len({int(completions[branch.document]) for branch in kept}):
                needed = self._needed(self.trees.whole(root)).max() if self.rules.may_part else self.trees.sizes[root]
                longest, rollouts = max(longest, int(needed)), rollouts + lost * bool(parts)
                share += lost / count / records
        return Overlong(len(long), labels, labels - labels_kept, cut, dropped, long, rollouts, share, longest)

    def _made_to_fit(self, root: int) -> list[list[Branch]]:
        rules, sequences = self.rules, self.trees.sequences(root)
        if rules.policy == "error":
            what = "the record's sequences take" if rules.by_label else "the prompt and its completions take"
            raise UserError(
                f"{self.corpus.place(self.index[root])}: {what if len(sequences) else 'a document has'} "
                f"{self.trees.sizes[root]} tokens, and data.seq_len is {rules.seq_len}. Raise it, or give "
                "data.overlong another value."
            )
        if rules.policy == "drop" and len(sequences) and (rules.by_label or rules.may_part):
            return list(map(branches_of, self._parted(self.trees.whole(root))))
        if rules.policy in ("drop", DROP_WHOLE):
            return []
        if not len(sequences):
            cuts = rules.policy == "cut" or (rules.policy == "auto" and self.index["prompted"][root])
            return [[Branch(root, *ends)] for ends in pairwise(self._ends(root, only_first=cuts))]
        tree, completions = self.trees.whole(root), int(self.index["completion"][sequences[-1]]) + 1
        is_lone = rules.may_cut_lone and completions == 1
        if not (rules.by_label or rules.policy in ("cut", SHORTEN) or (rules.policy == "auto" and is_lone)):
            return list(map(branches_of, self._parted(tree))) if rules.may_part else []
        if completions == len(sequences) and not rules.by_label:
            return self._cut_to_one_row(root, tree)
        if rules.policy != SHORTEN and (rules.whole_completions or not (rules.by_label or rules.may_part or is_lone)):
            return list(map(branches_of, self._parted(tree))) if rules.may_part else []
        first = self._first_kept(root, copies=1)
        tree = self._cut(root, tree, np.minimum(tree.lengths, first + rules.seq_len), first)
        return list(map(branches_of, least_repeated(tree, rules.seq_len))) if tree.lengths.min() > first else []

    def _ends(self, root: int, only_first: bool) -> list[int]:
        """Between which a document is split. No image is cut in two, so one that is longer than a row leaves none."""
        ends, length = [0], int(self.index["length"][root])
        while ends[-1] < length and not (only_first and len(ends) > 1):
            if (end := self._whole_up_to(root, root, min(ends[-1] + self.rules.seq_len, length))) == ends[-1]:
                return []
            ends.append(end)
        return ends

    def _whole_up_to(self, root: int, document: int, length: int) -> int:
        """That length of a sequence, or a shorter one if it would cut an image."""
        for last, _ in self.trees.tokens(root, Branch(document, 0, length)):
            return length + self._images.whole_up_to(last.stop) - last.stop
        return 0

    def _needed(self, tree: Subtree) -> np.ndarray:
        """For each sequence, the shortest row in which all of its completion can be trained."""
        completions = self.index["completion"][tree.documents]
        needed = np.zeros(completions.max() + 1, int)
        np.maximum.at(needed, completions, tree.lengths)
        for number in np.flatnonzero(np.bincount(completions) > 1) if self.rules.whole_completions else ():
            needed[number] = tree.take(np.flatnonzero(completions == number)).size
        return needed[completions]

    def _parted(self, tree: Subtree) -> list[Subtree]:
        """Without the completions that don't fit, since a reward belongs to all of one."""
        if not len(kept := np.flatnonzero(self._needed(tree) <= self.rules.seq_len)):
            return []
        completions = self.index["completion"][(tree := tree.take(kept)).documents]
        if self.rules.whole_completions and np.bincount(completions).max() > 1:
            return keeping_together(tree, completions, self.rules.seq_len)
        return least_repeated(tree, self.rules.seq_len)

    def _first_kept(self, root: int, copies: int) -> int:
        trunk = int(self.index["length"][root])
        return max(trunk - self.rules.seq_len // (2 * copies), 0) if self.rules.policy == SHORTEN else 0

    def _cut(self, root: int, tree: Subtree, lengths: np.ndarray, first: int) -> Subtree:
        pairs = zip(tree.documents.tolist(), lengths.tolist(), strict=True)
        return tree.cut(np.array([self._whole_up_to(root, *pair) for pair in pairs]), first)

    def _cut_to_one_row(self, root: int, tree: Subtree) -> list[list[Branch]]:
        """Nothing, if that would take all of a completion's labels."""
        trunk, seq_len = int(self.index["length"][root]), self.rules.seq_len
        copies = len(tree.documents) if self.rules.sharing is Sharing.NOTHING else 1
        first = self._first_kept(root, copies)
        tree = self._cut(
            root, tree, trunk + cut_evenly(tree.lengths - trunk, seq_len - copies * (trunk - first)), first
        )
        branches = branches_of(tree)
        keeps_labels = all((self._labels(each) > 0) == (self.index["targets"][each.document] > 0) for each in branches)
        return [branches] if tree.size <= seq_len and keeps_labels else []

    def _labels(self, branch: Branch) -> int:
        return int(np.count_nonzero(self.corpus.tokens()[self.trees.labels(branch)[0], 1] != IGNORE))
