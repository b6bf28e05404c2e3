"""The steps of a run, and what falls due between them."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import jax
import numpy as np

from jaxcp.data.batch import Batch
from jaxcp.engine.step import StepResult
from jaxcp.errors import NonFiniteError
from jaxcp.formatting import amount
from jaxcp.loop.callbacks import Callbacks
from jaxcp.loop.metrics import Line, Metrics
from jaxcp.loop.reporting.trackers import Trackers
from jaxcp.loop.rewards import Rewards
from jaxcp.loop.run import Run
from jaxcp.loop.samples import sample_for_show
from jaxcp.loop.saver import Requests, RunSaver, SaveReason
from jaxcp.loop.schedule import Schedule
from jaxcp.runtime.buckets.addresses import as_given
from jaxcp.runtime.memory import peak_memory

_ADVICE = "No model was saved. Lower train.learning_rate, or check the data and the weights."


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

    output_dir: Path | str  # a string is a bucket's address
    model_dir: Path | str
    metrics: list[Line]  # the lines of metrics.jsonl
    train_loss: float
    eval_loss: float | None  # of the saved model; None without `data.eval`


class Evaluating(Protocol):
    row_count: int

    def metrics(self, step: int, interrupted: Callable[[], object]) -> Line | None: ...


@dataclass
class Loop:
    """All processes take the same batches through the same programs. They decide anything else in `_meet`."""

    run: Run
    schedule: Schedule
    metrics: Metrics
    callbacks: Callbacks
    saver: RunSaver
    trackers: Trackers
    rewards: Rewards
    evaluation: Evaluating | None = None  # in place of scoring `data.eval`
    is_online: bool = False  # whether its rollouts are sampled between its steps
    _last_batch: Batch | None = None  # of the last step that was applied
    _can_save: bool = True  # not while the program has taken over the state's memory
    _model_saved: bool = False

    def __post_init__(self) -> None:
        self._engine, self._cluster, self._console = self.run.engine, self.run.dist.cluster, self.run.dist.console

    def begin(self) -> bool:
        """Returns whether the run ends here, as a continued one may."""
        self.run.dist.signals.deferred = True  # there is now work to save, so a signal waits for the end of a step
        self.callbacks.catch_up()
        self.callbacks.call("on_train_begin")
        self.metrics.start_clock()
        return self.between_steps()

    def finish(self) -> None:
        summary, step = self.metrics.summary(), self.metrics.step
        if self.saver.would_replace() and self._has_diverged():
            raise NonFiniteError(f"After step {step} the loss or its gradient is not finite. {_ADVICE}")
        self.saver.trust(step)
        best_step = self.saver.save_model(self._engine.state.model, step, self.metrics.lines)
        self._model_saved = True
        if best_step is not None:
            summary["best_step"] = best_step
        self.callbacks.call("on_log", logs=self.metrics.log(summary))
        self.saver.raise_failure()
        self.callbacks.call("on_train_end")
        self._cluster.raise_any(self.callbacks.failure)

    def result(self) -> TrainResult:
        lines, folder = self.metrics.lines, self.saver.folder
        step = lines[-1].get("best_step", lines[-1]["step"])
        losses = (line["eval_loss"] for line in reversed(lines) if "eval_loss" in line and line["step"] <= step)
        places = as_given(folder.path), as_given(folder.model)
        return TrainResult(*places, lines, lines[-1]["train_loss"], next(losses, None))

    def step(self, batch: Batch, began: float | None = None, more: Mapping[str, float] | None = None) -> Line:
        """Returns this step's own numbers. `more` are logged with them.

        An online step `began` with its sampling, for which the time left and SLURM's limit must allow too.
        """
        number, began = self.metrics.step + 1, began or time.perf_counter()
        learning_rate = self.schedule.learning_rate(number)
        with self._watching(number):
            result = self._run_program(batch, learning_rate)
        if fault := _fault(result, learning_rate):
            self._can_save = True
            raise NonFiniteError(f"At step {number} {fault}. The step was not applied. {_ADVICE}")
        loss, grad_norm = float(result.loss), float(result.grad_norm)
        others = dict(more or {}) | {name: float(value) for name, value in result.metrics.items()}
        self.metrics.count_step(loss, result.work, time.perf_counter() - began, others)
        self._last_batch, self._can_save = batch, True
        self.saver.trust(number - 1)
        self.callbacks.call("on_step_end")
        if self.schedule.logs_at(number):
            line = self.metrics.log_step(grad_norm, learning_rate, peak_memory(self._engine.mesh))
            self.callbacks.call("on_log", logs=line)
        return {"step": number, "loss": loss, "grad_norm": grad_norm, "learning_rate": learning_rate} | others

    def between_steps(self) -> bool:
        """Evaluate and save if that is due. Returns whether the run ends here."""
        step, asked = self.metrics.step, self._meet()
        due = self.schedule.evaluates_at(step) or asked.should_evaluate or asked.should_training_stop
        if self.run.config.data.evaluates and due and not self.metrics.evaluated:
            self._evaluate(self.evaluation or self.run.evaluation())
            asked = self._meet()
        self.callbacks.forget_requests()
        if asked.signal:
            self.save("due")
            self.saver.stop(asked.signal, step)
        if step == self.schedule.steps or asked.should_training_stop:
            self.save("last")
            return True
        is_best = self.schedule.config.saves_best and self.callbacks.best.step == step
        if self.schedule.saves_at(step) or asked.should_save or is_best:
            self.save("due")
        elif asked.timed_checkpoint:
            self.save("clock")
        return False

    def save(self, reason: SaveReason) -> None:
        if self.saver.save(self._engine.state, self.metrics.totals(), reason, self.callbacks.best.step):
            self.callbacks.call("on_save")
            self._cluster.raise_any(self.callbacks.failure)

    def rescue(self, error: BaseException) -> None:
        """Save the steps that were taken before `error`, if every process can still come to do so."""
        if not self._can_save:
            return
        with self._console.working("waiting", "for the other processes, to save the run"):
            agreed = self._cluster.agree_to_end(error)
        if not agreed or self._model_saved or not self.metrics.step:
            return
        (not_finite,) = self._cluster.highest(isinstance(error, NonFiniteError))
        diverged = bool(not_finite) and self._has_diverged()
        self.saver.rescue(error, self._engine.state, self.metrics.totals(), self.callbacks.best.step, diverged)

    def _has_diverged(self) -> bool:
        """Whether the weights fail on a batch that was good a step ago. At a rate of NaN, the program changes nothing.

        A finite step vouches only for the weights before it. So this tells weights that are ruined from a bad batch.
        """
        if self._last_batch is None:
            return False
        with self._console.working("checking", f"the weights of step {self.metrics.step}"):
            result = self._run_program(self._last_batch, math.nan)
        self._can_save = True
        return _fault(result) is not None

    def _run_program(self, batch: Batch, learning_rate: float) -> StepResult:
        self._can_save = False
        return self._engine.step(batch, learning_rate)

    def _meet(self) -> Requests:
        """One small collective, after which every process knows what any has asked for."""
        step, failure = self.metrics.step, self.callbacks.failure
        own = self.saver.requests(self.metrics.longest_step, another_step=step < self.schedule.steps)
        *highest, failed = self._cluster.highest(*own._replace(**asdict(self.callbacks.control)), failure is not None)
        asked = Requests(*highest)
        if asked.raise_failure:
            self.saver.raise_failure()
        if failed:
            self._cluster.raise_any(failure)
        return asked if step > 0 else asked._replace(should_training_stop=0)  # a run takes at least one step

    def _evaluate(self, evaluation: Evaluating) -> None:
        with self._console.working("evaluating", amount(evaluation.row_count, "prompt" if self.evaluation else "row")):
            found = evaluation.metrics(self.metrics.step, interrupted=lambda: self._meet().signal)
        if found is not None:  # one that is cut short is done by the run that continues
            if self.run.config.generation.eval_samples:
                self.trackers.show(sample_for_show(self.run, self.metrics.step, self.saver.folder.samples))
            line = self.metrics.log(found)
            self.callbacks.call("on_log", logs=line)
            self.callbacks.call("on_evaluate", metrics=line)
            self.callbacks.best.update(line)

    def _watching(self, number: int) -> ExitStack:
        """Announce the first step, which also sets up the devices' libraries, and profile the second."""
        with ExitStack() as watchers:
            if self.metrics.longest_step is None:
                watchers.enter_context(self._console.working("running", f"step {number}"))
            if (
                self.run.config.train.profile
                and self._cluster.is_main_process
                and number == min(2, self.schedule.steps)
            ):
                watchers.enter_context(jax.profiler.trace(self.saver.folder.profile))
            return watchers.pop_all()


def _fault(result: StepResult, learning_rate: float = 0.0) -> str | None:
    """Why the engine left the state as it was, if it did."""
    if not math.isfinite(result.loss + result.grad_norm):
        return f"the loss is {result.loss:.6g} and the gradient's norm is {result.grad_norm:.6g}"
    numbers = result.metrics | {"learning_rate": np.float32(learning_rate)}
    return next((f"the metric {name} is not finite" for name, x in numbers.items() if not math.isfinite(x)), None)
