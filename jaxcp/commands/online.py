"""A run that a program steps by hand, with the weights staying on the devices in between."""

import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxcp.checkpoints.location import local_path
from jaxcp.checkpoints.sampler_folder import require_replaceable, write_for_sampler
from jaxcp.commands.job import Job
from jaxcp.commands.reference import compute_reference, with_reference_files
from jaxcp.commands.train import Run, TrainResult
from jaxcp.data.tokenized import IGNORE
from jaxcp.errors import ClusterError, UserError
from jaxcp.formatting import amount
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import with_weights
from jaxcp.training.metrics import Line, users_metrics

Records = Iterable[Any]


class OnlineRun:
    """From `Trainer.online`. On several hosts, every process makes the same calls, with the same records.

    Leaving its `with` block, or `close`, saves a last checkpoint and `output_dir/model`. An exception that leaves the
    block saves only a checkpoint.
    """

    result: TrainResult | None = None  # once it is closed, if it has taken a step

    def __init__(self, resources: ExitStack, run: Run) -> None:
        self._resources, self._run, self.closed = resources, run, False
        job = run.job
        job.process.signals.deferred = True  # there is now work to save, so a signal waits for the end of a step
        self._reader = job.reader
        with self._closing_on(BaseException):
            self.finished = run.loop.begin()  # whether it has taken its last step
        self._step_began = time.perf_counter()

    @property
    def global_step(self) -> int:
        """The steps taken, with those before the checkpoint that it continues from."""
        return self._run.loop.metrics.step

    def step(self, records: Records, metrics: Mapping[str, Any] | None = None) -> Line:
        """One optimizer step on these records. Returns its loss and metrics. A mistake in them changes nothing.

        Args:
            metrics: Numbers of your own, which are logged with the step's.
        """
        if self.finished:
            raise UserError(f"The run has finished, at step {self.global_step}. A larger train.max_steps extends it.")
        loop, setup = self._run.loop, self._run.job.setup
        with self._job_with(records, scoring=False) as job:
            with job.process.cluster.together():
                more = users_metrics({} if metrics is None else metrics, taken=loop.program.out_info[1].metrics)
            if (count := job.splits["train"].count) > setup.batch_size:
                with job.process.cluster.together():
                    raise UserError(
                        f"The records fill {amount(count, 'row')} of {job.config.data.seq_len}, and a step has "
                        f"{setup.batch_size}. Give fewer, or raise train.global_batch_size."
                    )
            if job.config.objective.uses_reference:
                compute_reference(job, self._run.scorer, self._reference)
            with job.feed("train", setup.train_batch).stream(range(1)) as batches:
                batch = next(batches)
        with self._closing_on(BaseException):
            line = loop.step(batch, self._step_began, more)
            self.finished = loop.between_steps()
        self._step_began = time.perf_counter()
        return line

    def logprobs(self, records: Records) -> list[list[np.ndarray]]:
        """Under the present weights: for each record, for each of its completions, those of its labels."""
        with self._job_with(records, scoring=True) as job:
            scorer, rows, found = self._run.scorer(), job.splits["train"].rows, {}
            feed = job.feed("train", scorer.batch)
            with closing(scorer.scores(self._model, feed)) as batches:
                for number, (scores, _) in enumerate(batches):
                    for place, row in enumerate(feed.row_numbers(number)):
                        for part in rows.parts(row) if rows is not None and row >= 0 else ():
                            labelled = scores.targets[place, part.tokens] != IGNORE
                            found[part.document, part.completion] = scores.logprobs[place, part.tokens][labelled]
            by_record: dict[int, list[np.ndarray]] = {}
            for (document, _), values in sorted(found.items(), key=lambda item: item[0]):
                assert rows is not None
                by_record.setdefault(rows.origin(document)[1], []).append(values)
        return [by_record.get(line, []) for line in range(1, max(by_record, default=0) + 1)]

    def save_model(self, folder: str | os.PathLike[str], merge: bool = False) -> Path:
        """Write the present weights as a Hugging Face folder, in place of any that this wrote there before.

        Under LoRA that is the adapter, or with `merge` the whole model.
        """
        with self._calling():
            run, path = self._run, local_path("folder", folder)
            sources = [files.folder for files in (run.job.pretrained, run.job.adapter) if files]
            run.job.process.on_first(partial(require_replaceable, path, [*sources, run.saver.folder.model]))
            write = partial(write_for_sampler, path, run.saver.saved_model, merge=merge, step=self.global_step)
            run.saver.with_tensors(self._model, path, write)
        return path

    def save_checkpoint(self) -> Path:
        """Write one now, and wait for it. The same program, started again, continues from the newest."""
        saver = self._run.saver
        with self._calling():
            self._run.loop.save("due")
            saver.raise_failure()
        if saver.newest is None or saver.newest_step != self.global_step:
            why = "the processes share no output_dir" if self.global_step else "no step has been taken"
            raise UserError(f"There is no checkpoint to write, since {why}.")
        return saver.newest

    def close(self) -> None:
        if self.closed:
            return
        self.closed, loop = True, self._run.loop
        with self._resources:
            loop.cluster.gather(None)  # as in `_calling`
            if not self.global_step:
                return
            if not self.finished:
                loop.callbacks.control.should_training_stop = True
                self.finished = loop.between_steps()
            loop.finish()
        self.result = self._run.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is None:
            self.close()
        else:
            self.closed = True
            self._resources.__exit__(*failure)

    @property
    def _model(self) -> Decoder:
        return self._run.loop.state.model

    def _reference(self) -> Decoder:
        assert self._run.first_weights is not None
        return with_weights(self._model, self._run.first_weights)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """A call begins with a meeting, at which a process that has failed in the program's own code is waiting."""
        if self.closed:
            raise UserError("This run is closed. Call Trainer.online() again to continue from its checkpoint.")
        with self._closing_on(ClusterError):
            self._run.loop.cluster.gather(None)
            yield

    @contextmanager
    def _job_with(self, records: Records, scoring: bool) -> Iterator[Job]:
        """The job, with these records as its training data."""
        job = self._run.job
        with self._calling(), tempfile.TemporaryDirectory(prefix="jaxcp-") as scratch:
            job = replace(job, splits=self._reader.of_records(job.process, records, Path(scratch), scoring))
            if (most := job.splits["train"].image_tokens) > job.setup.source.image_tokens:
                with job.process.cluster.together():
                    raise UserError(
                        f"A row of the records has {most:,} image tokens, and the run has room for "
                        f"{job.setup.source.image_tokens:,}. An online run needs data.image_tokens to be that large."
                    )
            yield job if scoring else with_reference_files(job, Path(scratch))

    @contextmanager
    def _closing_on(self, kind: type[BaseException]) -> Iterator[None]:
        """Such a failure saves and ends the run at once, even if the program catches it."""
        try:
            yield
        except kind as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
