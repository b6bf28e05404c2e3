"""A training run, from its config or its last checkpoint to its saved model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp.checkpoints import resume
from jaxcp.checkpoints.clock import Clock
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.checkpoints.location import require_shared
from jaxcp.checkpoints.manifest import Origin, first_whole
from jaxcp.checkpoints.resume import Start
from jaxcp.checkpoints.saver import RunSaver
from jaxcp.checkpoints.writer import Writer
from jaxcp.commands.job import Job, open_job
from jaxcp.commands.process import Process, joined
from jaxcp.commands.reference import compute_reference, reference_digest, rows_of_steps, with_reference_files
from jaxcp.config.schema import Config
from jaxcp.errors import DamagedError, Stopped, UserError
from jaxcp.hf.saved_model import SavedModel
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import Weights, trainable
from jaxcp.reporting.console import Console
from jaxcp.reporting.progress import ShowProgress, describe_end
from jaxcp.reporting.summary import introduce
from jaxcp.reporting.trackers import Trackers, require_trackers
from jaxcp.runtime.gpus import peak_flops
from jaxcp.training.best import Best
from jaxcp.training.callbacks import Callback, Callbacks, events_that_never_fire
from jaxcp.training.evaluation import Scorer
from jaxcp.training.fit import require_fit, require_host_fit
from jaxcp.training.loop import Loop
from jaxcp.training.metrics import Line, Metrics, Rates, Totals
from jaxcp.training.optimizer import TrainState, moments
from jaxcp.training.schedule import Schedule


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

    output_dir: Path
    model_dir: Path
    metrics: list[Line]  # the lines of metrics.jsonl
    train_loss: float
    eval_loss: float | None  # of the saved model; None without `data.eval`


@dataclass(frozen=True)
class Run:
    """Ready for its next step."""

    job: Job
    loop: Loop
    saver: RunSaver
    scorer: Callable[[], Scorer]  # compiled when it is first asked for
    first_weights: Weights | None  # a copy of the trained ones, where an online run needs its reference

    def result(self) -> TrainResult:
        lines, folder = self.loop.metrics.lines, self.saver.folder
        step = lines[-1].get("best_step", lines[-1]["step"])
        losses = (line["eval_loss"] for line in reversed(lines) if "eval_loss" in line and line["step"] <= step)
        return TrainResult(folder.path, folder.model, lines, lines[-1]["train_loss"], next(losses, None))


class _Programs(NamedTuple):
    train: jax.stages.Compiled
    scorer: Callable[[], Scorer]
    host_holds_checkpoint: bool


class _Beginning(NamedTuple):
    state: TrainState
    checkpoint: Path | None = None  # that it came from
    totals: Totals = Totals()
    lines: Sequence[Line] = ()


def run_training(config: Config, config_file: Path | None, callbacks: Sequence[Callback] = ()) -> TrainResult:
    with open_run(config, config_file, callbacks) as run:
        run.loop.run(run.job.training_feed())
    return run.result()


@contextmanager
def open_run(
    config: Config, config_file: Path | None, callbacks: Sequence[Callback], online: bool = False
) -> Iterator[Run]:
    """An `online` run has no `data.train`: it is handed each step's records."""
    folder = RunFolder(config.output_dir)
    folder.refuse_if_busy()
    with joined(config) as process, folder:
        with _announcing_a_stop(process.console):
            start = _find_start(config, config_file, folder, process)
            mesh = process.mesh(config.mesh)
            splits = ("eval",) * config.data.evaluates if online else ("train", "eval")
            job = with_reference_files(
                open_job(resume.as_it_began(config, start, mesh.shape["dp"]), mesh, process, splits, online=online)
            )
            per_epoch = config.train.max_steps if online else job.training_feed().batches_per_epoch
            origin, schedule = _origin(config, job), Schedule(job.config.train, per_epoch)
            process.on_first(partial(_check, job, start, origin, schedule, folder))
            for warning in events_that_never_fire(callbacks):
                process.warn(warning)
            programs, saves = _compile(job, online), config.train.save_strategy != "no" or config.train.saves_best
            shared = require_shared(folder.path, process.cluster, saves or start.own)
            first_weights = cache(job.first_weights)
            kept = _prepare_reference(job, programs, first_weights, schedule)
            if start.candidates:  # the checkpoint needs their room
                first_weights.cache_clear()
            beginning = _begin(job, start, folder, first_weights)  # until here, `output_dir` is as it was
        saver = _saver(job, folder, origin, beginning, shared, in_pieces=not programs.host_holds_checkpoint)
        with _loop(job, programs, schedule, beginning, saver, callbacks) as loop:
            yield Run(job, loop, saver, programs.scorer, kept)
        if not loop.metrics.step:  # an online run may take none
            return
        process.on_first(folder.finish)
    process.say(describe_end(loop.metrics.lines))
    process.say(f"saved      {folder.model}")


@contextmanager
def _announcing_a_stop(console: Console) -> Iterator[None]:
    """configs/train.sbatch looks for this line, so that a job that never gets to a step isn't queued for ever."""
    try:
        yield
    except Stopped:
        console.say("stopped    before the first step. Nothing was saved.")
        raise


def _find_start(config: Config, config_file: Path | None, folder: RunFolder, process: Process) -> Start:
    def decide() -> str:
        require_trackers(config.train)
        folder.open(config, config_file)
        return resume.find_start(folder, config.train, process.warn).model_dump_json()

    return Start.model_validate_json(process.on_first(decide, interruptible=True))


def _origin(asked: Config, job: Job) -> Origin:
    return Origin(
        config=job.config.flat(),
        per_device_train_batch_size=asked.train.per_device_train_batch_size,
        weights=job.identity.digest,
        data={name: split.digest for name, split in job.splits.items()},
        reference=reference_digest(job),
        first_rules=job.config.data.first_rules,
    )


def _check(job: Job, start: Start, origin: Origin, schedule: Schedule, folder: RunFolder) -> None:
    process = job.process
    folder.protect(file for split in job.rows.values() for file in split.corpus.files)
    resume.require_continuable(start, folder, schedule.steps, origin, job.identity, process.warn)
    _require_meaningful_best(job)
    introduce(process.console, job.setup, job.rows, schedule)


def _require_meaningful_best(job: Job) -> None:
    """Without the sampler's log-probabilities, GRPO's ratio is 1 whatever the weights are."""
    objective, key = job.config.objective, job.config.train.best_metric_key
    if objective.type != "grpo" or objective.loss_type == ["cispo"]:
        return
    for name, rows in job.rows.items():
        if name != "train" and key in ("eval_loss", f"{name.replace('.', '_', 1)}_loss"):
            stored = rows.corpus.columns(len(objective.data_columns))[:, objective.data_columns.index("logprobs")]
            if np.isnan(stored).any():
                raise UserError(
                    f"{key} can't choose the best model: records of data.{name} have no logprobs, so their loss "
                    "doesn't fall as the model learns. Add the sampler's logprobs, or keep the last model."
                )


def _compile(job: Job, online: bool) -> _Programs:
    setup, process, cluster = job.setup, job.process, job.process.cluster
    uses_reference = job.config.objective.uses_reference
    first_weights = setup.gradient_bytes_per_device if online and uses_reference else 0
    program = job.compile_step("the training step", first_weights)
    with process.preparing():
        require_fit(program, setup.mesh, "A training step", first_weights)
        holds_checkpoint = require_host_fit(program, setup, cluster)
    scorer = cache(partial(job.compile_scorer, setup.optimizer_bytes_per_device + first_weights))
    if job.config.data.evaluates or (online and uses_reference):
        scorer()
    return _Programs(program, scorer, holds_checkpoint)


def _prepare_reference(
    job: Job, programs: _Programs, first_weights: Callable[[], Decoder], schedule: Schedule
) -> Weights | None:
    """For all the rows that are known now. An online run gets what it needs to compute that of later ones."""
    if not job.config.objective.uses_reference:
        return None
    if "train" in job.splits:
        # From the first step, since a damaged checkpoint may send the run further back than expected.
        compute_reference(job, programs.scorer, first_weights, rows_of_steps(job.training_feed(), schedule.steps))
        return None
    compute_reference(job, programs.scorer, first_weights)
    return jax.tree.map(jnp.copy, trainable(first_weights()))


def _begin(job: Job, start: Start, folder: RunFolder, first_weights: Callable[[], Decoder]) -> _Beginning:
    """The state to go on from, with the folder put back to it."""
    process, optimizer, digest = job.process, job.setup.optimizer, job.identity.digest
    if not start.candidates:
        state = optimizer.start(first_weights())
        process.on_first(partial(folder.start, job.config, digest))
        return _Beginning(state)
    names = list(moments(optimizer.abstract_state(job.setup.abstract_model).opt_state))
    try:
        path, model, saved, totals, lines = first_whole(
            start.candidates, partial(job.restore, moments=names), process.warn
        )
    except DamagedError as error:
        with process.preparing():
            raise resume.none_whole(error) from None
    if start.own:
        damaged = start.candidates[: start.candidates.index(path)]
        named = isinstance(job.config.train.resume_from_checkpoint, str)
        process.on_first(partial(resume.set_aside_later, folder, totals.step, damaged, named, process.warn))
    process.on_first(partial(folder.start, job.config, digest, path, continues=start.own))
    process.say(f"continuing from {path}")
    return _Beginning(optimizer.resume(model, saved, totals.step), path, totals, lines)


def _saver(job: Job, folder: RunFolder, origin: Origin, at: _Beginning, shared: bool, in_pieces: bool) -> RunSaver:
    process, setup, train = job.process, job.setup, job.config.train
    writer = Writer(folder.path, train.save_total_limit, process.cluster, process.warn, in_pieces=in_pieces)
    return RunSaver(
        config=train,
        folder=folder,
        origin=origin,
        saved_model=SavedModel(job.config.model, setup.source, job.tokenizer, job.pretrained, job.stops, job.processor),
        writer=writer if shared else None,
        clock=Clock(train, folder.path, setup.trained_parameters, process),
        cluster=process.cluster,
        signals=process.signals,
        reporter=process,
        first_step=at.totals.step,
        first_checkpoint=at.checkpoint,
    )


@contextmanager
def _loop(
    job: Job, programs: _Programs, schedule: Schedule, at: _Beginning, saver: RunSaver, callbacks: Sequence[Callback]
) -> Iterator[Loop]:
    process, setup, config, folder = job.process, job.setup, job.config, saver.folder
    cluster, console, peak = process.cluster, process.console, peak_flops(setup.mesh, config.model.dtype)
    rates = Rates(schedule.steps_per_epoch, setup.non_embedding_parameters, setup.flop_rates, peak)
    metrics = Metrics(saver.log, rates, at.totals, at.lines)
    with Trackers(config, metrics, process.warn) as trackers, console.bar(schedule.steps) as move_bar, saver.saving():
        process.on_first(partial(trackers.open, folder.path, folder.plot, folder.tensorboard))
        listeners = [ShowProgress(console, move_bar, metrics, schedule.steps), trackers, *callbacks]
        loop = Loop(
            program=programs.train,
            state=at.state,
            schedule=schedule,
            evaluation=job.evaluation(programs.scorer()) if config.data.evaluates else None,
            metrics=metrics,
            callbacks=Callbacks(listeners, config.train, metrics, schedule.steps, cluster.leads, Best(config.train)),
            saver=saver,
            reporter=console,
            cluster=cluster,
            profile_dir=folder.profile if config.train.profile and cluster.leads else None,
        )
        try:
            yield loop
        except (Stopped, GeneratorExit):  # the first has saved, and the second comes from the garbage collector
            raise
        except BaseException as error:
            # A second Ctrl-C doesn't wait for a save. In an online run it is also the way out of a slow sampler.
            if process.signals.deferred or not (isinstance(error, KeyboardInterrupt) and process.signals.received):
                loop.rescue(error)
            raise
