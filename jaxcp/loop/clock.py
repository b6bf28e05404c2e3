"""What falls due with time and not with steps: a checkpoint, and stopping before SLURM's time limit."""

import shutil
from pathlib import Path
from time import monotonic

from jaxcp.config.training import TrainConfig
from jaxcp.formatting import duration
from jaxcp.loop.reporting.console import Console
from jaxcp.runtime.buckets.addresses import address_of
from jaxcp.runtime.memory import gigabytes
from jaxcp.runtime.time_limit import TimeLimit

_SLOW_DISK = 250e6  # bytes a second that a checkpoint is assumed to be written at, unless one has been slower
_CAUTION = 1.25  # times the longest step and save
_EXIT_SECONDS = 30


class Clock:
    """Only process 0 asks it, since the hosts' clocks would disagree."""

    def __init__(self, train: TrainConfig, run: Path, parameters: int, console: Console) -> None:
        self._minutes = None if train.save_strategy == "no" else train.save_minutes
        self._run, self._console, self._limit = run, console, TimeLimit()
        self._model_bytes = 4 * parameters  # in float32; a checkpoint has Adam's two moments too
        self._out_of_time = False
        self.restart()

    def restart(self) -> None:
        """At the start of training, and after each checkpoint."""
        self._since = monotonic()

    def checkpoint_due(self) -> bool:
        """A checkpoint that nobody asked for must not fill the disk, or take the room of the final model."""
        if self._minutes is None or monotonic() - self._since < 60 * self._minutes:
            return False
        if address_of(self._run):
            return True
        try:
            disk, needed = shutil.disk_usage(self._run), 4 * self._model_bytes
        except OSError:  # the save will say what is wrong
            return True
        if full := disk.total > 0 and disk.free < needed:  # a mounted bucket may give no size
            self._console.warn(
                f"Skipping a checkpoint by train.save_minutes: {self._run} has {gigabytes(disk.free)} free, "
                f"and it and the final model need {gigabytes(needed)}."
            )
            self.restart()
        return not full

    def out_of_time(self, longest_step: float | None, another_step: bool, longest_save: float) -> bool:
        """Whether the job would end before the next checkpoint. Every start takes one step, so that it gets further."""
        if longest_step is None or self._out_of_time:
            return self._out_of_time
        save = max(longest_save, 3 * self._model_bytes / _SLOW_DISK)
        needed = _CAUTION * (another_step * longest_step + save) + _EXIT_SECONDS
        if (left := self._limit.within(needed)) is not None:
            self._out_of_time = True
            self._console.say(
                f"time limit SLURM ends this job in {duration(left)}, and going on would need {duration(needed)}. "
                "Stopping as for SIGUSR1."
            )
        return self._out_of_time
