"""Making every document fit a row."""

from dataclasses import dataclass

import numpy as np

from jaxcp.data.cache import Corpus
from jaxcp.data.formats import IGNORE
from jaxcp.errors import UserError


@dataclass(frozen=True)
class Spans:
    """Documents, as stretches of a corpus's tokens."""

    start: np.ndarray
    length: np.ndarray
    targets: np.ndarray  # how many labels something predicts
    joined: np.ndarray  # whether it came in the same record as the one before


@dataclass(frozen=True)
class Overlong:
    """What `data.overlong` did."""

    documents: int
    labels: int  # that those documents had
    labels_lost: int


def fit_documents(corpus: Corpus, seq_len: int, policy: str) -> tuple[Spans, Overlong]:
    index = corpus.documents()
    length = index["length"].astype(np.int64)
    start, long = np.cumsum(length) - length, length > seq_len
    if policy == "error" and long.any():
        first = index[long.argmax()]
        raise UserError(
            f"{corpus.files[first['file']]}, line {first['line']}: a document has {first['length']} tokens, and "
            f"data.seq_len is {seq_len}. Raise it, or set data.overlong to split, cut or drop."
        )
    pieces = np.where(long, -(-length // seq_len) if policy == "split" else int(policy == "cut"), 1)
    owner = np.repeat(np.arange(len(index)), pieces)
    offset = (np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]) * seq_len
    record = np.cumsum(~index["joined"])[owner]
    spans = Spans(
        start=start[owner] + offset,
        length=np.minimum(length[owner] - offset, seq_len),
        targets=index["targets"][owner],
        joined=np.diff(record, prepend=-1) == 0,
    )
    for piece in np.flatnonzero(long[owner]):
        first = spans.start[piece]
        spans.targets[piece] = np.count_nonzero(corpus.tokens()[first + 1 : first + spans.length[piece], 1] != IGNORE)
    labels = int(index["targets"][long].sum())
    return spans, Overlong(int(long.sum()), labels, labels - int(spans.targets[long[owner]].sum()))
