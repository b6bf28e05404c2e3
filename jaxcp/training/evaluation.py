"""Scoring `data.eval`. The devices score each label, and the host adds up in float64."""

import math
from collections.abc import Callable, Generator
from contextlib import closing

import jax
import numpy as np

from jaxcp.data.batch import Batch
from jaxcp.data.feed import Feed
from jaxcp.errors import NonFiniteError
from jaxcp.models.decoder import Decoder
from jaxcp.objectives.objective import Sums
from jaxcp.training.metrics import Line
from jaxcp.training.step import Scores, Step

_OCTAVES = 25  # of positions, up to the longest row


class Tally:
    """SFT's metrics."""

    def __init__(self) -> None:
        self._loss, self._labels, self._right = np.zeros(_OCTAVES), np.zeros(_OCTAVES, np.int64), 0

    def add(self, scores: Scores, sums: Sums) -> None:
        scores = Scores(*(x[scores.loss_weights != 0] for x in scores))
        octave = np.frexp(scores.position_ids + 1)[1] - 1  # a label that follows 2ⁿ to 2ⁿ⁺¹ − 1 tokens is in octave n
        self._loss -= np.bincount(octave, scores.logprobs * scores.loss_weights, _OCTAVES)
        self._labels += np.bincount(octave, minlength=_OCTAVES)
        self._right += int(np.count_nonzero(scores.predictions == scores.targets))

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


class Scorer:
    """The compiled forward pass."""

    def __init__(self, step: Step, abstract_model: Decoder, batch: Batch) -> None:
        self.batch, self._layout = batch, step.cp.layout
        self.program = jax.jit(step.evaluate).lower(abstract_model, batch).compile()

    def scores(self, model: Decoder, feed: Feed) -> Generator[tuple[Scores, Sums], None, None]:
        """For each batch, on the host and in the order of the text."""
        with feed.stream(range(feed.batches_per_epoch)) as batches:
            for batch in batches:
                scores, sums = jax.device_get(self.program(model, batch))
                yield jax.tree.map(self._in_text_order, scores), sums

    def _in_text_order(self, x: np.ndarray) -> np.ndarray:
        return self._layout.in_text_order(x)[:, : self._layout.seq_len]


class Evaluation:
    def __init__(self, scorer: Scorer, feeds: dict[str, Feed]) -> None:
        """`feeds` has one for each set, by its name. That of a lone set is empty."""
        self._scorer, self._feeds = scorer, feeds
        self.row_count = sum(feed.row_count for feed in feeds.values())
        self.batches = sum(feed.batches_per_epoch for feed in feeds.values())

    def scores(self, model: Decoder) -> Generator[tuple[str, int, Scores, Sums], None, None]:
        """Each batch's set, its number in that, and what the scorer gives for it."""
        for name, feed in self._feeds.items():
            with closing(self._scorer.scores(model, feed)) as batches:
                for number, (scores, sums) in enumerate(batches):
                    yield name, number, scores, sums

    def metrics(self, model: Decoder, step: int, interrupted: Callable[[], object]) -> Line | None:
        """None if `interrupted` came true first."""
        tallies = Tallies()
        with closing(self.scores(model)) as batches:
            for _ in range(self.batches):
                if interrupted():
                    return None
                name, _, scores, sums = next(batches)
                tallies.add(name, scores, sums)
        return tallies.metrics(f"At step {step}")
