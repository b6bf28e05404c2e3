"""Which evaluation is the best. It follows from the logged lines, so a continued run needs no more state."""

from collections.abc import Iterable
from dataclasses import dataclass

from jaxcp.config.training import TrainConfig
from jaxcp.loop.metrics import Line


@dataclass
class Best:
    config: TrainConfig
    step: int | None = None
    metric: float | None = None

    def update(self, line: Line) -> None:
        """As in `Trainer`, an equal is no better, and the evaluation before the first step doesn't count."""
        value, sign = line.get(self.config.best_metric_key or ""), 1 if self.config.greater_is_better else -1
        if value is not None and line["step"] > 0 and (self.metric is None or sign * value > sign * self.metric):
            self.step, self.metric = line["step"], value


def best_of(config: TrainConfig, lines: Iterable[Line]) -> Best:
    best = Best(config)
    for line in lines:
        best.update(line)
    return best
