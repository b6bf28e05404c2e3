"""A run that a program steps by hand, with the weights staying on the devices in between."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxcp.checkpoints.location import local_path
from jaxcp.checkpoints.sampler_folder import require_replaceable, write_for_sampler
from jaxcp.errors import ClusterError, UserError
from jaxcp.formatting import amount
from jaxcp.loop.evaluation import scores_by_sequence, scores_of
from jaxcp.loop.generating import Seeds, generate_records
from jaxcp.loop.growing import ready_to_score, ready_to_step
from jaxcp.loop.loop import Loop, TrainResult
from jaxcp.loop.metrics import Line, users_metrics
from jaxcp.loop.run import Split
from jaxcp.runtime.buckets.addresses import as_given

Records = Iterable[Any]


class OnlineRun:
    """From `Trainer.online`. On several hosts, every process makes the same calls, with the same records.

    Leaving its `with` block, or `close`, saves a last checkpoint and `output_dir/model`. An exception that leaves the
    block saves only a checkpoint.
    """

    result: TrainResult | None = None  # once it is closed, if it has taken a step

    def __init__(self, resources: ExitStack, loop: Loop) -> None:
        self._resources, self._loop, self._run, self.closed = resources, loop, loop.run, False
        loop.is_online = True
        with self._closing_on(BaseException):
            self.finished = loop.begin()  # whether it has taken its last step
        self._step_began = time.perf_counter()

    @property
    def global_step(self) -> int:
        """The steps taken, with those before the checkpoint that it continues from."""
        return self._loop.metrics.step

    def step(self, records: Records, metrics: Mapping[str, Any] | None = None) -> Line:
        """One optimizer step on these records. Returns its loss and metrics. A mistake in them changes nothing.

        Args:
            metrics: Numbers of your own, which are logged with the step's.
        """
        if self.finished:
            raise UserError(f"The run has finished, at step {self.global_step}. A larger train.max_steps extends it.")
        run, engine = self._run, self._run.engine
        with self._calling():
            split = self._split_of(records, scoring=False)
            taken = next(iter(engine.step_programs.values())).out_info[1].metrics
            with run.dist.cluster.together():
                more = {} if metrics is None else users_metrics(metrics, taken)
                if split.count > engine.batch_size:
                    raise UserError(
                        f"The records fill {amount(split.count, 'row')} of {run.config.data.seq_len}, and a step has "
                        f"{engine.batch_size}. Give fewer, or raise train.global_batch_size."
                    )
            split = ready_to_step(run, split)
            with (loader := run.loader(split, engine.train_batch)).stream(range(1)) as batches:
                batch, more = next(batches), run.statistics(loader, 0) | more
        with self._closing_on(BaseException):
            line = self._loop.step(batch, self._step_began, more)
            self.finished = self._loop.between_steps()
        self._step_began = time.perf_counter()
        return line

    def generate(self, records: Records, num_generations: int | None = None) -> list[dict[str, Any]]:
        """With the present weights: for each record, what its line of generations.jsonl would have."""
        with self._calling():
            return generate_records(
                self._run, records, Seeds(self._run.config.train.seed, self.global_step), num_generations
            )

    def logprobs(self, records: Records) -> list[list[np.ndarray]]:
        """Under the present weights: for each record, for each of its completions, those of its labels."""
        run, found = self._run, {}
        with self._calling():
            split = self._split_of(records, scoring=True)
            ready_to_score(run, split, with_its_reference=False)
            rows, loader = split.rows, run.loader(split, run.engine.eval_batch)
            with closing(scores_of(run.engine, loader)) as batches:
                for number, (scores, _) in enumerate(batches):
                    for each, own in scores_by_sequence(rows, number, scores) if rows else ():
                        assert rows is not None
                        completion = int(rows.index["completion"][each.document])
                        key = rows.origin(each.span)[1], completion if completion >= 0 else each.span
                        found[key, each.document] = own.logprobs
        by_record: dict[int, list[np.ndarray]] = {}
        for (line, _), turns in groupby(sorted(found), itemgetter(0)):
            by_record.setdefault(line, []).append(np.concatenate([found[turn] for turn in turns]))
        return [by_record.get(line, []) for line in range(1, max(by_record, default=0) + 1)]

    def save_model(self, folder: str | os.PathLike[str], merge: bool = False) -> Path:
        """Write the present weights as a Hugging Face folder, in place of any that this wrote there before.

        Under LoRA that is the adapter, or with `merge` the whole model.
        """
        with self._calling():
            run, saver = self._run, self._loop.saver
            path = local_path("folder", folder, "save_model writes for a sampler, which reads a folder: give one.")
            sources = [files.folder for files in (run.pretrained, run.adapter) if files]
            run.dist.on_main_process(partial(require_replaceable, path, [*sources, saver.folder.model]))
            write = partial(write_for_sampler, path, run.saved_model, merge=merge, step=self.global_step)
            run.dist.with_tensors(run.engine.state.model, path, write)
        return path

    def save_checkpoint(self) -> Path | str:
        """Write one now, and wait for it. The same program, started again, continues from the newest."""
        saver = self._loop.saver
        with self._calling():
            self._loop.save("due")
            saver.raise_failure()
        if saver.newest is None or saver.newest_step != self.global_step:
            why = "the processes share no output_dir" if self.global_step else "no step has been taken"
            raise UserError(f"There is no checkpoint to write, since {why}.")
        return as_given(saver.newest)

    def close(self) -> None:
        if self.closed:
            return
        self.closed, loop = True, self._loop
        with self._resources:
            self._run.dist.cluster.gather(None)  # as in `_calling`
            if not self.global_step:
                return
            if not self.finished:
                loop.callbacks.control.should_training_stop = True
                self.finished = loop.between_steps()
            loop.finish()
        self.result = loop.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is None:
            self.close()
        else:
            self.closed = True
            self._resources.__exit__(*failure)

    def _split_of(self, records: Records, scoring: bool) -> Split:
        self._run.require_room_for_images(split := self._run.split_of(records, scoring))
        return split

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """A call begins with a meeting, at which a process that has failed in the program's own code is waiting."""
        if self.closed:
            raise UserError("This run is closed. Call Trainer.online() again to continue from its checkpoint.")
        with self._closing_on(ClusterError):
            self._run.dist.cluster.gather(None)
            yield

    @contextmanager
    def _closing_on(self, kind: type[BaseException]) -> Iterator[None]:
        """Such a failure saves and ends the run at once, even if the program catches it."""
        try:
            yield
        except kind as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
