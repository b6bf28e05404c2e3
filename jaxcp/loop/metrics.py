"""metrics.jsonl: one line for each logged step or evaluation. Totals are Python integers, so they are exact."""

import json
import re
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcp.checkpoints.manifest import Totals
from jaxcp.engine.flops import Work, total_flops
from jaxcp.errors import UserError, brief
from jaxcp.objectives.objective import is_reserved

Line = dict[str, Any]


class Rates(NamedTuple):
    """The constants behind the derived fields."""

    steps_per_epoch: int
    non_embedding_parameters: int
    flops: Work  # for each unit of work
    peak_flops: float | None


class Metrics:
    def __init__(self, write: Callable[[str], None], rates: Rates, totals: Totals, lines: Sequence[Line] = ()) -> None:
        self._write, self._rates, self._start = write, rates, totals
        self.lines, self.step, self.tokens = list(lines), totals.step, totals.tokens
        self._loss_sum, self._unlogged = totals.loss_sum, list(totals.unlogged)
        self._unlogged_metrics = list(totals.unlogged_metrics)
        self.last_loss, self._step_seconds = 0.0, 0.0
        self.longest_step: float | None = None  # in seconds, since this process started
        self.start_clock()

    def start_clock(self) -> None:
        self._began = time.perf_counter() - self._start.seconds
        self._start_line()

    @property
    def epoch(self) -> float:
        return self.step / self._rates.steps_per_epoch

    @property
    def evaluated(self) -> bool:
        """Whether this step's evaluation is logged."""
        return bool(self.lines) and self.lines[-1]["step"] == self.step and "eval_loss" in self.lines[-1]

    def pace(self) -> tuple[float, float]:
        """The seconds a step and the tokens a second, over the steps since this process started."""
        steps, tokens = self.step - self._start.step, self.tokens - self._start.tokens
        return self._step_seconds / steps, tokens / self._step_seconds

    def totals(self) -> Totals:
        return Totals(
            step=self.step,
            tokens=self.tokens,
            loss_sum=self._loss_sum,
            unlogged=self._unlogged,
            unlogged_metrics=self._unlogged_metrics,
            seconds=time.perf_counter() - self._began,
        )

    def summary(self) -> Line:
        return {"train_loss": self._loss_sum / self.step, "train_runtime": time.perf_counter() - self._began}

    def count_step(self, loss: float, work: Work, seconds: float, metrics: dict[str, float] | None = None) -> None:
        self.step += 1
        self.tokens += work.tokens
        self._loss_sum += loss
        self._unlogged.append(loss)
        self._unlogged_metrics += [metrics] if metrics else []
        self._flops_since_line += total_flops(self._rates.flops, work)
        self._step_seconds += seconds
        self.last_loss, self.longest_step = loss, max(seconds, self.longest_step or 0)

    def log_step(self, grad_norm: float, learning_rate: float, peak_memory: int | None) -> Line:
        seconds = time.perf_counter() - self._last_line_time
        line = {
            "loss": sum(self._unlogged) / len(self._unlogged),
            "grad_norm": grad_norm,
            "learning_rate": learning_rate,
            "tokens_per_second": (self.tokens - self._last_line_tokens) / seconds,
            "model_flops_per_second": self._flops_since_line / seconds,
        }
        for name in dict.fromkeys(name for metrics in self._unlogged_metrics for name in metrics):
            line[name] = statistics.fmean(metrics[name] for metrics in self._unlogged_metrics if name in metrics)
        if self._rates.peak_flops:
            line["mfu"] = line["model_flops_per_second"] / self._rates.peak_flops
        if peak_memory:
            line["peak_memory_bytes"] = peak_memory
        self._unlogged, self._unlogged_metrics = [], []
        return self.log(line)

    def log(self, fields: Line) -> Line:
        flos = 6 * self.tokens * self._rates.non_embedding_parameters
        line = {
            "step": self.step,
            "epoch": self.epoch,
            **fields,
            "num_input_tokens_seen": self.tokens,
            "total_flos": flos,
        }
        self._write(json.dumps(line, allow_nan=False) + "\n")
        self.lines.append(line)
        self._start_line()
        return line

    def _start_line(self) -> None:
        self._last_line_time, self._last_line_tokens, self._flops_since_line = time.perf_counter(), self.tokens, 0.0


def eval_sets(line: Line) -> list[str]:
    """The names of the sets that an evaluation's line has metrics for."""
    return [found[1] for key in line if (found := re.fullmatch(r"eval_(.+)_loss", key))]


def users_metrics(given: object, taken: Collection[str]) -> dict[str, float]:
    """As plain numbers, under names that every tracker and the plot can take. `taken` are the objective's names."""
    if not isinstance(given, Mapping):
        raise UserError(f"metrics is {brief(given)}. Give a dict from names to numbers.")
    for name in given:
        if not isinstance(name, str) or not re.fullmatch(r"[^\W_][\w ./@-]*", name):
            raise UserError(
                f"A metric is named {brief(name)}. Give a string that starts with a letter or a digit, and otherwise "
                "has only those, spaces and _ . / @ -."
            )
        if is_reserved(name) or name in taken or name == "global_step":
            raise UserError(f"A metric is named {brief(name)}, a name that jaxcp logs itself. Rename it.")
    return {name: _number(name, value) for name, value in given.items()}


def _number(name: str, value: Any) -> float:
    """A scalar of NumPy, JAX or torch will do. Trackers keep float32."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, int | float) or not abs(number) <= float(np.finfo(np.float32).max):
        raise UserError(f"The metric {name} is {brief(value)}. Give one finite number, or leave it out of this step.")
    return float(number)


def objective_metrics(line: Line) -> list[str]:
    """The names of those on a step's line."""
    return [name for name in line if not is_reserved(name)]
