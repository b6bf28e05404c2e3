"""Everything that a run writes while it trains: its metrics, its checkpoints, and at the end its model."""

import json
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from jaxcp.checkpoints.atomic import set_aside
from jaxcp.checkpoints.buckets import mirror
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.checkpoints.manifest import (
    DESCRIPTION,
    METRICS,
    PASS_THROUGH,
    ROLLOUTS,
    Manifest,
    Origin,
    Stack,
    Totals,
    checkpoint_path,
    list_checkpoints,
    read_manifest,
)
from jaxcp.checkpoints.tensors import StoredTensors
from jaxcp.checkpoints.writer import Writer
from jaxcp.config.training import TrainConfig
from jaxcp.engine.optimizer import WEIGHTS, TrainState, state_arrays
from jaxcp.errors import ClusterError, DamagedError, Stopped, UserError
from jaxcp.hf.saved_model import SavedModel
from jaxcp.hf.weights.tensor_files import Tensors, tensors_of
from jaxcp.hf.weights.writing import write_shards
from jaxcp.loop.best import best_of
from jaxcp.loop.clock import Clock
from jaxcp.loop.distributed import DistributedContext
from jaxcp.loop.metrics import Line
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import ParameterSpec

SaveReason = Literal["due", "clock", "last"]


class Requests(NamedTuple):
    """What a process asks for between two steps. All processes then act on the highest value of each."""

    signal: int = 0  # to save and stop for
    timed_checkpoint: int = 0
    raise_failure: int = 0  # a write has failed on this process
    should_training_stop: int = 0  # these three come from callbacks
    should_evaluate: int = 0
    should_save: int = 0


@dataclass
class RunSaver:
    """Every process makes the same calls."""

    config: TrainConfig
    folder: RunFolder
    origin: Origin
    saved_model: SavedModel
    writer: Writer | None  # None where the processes share no folder
    clock: Clock
    dist: DistributedContext
    first_step: int  # at which this start of the run began
    first_checkpoint: Path | None  # that it began from
    rollouts: dict[str, Any] | None = None  # that the next step trains on again
    _log_failure: UserError | None = None

    @property
    def newest_step(self) -> int:
        """Of the newest checkpoint that is known to be whole, or 0."""
        return max(self.first_step, self.writer.whole_step if self.writer else 0)

    @property
    def newest(self) -> Path | None:
        written = self.newest_step > self.first_step
        return checkpoint_path(self.folder.path, self.newest_step) if written else self.first_checkpoint

    @contextmanager
    def saving(self) -> Iterator[None]:
        """The loop runs inside this. If it fails, a save in flight ends before the folder's lock is given up."""
        self.dist.signals.plan = "stopping after this step" + (", with a checkpoint" if self.writer else "")
        self.clock.restart()
        try:
            yield
        finally:
            if self.writer:
                self.writer.close(patient=not isinstance(sys.exception(), KeyboardInterrupt))

    def log(self, line: str) -> None:
        try:
            if self.dist.cluster.is_main_process:
                self.folder.log(line)
        except UserError as error:  # raised when the processes next meet
            self._log_failure = error

    def requests(self, longest_step: float | None, another_step: bool) -> Requests:
        failed = self._log_failure is not None or (self.writer is not None and self.writer.failed)
        if (
            self.dist.signals.received or not self.dist.cluster.is_main_process or not self.writer
        ):  # one clock decides for all
            return Requests(self.dist.signals.received, raise_failure=failed)
        late = self.clock.out_of_time(longest_step, another_step, self.writer.longest_seconds)
        return Requests(signal.SIGUSR1 if late else 0, self.clock.checkpoint_due(), failed)

    def raise_failure(self) -> None:
        """Raise, on all processes, what has gone wrong in writing on any."""
        self._raise_log_failure()
        self._finish_writing()

    def save(self, state: TrainState, totals: Totals, reason: SaveReason, best_step: int | None) -> bool:
        """Whether a checkpoint was begun. That of `best_step` is never deleted."""
        if reason != "last":
            return self._begin(state, totals, best_step, temporary=reason == "clock")
        self.dist.signals.plan = "the run is about to finish, and does so first"
        self._finish_writing()
        try:
            wanted = self.config.save_strategy != "no" or (self.config.saves_best and best_step == totals.step)
            begun = wanted and self._begin(state, totals, best_step, temporary=False)
            self._finish_writing()
        except UserError as error:  # the model is much smaller, and must not be lost for want of room for this
            self.dist.console.warn(
                f"{error} The model is saved all the same, but the run can't be extended from its end."
            )
            begun = False
        return begun

    def trust(self, step: int) -> None:
        """The weights after this step gave a finite loss and gradient, so their checkpoint may replace older ones."""
        if self.writer:
            self.writer.trust(step)

    def would_replace(self) -> bool:
        """Whether the run's last weights would take the place of a checkpoint or of a finished model."""
        checkpoint = self.writer is not None and self.writer.has_put_off_deleting
        return self.dist.cluster.share(checkpoint or self.folder.model.exists())

    def rescue(
        self, error: BaseException, state: TrainState, totals: Totals, best_step: int | None, diverged: bool
    ) -> None:
        """Save a run that has failed. No run continues by itself from weights that have `diverged`.

        The run's own error matters more than one in saving it, so that is only a warning.
        """
        self.dist.signals.plan = "the run has failed, and is being saved"
        try:
            self._raise_log_failure()  # a checkpoint would hold half a line of the metrics
            self._begin(state, totals, best_step, temporary=False)
            self._finish_writing()
            with self.dist.cluster.together(), self.folder.writing():
                if (
                    diverged
                    and self.dist.cluster.is_main_process
                    and (path := self.folder.checkpoints().get(totals.step))
                ):
                    aside = set_aside(path, "diverged")
                    self.dist.console.say(
                        f"diverged   the weights fail on a batch that was good. They are kept as {aside}."
                    )
        except UserError as failure:
            self.dist.console.warn(str(failure))
        self._say_stopped("another process" if isinstance(error, ClusterError) else type(error).__name__, totals.step)

    def stop(self, number: int, step: int) -> NoReturn:
        self._finish_writing()
        self.trust(step)  # there is no time to try these weights, and the disk must not fill with a job's restarts
        self._say_stopped(signal.Signals(number).name, step)
        with self.dist.cluster.together():
            raise Stopped(128 + number)

    def _say_stopped(self, by: str, step: int) -> None:
        resume = self.config.resume_from_checkpoint
        starts_anew = resume is False or (resume is None and self.config.overwrite_output_dir)
        how = "Add train.resume_from_checkpoint=true to continue" if starts_anew else "The same command continues"
        newest = next(iter(self.folder.checkpoints().values()), self.first_checkpoint)
        saved = f"{how} from {newest}." if newest else "There is no checkpoint to continue from."
        self.dist.console.say(f"stopped    by {by} after step {step}. {saved}")

    def _raise_log_failure(self) -> None:
        with self.dist.cluster.together():
            if self._log_failure is not None:
                raise self._log_failure

    def save_model(self, model: Decoder, step: int, lines: list[Line]) -> int | None:
        """Returns the step that was taken as the best, if the best model was asked for."""
        if self.config.load_best_model_at_end:
            return self.dist.with_tensors(model, self.folder.model, partial(self._write_best, step=step, lines=lines))
        return self.dist.with_tensors(model, self.folder.model, partial(self._write_model, step=step, best_step=None))

    def _write_model(self, tensors: Tensors, step: int, best_step: int | None) -> None:
        with self.folder.writing_model(step, best_step) as path:
            self.saved_model.write(path, tensors)
        for warning in self.saved_model.loading_warnings(self.folder.model):
            self.dist.console.warn(warning)

    def _write_best(self, last: Tensors, step: int, lines: list[Line]) -> int:
        """Straight from its checkpoint. If that is gone or damaged, the next best that has one is taken."""
        checkpoints = self.folder.checkpoints()
        if isinstance(started_from := self.config.resume_from_checkpoint, str):
            mirror.outline(earlier := mirror.own(started_from).expanduser().parent)
            checkpoints = list_checkpoints(earlier) | checkpoints
        passed_over: set[int | None] = set()
        while True:
            best = best_of(self.config, (line for line in lines if line["step"] not in passed_over)).step
            if best is None or best == step:
                break
            try:
                if best in checkpoints:
                    path = checkpoints[best]
                    self._write_model(StoredTensors(path, read_manifest(path)).each(), step, best)
                    return best
                why = f"Step {best} had the best evaluation, but has no checkpoint."
            except DamagedError as error:
                why = str(error)
            if not passed_over:
                self.dist.console.warn(f"{why} The model is the best of those that are left.")
            passed_over.add(best)
        self._write_model(last, step, step)
        return step

    def _begin(self, state: TrainState, totals: Totals, best_step: int | None, temporary: bool) -> bool:
        """Arrays go by Hugging Face's names, which outlast the code's own."""
        self._finish_writing()
        if totals.step <= self.newest_step or not self.writer:
            return False
        path, saved = checkpoint_path(self.folder.path, totals.step), state_arrays(state)
        arrays = {each.name: each.value for each in saved if not each.counts_steps}
        stacks = {each.key: self._stack(each.spec) for each in saved if each.spec and each.part == WEIGHTS}
        manifest = Manifest(progress=totals, origin=self.origin, stacks=stacks, temporary=temporary)
        with self.dist.console.working("saving", str(path)):
            begun = self.writer.save(arrays, manifest, self._add_files, best_step)
        self.clock.restart()
        return begun

    def _stack(self, spec: ParameterSpec) -> Stack:
        dtypes = {name: self.saved_model.dtype(name) for name in spec.names}
        return Stack(dtypes=dtypes, shape=list(spec.shape), stacked=spec.layers is not None)

    def _add_files(self, checkpoint: Path) -> None:
        self.saved_model.write_description(checkpoint / DESCRIPTION)
        if pass_through := self.saved_model.pass_through:
            write_shards(checkpoint / DESCRIPTION, PASS_THROUGH, tensors_of(pass_through))
        shutil.copyfile(self.folder.metrics, checkpoint / METRICS)
        if self.rollouts is not None:
            (checkpoint / ROLLOUTS).write_text(
                json.dumps(self.rollouts, default=lambda array: array.tolist()), encoding="utf-8"
            )

    def _finish_writing(self) -> None:
        if self.writer:
            with self.dist.console.working("writing", "the rest of the checkpoint"):
                self.writer.wait()
