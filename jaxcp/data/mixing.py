"""Choosing among documents: holding some out, and repeating sources until each has its share."""

from collections.abc import Sequence

import numpy as np

from jaxcp.data.fitting import Spans
from jaxcp.errors import UserError

MAX_DOCUMENTS = 2**26  # that repeating may add to an epoch


def held_out(index: np.ndarray, fraction: float) -> np.ndarray:
    """Which documents are for evaluation: whole records, the same under any seed, so that runs can be compared."""
    record = np.cumsum(~index["joined"]) - 1
    count = int(np.count_nonzero(~index["joined"]))
    if count < 2:
        raise UserError(f"data.eval_fraction needs at least 2 records in data.train, which has {count}.")
    size = min(max(round(fraction * count), 1), count - 1)
    return (np.random.RandomState(0).permutation(count) < size)[record]


def mix(spans: Spans, source: np.ndarray, weights: Sequence[float], seed: int) -> Spans:
    """An epoch in which each source has its weight's share of the tokens. `source` gives each span's source.

    The source with the most tokens for its weight appears once. One that must appear 2.3 times gets two whole passes,
    and random records worth 0.3 of its tokens. Records are then sorted by how far through their source they start,
    which interleaves the sources evenly, so that the shares hold without shuffling too.
    """
    tokens = np.bincount(source, spans.length, len(weights))
    if not tokens.all():
        raise UserError(f"Source {tokens.argmin() + 1} of data.train has a weight, but no tokens.")
    repeats = np.array(weights) / tokens
    repeats /= repeats.min()
    if (repeats - 1) @ np.bincount(source) > MAX_DOCUMENTS:
        raise UserError(
            f"The weights of data.train would repeat source {repeats.argmax() + 1} {repeats.max():,.0f} times, adding "
            f"over {MAX_DOCUMENTS:,} documents. Bring them nearer to the sources' sizes, or use less of the largest."
        )
    chosen, progress, random = [], [], np.random.RandomState(seed)
    for number, times in enumerate(repeats):
        own = np.flatnonzero(source == number)
        record = np.cumsum(~spans.joined[own]) - 1
        order, sizes = random.permutation(record[-1] + 1), np.bincount(record, spans.length[own])
        midpoints = np.cumsum(sizes[order]) - sizes[order] / 2
        extra = order[midpoints < times % 1 * tokens[number]]
        taken = np.concatenate([np.tile(own, int(times)), own[np.isin(record, extra)]])
        tokens_before = np.cumsum(spans.length[taken]) - spans.length[taken]
        record_start = np.maximum.accumulate(np.where(spans.joined[taken], 0, tokens_before))
        chosen.append(taken)
        progress.append(record_start / spans.length[taken].sum())
    return spans.take(np.concatenate(chosen)[np.argsort(np.concatenate(progress), kind="stable")])
