"""The steps of a run, and what falls due between them."""

import math
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, replace
from pathlib import Path

import jax
import numpy as np

from jaxcp.checkpoints.record import Origin, Progress, checkpoint_path
from jaxcp.checkpoints.writer import Writer
from jaxcp.data.rows import Batch
from jaxcp.errors import NonFiniteError, Stopped, UserError
from jaxcp.runtime.gpus import peak_flops
from jaxcp.runtime.memory import peak_memory
from jaxcp.training import report
from jaxcp.training.callbacks import Callback, Callbacks, Control
from jaxcp.training.checkpointing import save_checkpoint
from jaxcp.training.evaluation import Evaluation
from jaxcp.training.fit import require_fit
from jaxcp.training.flops import Work
from jaxcp.training.folder import RunFolder
from jaxcp.training.job import Job
from jaxcp.training.metrics import Line, Metrics
from jaxcp.training.optimizer import TrainState
from jaxcp.training.saving import save_trained
from jaxcp.training.schedule import Schedule


class Loop:
    def __init__(self, job: Job, folder: RunFolder, origin: Origin) -> None:
        self.job, self.origin, self._folder, self._feed = job, origin, folder, job.training_feed()
        self._setup, self._console, self._cluster = job.setup, job.process.console, job.process.cluster
        config, per_epoch = job.setup.config, self._feed.order.batches_per_epoch
        self.schedule, self.can_save = Schedule(config.train, per_epoch), True
        self.metrics = Metrics(
            self._log,
            per_epoch,
            job.setup.non_embedding_parameters,
            peak_flops(job.setup.mesh, config.model.dtype),
        )
        self._writer = Writer(folder.path, config.train.save_total_limit, self._cluster)
        self._saved: tuple[int, Path | None] = (0, None)  # the newest checkpoint, and its step
        self._unlogged: UserError | None = None
        self._callbacks = Callbacks([], config.train, self.metrics, self.schedule, self._cluster.leads)

    def compile(self) -> None:
        self._program = self._setup.compile()
        require_fit(self._program, self._setup.mesh, "A training step")
        self._evaluation = Evaluation(self.job) if "eval" in self.job.splits else None

    def continue_from(self, progress: Progress, lines: list[Line], checkpoint: Path) -> None:
        self.metrics.continue_from(progress, lines)
        self._saved = progress.step, checkpoint

    def run(self, state: TrainState, callbacks: Sequence[Callback]) -> Line:
        """Train to the end, and save the model. Returns the last line."""
        self._callbacks = replace(self._callbacks, listeners=callbacks)
        self._callbacks.call("on_train_begin")
        self.metrics.start_clock()
        try:
            model = self._train(state).model
        except NonFiniteError:
            self._writer.wait()
            raise
        finally:
            self._writer.close(patient=not isinstance(sys.exception(), KeyboardInterrupt))
        summary = self.metrics.summary()
        save_trained(self._folder, model, self.job)
        self._callbacks.call("on_log", logs=(line := self.metrics.log_end(summary)))
        self._require_logged()
        self._callbacks.call("on_train_end")
        return line

    def _train(self, state: TrainState) -> TrainState:
        metrics, steps = self.metrics, self.schedule.steps
        first, tokens_before, spent = metrics.step, metrics.tokens, 0.0
        if self._between_steps(state):
            return state
        with self._feed.stream(range(first, steps)) as batches, self._console.bar(steps) as show:
            for number, batch in enumerate(batches, first + 1):
                began, rate = time.perf_counter(), self.schedule.learning_rate(number)
                with self._profiling(number):
                    state, loss, norm, work = self._step(number, state, batch, rate)
                metrics.count_step(loss, work.tokens, self._setup.model_flops(work))
                spent += time.perf_counter() - began
                left, speed = spent / (number - first) * (steps - number), (metrics.tokens - tokens_before) / spent
                show(number, f"loss {loss:.4f}  {speed:,.0f} tokens/s  {report.duration(left)} left")
                self._callbacks.call("on_step_end")
                if self.schedule.logs_at(number):
                    line = metrics.log_step(norm, rate, peak_memory(self._setup.mesh))
                    self._console.say(report.describe_step(line, steps, left))
                    self._callbacks.call("on_log", logs=line)
                if self._between_steps(state):
                    break
        return state

    def _step(self, number: int, state: TrainState, batch: Batch, rate: float) -> tuple[TrainState, float, float, Work]:
        state, result = self._program(state, batch, np.float32(rate))
        loss, norm, work = jax.tree.map(lambda value: value.item(), jax.block_until_ready(result))
        if not math.isfinite(loss + norm):
            raise NonFiniteError(
                f"At step {number} the loss is {loss:.6g} and the gradient's norm is {norm:.6g}. "
                "The step was not applied, and no model was saved. Lower train.learning_rate, or check the weights."
            )
        return state, loss, norm, work

    def _between_steps(self, state: TrainState) -> bool:
        """Whether the run ends here."""
        step, (stop, asked) = self.metrics.step, self._agree()
        due = self.schedule.evaluates_at(step) or asked.should_evaluate or (asked.should_training_stop and step > 0)
        if self._evaluation and due and not self.metrics.evaluated:
            found = self._evaluation.metrics(state.model, step, interrupted=lambda: self._agree()[0])
            if found is not None:  # one that is cut short is done by the run that continues
                line = self.metrics.log_evaluation(found)
                self._console.say(report.describe_evaluation(line, self.schedule.steps))
                self._callbacks.call("on_log", logs=line)
                self._callbacks.call("on_evaluate", metrics=line)
            stop, asked = self._agree()
        self._callbacks.control.should_evaluate = self._callbacks.control.should_save = False
        if stop:
            self._save(state)
            self._writer.wait()
            self._console.say(report.describe_stop(stop, step, self._saved[1], self._setup.config.train))
            with self._cluster.together():
                raise Stopped(128 + stop)
        if ends := step == self.schedule.steps or (asked.should_training_stop and step > 0):
            self._save_last(state)
        elif self.schedule.saves_at(step) or asked.should_save:
            self._save(state)
        return ends

    def _save(self, state: TrainState) -> None:
        if (step := self.metrics.step) > self._saved[0] and self.can_save:
            save_checkpoint(self._writer, state, self.metrics.progress(), self.origin, self.job, self._folder)
            self._saved = step, checkpoint_path(self._folder.path, step)
            self._callbacks.call("on_save")

    def _save_last(self, state: TrainState) -> None:
        """The model is much smaller than a checkpoint, and must not be lost for want of room for one."""
        self._writer.wait()
        try:
            if self._setup.config.train.save_strategy != "no":
                self._save(state)
                self._writer.wait()
        except UserError as error:
            self._console.warn(f"{error} The model is saved all the same, but the run can't be extended from its end.")

    def _agree(self) -> tuple[int, Control]:
        """A signal that any process has heard, or 0, and what any callback asks. A write that has failed is raised."""
        faults = self._writer.failed, self._unlogged is not None
        heard, wishes = self.job.process.signals.received, astuple(self._callbacks.control)
        stop, unsaved, unlogged, *asked = self._cluster.highest(heard, *faults, *wishes)
        if unlogged:
            self._require_logged()
        if unsaved:
            self._writer.wait()
        return stop, Control(*map(bool, asked))

    def _log(self, line: str) -> None:
        try:
            if self._cluster.leads:
                self._folder.log(line)
        except UserError as error:  # the other processes must learn of it
            self._unlogged = error

    def _require_logged(self) -> None:
        with self._cluster.together():
            if self._unlogged is not None:
                raise self._unlogged

    def _profiling(self, number: int) -> AbstractContextManager[None]:
        """The first step also sets up the devices' libraries, so it is not typical."""
        wanted = self._setup.config.train.profile and number == min(2, self.schedule.steps) and self._cluster.leads
        return jax.profiler.trace(self._folder.profile) if wanted else nullcontext()
