"""Getting a training run ready for its next step, from its config or from its last checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np

from jaxcp.checkpoints import resume
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.checkpoints.location import require_shared
from jaxcp.checkpoints.manifest import Origin, Totals, first_complete
from jaxcp.checkpoints.resume import Start
from jaxcp.checkpoints.writer import Writer
from jaxcp.config.schema import Config
from jaxcp.engine.memory import require_fit, require_host_fit
from jaxcp.errors import DamagedError, Stopped, UserError
from jaxcp.loop.best import Best
from jaxcp.loop.callbacks import Callback, Callbacks, events_that_never_fire
from jaxcp.loop.clock import Clock
from jaxcp.loop.distributed import DistributedContext, joined
from jaxcp.loop.loop import Loop
from jaxcp.loop.metrics import Line, Metrics, Rates
from jaxcp.loop.reference import reference_digest, with_references
from jaxcp.loop.reporting.console import Console
from jaxcp.loop.reporting.progress import ShowProgress, describe_end
from jaxcp.loop.reporting.summary import introduce
from jaxcp.loop.reporting.trackers import Trackers, require_trackers
from jaxcp.loop.rewards import Rewards
from jaxcp.loop.run import Run, open_run
from jaxcp.loop.saver import RunSaver
from jaxcp.loop.schedule import Schedule
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import trainable
from jaxcp.runtime.gpus import peak_flops


@contextmanager
def open_loop(
    config: Config, config_file: Path | None, callbacks: Sequence[Callback], online: bool = False
) -> Iterator[Loop]:
    """An `online` run has no `data.train`: it is handed each step's records."""
    folder = RunFolder(config.output_dir)
    folder.refuse_if_busy()
    with joined(config) as dist, folder:
        with _announcing_a_stop(dist.console):
            start = _find_start(config, config_file, folder, dist)
            mesh = dist.mesh(config.mesh)
            with dist.preparing():  # before the long waits, since a name may be mistyped
                rewards = Rewards(config.objective)
            splits = ("eval",) * config.data.evaluates if online else ("train", "eval")
            samples, continued = config.objective.samples, resume.as_it_began(config, start, mesh.shape["dp"])
            run = open_run(continued, mesh, dist, splits, online=online or samples, prompts=samples)
            per_epoch = config.train.max_steps if online else -(-run.splits["train"].count // run.engine.batch_size)
            origin, schedule = (
                _origin(config, run),
                Schedule(run.config.train, per_epoch * config.objective.num_iterations),
            )
            dist.on_main_process(partial(_check, run, start, origin, schedule, folder))
            for warning in events_that_never_fire(callbacks):
                dist.console.warn(warning)
            # An online run keeps a copy of the initial weights, since its records aren't known beforehand.
            keeps_reference = (online or samples) and config.objective.uses_reference
            holds_checkpoint = _compile(run, keeps_reference)
            saves = config.train.save_strategy != "no" or config.train.saves_best
            shared = require_shared(folder.path, dist.cluster, saves or start.own)
            initial_weights = cache(run.initial_weights)
            # From the first step, since a damaged checkpoint may send the run further back than expected.
            run = run if samples else with_references(run, initial_weights, schedule.steps)
            if keeps_reference:
                run.engine.keep_reference(trainable(initial_weights()))
            if start.candidates:  # the checkpoint needs their room
                initial_weights.cache_clear()
            checkpoint, totals, lines = _begin(run, start, folder, initial_weights)  # the first to change `output_dir`
        train, console = run.config.train, dist.console
        writer = Writer(folder.path, train.save_total_limit, dist.cluster, console.warn, in_pieces=not holds_checkpoint)
        clock = Clock(train, folder.path, run.engine.trained_parameters, console)
        saver = RunSaver(
            train, folder, origin, run.saved_model, writer if shared else None, clock, dist, totals.step, checkpoint
        )
        with _loop(run, schedule, saver, totals, lines, callbacks, rewards) as loop:
            yield loop
        if not loop.metrics.step:  # an online run may take none
            return
        dist.on_main_process(folder.finish)
    console.say(describe_end(loop.metrics.lines))
    console.say(f"saved      {folder.model}")


@contextmanager
def _announcing_a_stop(console: Console) -> Iterator[None]:
    """configs/train.sbatch looks for this line, so that a job that never gets to a step isn't queued for ever."""
    try:
        yield
    except Stopped:
        console.say("stopped    before the first step. Nothing was saved.")
        raise


def _find_start(config: Config, config_file: Path | None, folder: RunFolder, dist: DistributedContext) -> Start:
    def decide() -> str:
        require_trackers(config.train)
        folder.open(config, config_file)
        return resume.find_start(folder, config.train, dist.console.warn).model_dump_json()

    start = Start.model_validate_json(dist.on_main_process(decide, interruptible=True))
    with dist.preparing():
        return start.here()


def _origin(asked: Config, run: Run) -> Origin:
    return Origin(
        config=run.config.flat(),
        per_device_train_batch_size=asked.train.per_device_train_batch_size,
        weights=run.identity.digest,
        data={name: split.digest for name, split in run.splits.items()},
        reference=reference_digest(run),
        first_rules=run.config.data.first_rules,
    )


def _check(run: Run, start: Start, origin: Origin, schedule: Schedule, folder: RunFolder) -> None:
    folder.protect(file for split in run.rows.values() for file in split.corpus.files)
    resume.require_continuable(start, folder, schedule.steps, origin, run.identity, run.dist.console.warn)
    _require_meaningful_best(run)
    introduce(run.dist.console, run.engine, run.rows, schedule, run.reader.prompts)


def _require_meaningful_best(run: Run) -> None:
    """Without the sampler's log-probabilities, GRPO's ratio is 1 whatever the weights are."""
    objective, key = run.config.objective, run.config.train.best_metric_key
    if objective.type != "grpo" or objective.loss_type == ["cispo"]:
        return
    if objective.samples and str(key).endswith("_loss"):
        raise UserError(
            f"{key} doesn't fall as the model learns from its samples. Set train.metric_for_best_model=reward."
        )
    for name, rows in {} if objective.samples else run.rows.items():
        is_chosen = name != "train" and key in ("eval_loss", f"{name.replace('.', '_', 1)}_loss")
        if is_chosen and np.isnan(rows.corpus.columns(len(rows.stored))[:, rows.stored.index("logprobs")]).any():
            raise UserError(
                f"{key} can't choose the best model: records of data.{name} have no logprobs, so their loss "
                "doesn't fall as the model learns. Add the sampler's logprobs, or keep the last model."
            )


def _compile(run: Run, keeps_reference: bool) -> bool:
    """Returns whether the host has room to copy a complete checkpoint at once."""
    engine, sizes = run.engine, run.engine.bytes_per_device
    reference = sizes["gradients"] * keeps_reference
    run.compile_step("the training step", reference)
    with run.dist.preparing():
        require_fit(engine.step_program, engine.mesh, "A training step", reference)
        holds_checkpoint = require_host_fit(engine, run.dist.cluster)
    if run.config.data.evaluates or keeps_reference or run.config.objective.num_iterations > 1:
        run.compile_forward(sizes["optimizer"] + reference)
    return holds_checkpoint


def _begin(
    run: Run, start: Start, folder: RunFolder, initial_weights: Callable[[], Decoder]
) -> tuple[Path | None, Totals, list[Line]]:
    """Give the engine the state to go on from, and put the folder back to it. Returns the checkpoint, if any."""
    dist, warn, digest = run.dist, run.dist.console.warn, run.identity.digest
    if not start.candidates:
        run.engine.start(initial_weights())
        dist.on_main_process(partial(folder.start, run.config, digest))
        return None, Totals(), []
    try:
        path, totals, lines = first_complete(start.candidates, lambda path: (path, *run.restore(path)), warn)
    except DamagedError as error:
        with dist.preparing():
            raise resume.none_complete(error) from None
    if start.own:
        damaged = start.candidates[: start.candidates.index(path)]
        named = isinstance(run.config.train.resume_from_checkpoint, str)
        dist.on_main_process(partial(resume.set_aside_later, folder, totals.step, damaged, named, warn))
    dist.on_main_process(partial(folder.start, run.config, digest, path, continues=start.own))
    dist.console.say(f"continuing from {path}")
    return path, totals, lines


@contextmanager
def _loop(
    run: Run,
    schedule: Schedule,
    saver: RunSaver,
    totals: Totals,
    lines: list[Line],
    callbacks: Sequence[Callback],
    rewards: Rewards,
) -> Iterator[Loop]:
    dist, engine, config, folder, console = run.dist, run.engine, run.config, saver.folder, run.dist.console
    peak = peak_flops(engine.mesh, config.model.dtype)
    rates = Rates(schedule.steps_per_epoch, engine.non_embedding_parameters, engine.flop_rates, peak)
    metrics = Metrics(saver.log, rates, totals, lines)
    with Trackers(config, metrics, console.warn) as trackers, console.bar(schedule.steps) as move_bar, saver.saving():
        dist.on_main_process(partial(trackers.open, folder.path, folder.plot, folder.tensorboard))
        listeners = [ShowProgress(console, move_bar, metrics, schedule.steps), trackers, *callbacks]
        called = Callbacks(
            listeners, config.train, metrics, schedule.steps, dist.cluster.is_main_process, Best(config.train)
        )
        loop = Loop(run, schedule, metrics, called, saver, trackers, rewards)
        try:
            yield loop
        except (Stopped, GeneratorExit):  # the first has saved, and the second comes from the garbage collector
            raise
        except BaseException as error:
            # A second Ctrl-C doesn't wait for a save. In an online run it is also the way out of a slow sampler.
            if loop.is_online or not (isinstance(error, KeyboardInterrupt) and dist.signals.received):
                loop.rescue(error)
            raise
