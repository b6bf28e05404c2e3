"""Random prefix trees, and what a batch says of them when it is read token by token."""

from collections import Counter

import numpy as np

X = -100


def random_sequences(seed, count=6, longest=12, vocab=97):
    """Each goes on from some beginning of an earlier one. Some are equal, end inside another, or share nothing."""
    random, all_ids = np.random.default_rng(seed), [[]]
    for _ in range(count):
        earlier = all_ids[random.integers(len(all_ids))]
        kept = earlier[: random.integers(len(earlier) + 1)] if random.random() < 0.8 else earlier
        more = random.integers(longest + 1) * (random.random() < 0.8) if len(kept) > 1 else longest
        all_ids.append(kept + random.integers(vocab, size=more).tolist())
    masks = (np.arange(len(ids)) >= random.integers(len(ids)) for ids in all_ids[1:])
    return [
        {"input_ids": ids, "labels": np.where(mask, ids, X).tolist()}
        for ids, mask in zip(all_ids[1:], masks, strict=True)
    ]


def labels_apart(sequences):
    """Each label with all the tokens before it, as often as it is trained."""
    return Counter(
        (tuple(each["input_ids"][:at]), label)
        for each in sequences
        for at, label in enumerate(each["labels"])
        if at and label != X
    )


def seen_by(batch, row, token):
    """The places that a token sees, straight from the meaning of the batch's fields."""
    earlier = [
        n
        for start, end in (batch.tree.earlier if batch.tree else ())
        for n in range(start[row, token], end[row, token])
    ]
    segments = batch.segment_ids[row]
    return earlier + np.flatnonzero(segments[: token + 1] == segments[token]).tolist()


def labels_in(batch):
    found = Counter()
    for row, token in zip(*np.nonzero(batch.targets != X), strict=True):
        seen = seen_by(batch, row, token)
        assert batch.position_ids[row, seen].tolist() == list(range(len(seen)))
        count = (batch.records.places[row] == token).sum() if batch.records else batch.label_counts[row, token]
        found[tuple(batch.input_ids[row, seen].tolist()), batch.targets[row, token]] += count
    return found


def sequences_of(rows, span=0):
    """Each stored sequence whole, as its ids and labels."""
    trees, root, found = rows.fitting.trees, int(rows.spans.owner[span]), []
    for branch in sorted(rows.branches(span)):
        pieces = [rows.corpus.tokens()[source] for source, _ in trees.tokens(root, branch._replace(start=0))]
        tokens, (own, _) = np.concatenate(pieces[::-1]), trees.labels(branch)
        tokens[: len(tokens) - (own.stop - own.start), 1] = X
        found.append(tokens)
    return found
