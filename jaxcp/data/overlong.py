"""Making every document fit a row."""

from dataclasses import dataclass, field, replace

import numpy as np

from jaxcp.data.cache import Corpus
from jaxcp.data.files.sources import place
from jaxcp.data.images.store import ImageSpans
from jaxcp.data.tokenized import IGNORE
from jaxcp.errors import UserError


@dataclass(frozen=True)
class Spans:
    """Documents, as ranges of a corpus's tokens."""

    start: np.ndarray
    length: np.ndarray
    targets: np.ndarray  # how many labels something predicts
    joined: np.ndarray  # whether it came in the same record as the one before
    owner: np.ndarray  # its document in the corpus
    part: np.ndarray  # which of that document's pieces it is, from 0

    def take(self, chosen: np.ndarray) -> "Spans":
        return Spans(*(column[chosen] for column in vars(self).values()))


@dataclass(frozen=True)
class Overlong:
    """What `data.overlong` did."""

    documents: int
    labels: int  # that those documents had
    labels_lost: int
    cut: int = 0  # of those documents
    dropped: int = 0  # likewise. The others were split, or parted
    which: np.ndarray = field(default_factory=lambda: np.zeros(0, int), compare=False)  # their indices in the corpus
    rollouts_dropped: int = 0  # from groups whose others were kept
    share_dropped: float = 0.0  # of all the records, where a rollout counts as its share of its group
    unlabelled: int = 0  # spans that were left out for having no label
    longest_dropped: int = 0  # the row that would have held everything


def fit_documents(
    corpus: Corpus, seq_len: int, policy: str, chosen: np.ndarray | bool = True
) -> tuple[Spans, Overlong]:
    """Each `chosen` document becomes no span (dropped), one (whole or cut) or several (split), by `policy`."""
    index = corpus.documents()
    length = index["length"].astype(np.int64)
    start, long = np.cumsum(length) - length, (length > seq_len) & chosen
    if policy == "error" and long.any():
        first = index[long.argmax()]
        raise UserError(
            f"{place(corpus.files[first['file']], first['line'])}: a document has {first['length']} tokens, and "
            f"data.seq_len is {seq_len}. Raise it, or set data.overlong to split, cut or drop."
        )
    cut = long & (index["prompted"] if policy == "auto" else policy == "cut")
    pieces_if_long = 0 if policy == "drop" else (length + seq_len - 1) // seq_len
    pieces = np.where(long & ~cut, pieces_if_long, 1) * chosen
    ends = _ends_between_images(corpus, start, length, np.flatnonzero(long & (pieces > 0)), cut, seq_len)
    pieces[list(ends)] = list(map(len, ends.values()))
    owner = np.repeat(np.arange(len(index)), pieces)
    first_piece = np.cumsum(pieces) - pieces
    offset = (part := np.arange(len(owner)) - first_piece[owner]) * seq_len
    record = np.cumsum(~index["joined"])[owner]
    spans = Spans(
        start=start[owner] + offset,
        length=np.minimum(length[owner] - offset, seq_len),
        targets=index["targets"][owner],
        joined=np.diff(record, prepend=-1) == 0,
        owner=owner,
        part=part,
    )
    for document, its_ends in ends.items():
        own, bounds = first_piece[document] + np.arange(len(its_ends)), np.array([start[document], *its_ends])
        spans.start[own], spans.length[own] = bounds[:-1], np.diff(bounds)
    for piece in np.flatnonzero(long[owner]):
        first = spans.start[piece]
        spans.targets[piece] = np.count_nonzero(corpus.tokens()[first + 1 : first + spans.length[piece], 1] != IGNORE)
    labels = int(index["targets"][long].sum())
    labels_lost = labels - int(spans.targets[long[owner]].sum())
    counts = int((cut & (pieces > 0)).sum()), int((long & (pieces == 0)).sum())
    return spans, Overlong(int(long.sum()), labels, labels_lost, *counts, np.flatnonzero(long))


def with_labels(spans: Spans, overlong: Overlong, index: np.ndarray) -> tuple[Spans, Overlong]:
    """Without those that have no label left. Tokens that were given with none stay, as they do in `Trainer`."""
    may_go = index["prompted"][spans.owner] | np.isin(spans.owner, overlong.which)
    kept = (spans.targets > 0) | ~may_go
    record = np.cumsum(~spans.joined)[kept]
    spans = replace(spans.take(kept), joined=np.diff(record, prepend=-1) == 0)
    return spans, replace(overlong, unlabelled=int((~kept).sum()))


def _ends_between_images(
    corpus: Corpus, start: np.ndarray, length: np.ndarray, long: np.ndarray, cut: np.ndarray, seq_len: int
) -> dict[int, list[int]]:
    """For each `long` document that has images, where its pieces end. It has none if an image is longer than a row."""
    if not len(long) or not len(views := corpus.views()):
        return {}
    images, found = ImageSpans(views), {}
    for document in long.tolist():
        at, stop = int(start[document]), int(start[document] + length[document])
        ends: list[int] = []
        if not images.any_between(at, stop):
            continue
        while at < stop and not (ends and cut[document]):
            if (end := images.whole_up_to(min(at + seq_len, stop))) == at:
                ends.clear()
                break
            ends.append(at := end)
        found[document] = ends
    return found
