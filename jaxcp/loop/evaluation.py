"""Scoring `data.eval`. The devices score each label, and the host adds up in float64."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np

from jaxcp.data.loader import DataLoader
from jaxcp.data.rows import Labelled, Rows
from jaxcp.engine.engine import Engine
from jaxcp.engine.step import Scores
from jaxcp.errors import NonFiniteError
from jaxcp.loop.metrics import Line
from jaxcp.models.decoder import Decoder
from jaxcp.objectives.objective import Sums

_OCTAVES = 25  # of positions, up to the longest row


class Tally:
    """SFT's metrics."""

    def __init__(self) -> None:
        self._loss, self._labels, self._right = np.zeros(_OCTAVES), np.zeros(_OCTAVES, np.int64), 0

    def add(self, scores: Scores, sums: Sums) -> None:
        scores = Scores(*(x[scores.counts > 0] for x in scores))
        octave = np.frexp(scores.position_ids + 1)[1] - 1  # a label that follows 2ⁿ to 2ⁿ⁺¹ − 1 tokens is in octave n
        self._loss -= np.bincount(octave, scores.logprobs * scores.loss_weights, _OCTAVES)
        self._labels += np.bincount(octave, scores.counts, _OCTAVES).astype(np.int64)
        self._right += int(scores.counts[scores.predictions == scores.targets].sum())

    def metrics(self, where: str, prefix: str = "eval_") -> Line:
        labels = int(self._labels.sum())
        if not math.isfinite(loss := float(self._loss.sum()) / labels):
            raise NonFiniteError(f"{where} the eval loss is {loss}.")
        by_position = [
            {"start": 2**octave, "end": 2 ** (octave + 1), "loss": total / count, "labels": count}
            for octave, (total, count) in enumerate(zip(self._loss.tolist(), self._labels.tolist(), strict=True))
            if count
        ]
        return {
            f"{prefix}loss": loss,
            f"{prefix}perplexity": math.exp(min(loss, 700)),  # JSON has no infinity
            f"{prefix}accuracy": self._right / labels,
            f"{prefix}loss_by_position": by_position,
        }


class SumsTally:
    """Another objective's loss and metrics, each a mean over all the data."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}  # [mean, (total, terms)]

    def add(self, scores: Scores, sums: Sums) -> None:
        self._sums = {name: self._sums.get(name, 0) + np.array(parts, np.float64) for name, parts in sums.items()}

    def metrics(self, where: str, prefix: str = "eval_") -> Line:
        means = {name: float((sums[:, 0] / np.maximum(sums[:, 1], 1)).sum()) for name, sums in self._sums.items()}
        if broken := [name for name, mean in means.items() if not math.isfinite(mean)]:
            raise NonFiniteError(f"{where} the eval {broken[0]} is {means[broken[0]]}.")
        return {f"{prefix}{name}": means[name] for name in dict.fromkeys(("loss", *means))}


class Tallies:
    """One for all the eval data together, whose name is empty, and one for each named set."""

    def __init__(self) -> None:
        self._named: dict[str, Tally | SumsTally] = {}

    def add(self, name: str, scores: Scores, sums: Sums) -> None:
        for each in dict.fromkeys(("", name)):
            self._named.setdefault(each, SumsTally() if sums else Tally()).add(scores, sums)

    def metrics(self, where: str) -> Line:
        lines = (tally.metrics(where, f"eval_{name}_" if name else "eval_") for name, tally in self._named.items())
        return {key: value for line in lines for key, value in line.items()}


def scores_of(
    engine: Engine, loader: DataLoader, model: Decoder | None = None
) -> Generator[tuple[Scores, Sums], None, None]:
    """For each batch of an epoch."""
    with loader.stream(range(loader.batches_per_epoch)) as batches:
        yield from (engine.forward(batch, model) for batch in batches)


def scores_by_sequence(rows: Rows, number: int, scores: Scores) -> Iterator[tuple[Labelled, Scores]]:
    """For each sequence in the batch of this number, the scores of its labels."""
    size = len(scores.targets)
    for place, row in enumerate(range(len(rows))[number * size :][:size]):
        for each in rows.labelled(row):
            yield (
                each,
                Scores(*(x[place, each.places] for x in scores))._replace(loss_weights=rows.weights(each.stored)),
            )


class Evaluation:
    def __init__(self, engine: Engine, loaders: dict[str, DataLoader]) -> None:
        """`loaders` has one for each set, by its name. That of a lone set is empty."""
        self._engine, self._loaders = engine, loaders
        self.row_count = sum(loader.row_count for loader in loaders.values())
        self.batches = sum(loader.batches_per_epoch for loader in loaders.values())

    def scores(self) -> Generator[tuple[str, int, Scores, Sums], None, None]:
        """Each batch's set, its number in that, and what the engine gives for it."""
        for name, loader in self._loaders.items():
            with closing(scores_of(self._engine, loader)) as batches:
                for number, (scores, sums) in enumerate(batches):
                    yield name, number, scores, sums

    def metrics(self, step: int, interrupted: Callable[[], object]) -> Line | None:
        """None if `interrupted` came true first."""
        tallies = Tallies()
        with closing(self.scores()) as batches:
            for _ in range(self.batches):
                if interrupted():
                    return None
                name, _, scores, sums = next(batches)
                tallies.add(name, scores, sums)
        return tallies.metrics(f"At step {step}")
