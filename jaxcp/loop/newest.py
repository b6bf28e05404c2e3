"""Which weights are scored: the newest in `output_dir`, if they are of the model that the config names."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from jaxcp.checkpoints.buckets import mirror
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.checkpoints.manifest import first_complete, read_manifest
from jaxcp.checkpoints.migration import UNRECORDED, same_weights
from jaxcp.config.schema import Config
from jaxcp.engine.optimizer import TrainState
from jaxcp.errors import DamagedError, UserError
from jaxcp.hf.weights.reading import Pretrained
from jaxcp.loop.distributed import DistributedContext
from jaxcp.loop.reference import reference_digest
from jaxcp.loop.run import Run, open_run
from jaxcp.models.weights import is_trainable, named_weights


def open_newest(config: Config, dist: DistributedContext, folder: RunFolder | None, prompts: bool = False) -> Run:
    """With `data.eval`, and with the parts that the newest weights have. They are not loaded yet."""
    config, mesh = config.changed(data={"image_tokens": None}), dist.mesh(config.mesh)  # the data says that
    with dist.preparing():
        if folder:
            mirror.outline(folder.path)
            config = _with_token_rows_of(folder, config) if config.model.lora else config
    newest = dist.on_main_process(partial(_newest_readable, folder)) if folder else None
    with dist.preparing():
        weights = mirror.fetch(mirror.own(newest)) if newest else None
    config = _divisible(config, mesh.shape["dp"])
    return open_run(config, mesh, dist, ("eval",), weights, prompts=prompts)


def _divisible(config: Config, dp: int) -> Config:
    """The batch size changes no score, so it need not suit the mesh."""
    if config.objective.samples:
        return config
    train = config.train
    microbatches = dp * train.gradient_accumulation_steps
    each = train.per_device_train_batch_size or -(-(train.global_batch_size or 1) // microbatches)
    return config.changed(train={"global_batch_size": None, "per_device_train_batch_size": each})


def _newest_readable(folder: RunFolder) -> str | None:
    with suppress(DamagedError):  # that is reported when the weights are loaded
        if candidates := folder.newest_weights():
            return str(first_complete(candidates, lambda path: folder.identity(path) and path))
    return None


def _with_token_rows_of(folder: RunFolder, config: Config) -> Config:
    """They were chosen by the training data, which is not read here."""
    candidates = folder.newest_weights()
    return first_complete(candidates, folder.identity).keep_adapter(config) if candidates else config


def load_newest(run: Run, folder: RunFolder | None) -> str:
    """Into the engine. Returns where they came from."""
    engine, asked = run.engine, run.config.model
    candidates = run.dist.on_main_process(partial(_trained_weights, run, folder), interruptible=True) if folder else []
    if not folder or not candidates:
        engine.state = TrainState(run.initial_weights(), ())
        return (asked.path or "random, from the seed") + (
            f" with {asked.lora.path}" if run.adapter and asked.lora else ""
        )

    def read(path: Path) -> str:
        if path != folder.model:
            run.restore(path, with_optimizer=False)
            return str(path)
        with run.dist.preparing():
            mirror.fetch(path)
            saved = Pretrained(str(path), engine.abstract_model, engine.source.family, adapter=asked.lora is not None)
        engine.state = TrainState(run.load(saved, run.frozen_weights(), is_trainable), ())
        return str(path)

    return first_complete(list(map(mirror.own, candidates)), read, run.dist.console.warn)


def _trained_weights(run: Run, folder: RunFolder) -> list[str]:
    """The run's weights, the newest first; none if the config names another model than the one that was trained."""
    if not (candidates := folder.newest_weights()):
        return []
    then, now = first_complete(candidates, folder.identity), run.identity
    lora, warn = run.config.model.lora, run.dist.console.warn
    differences = then.differences(now)
    if differences.tensors or differences.adapter:
        changes = "; ".join((differences.adapter + differences.settings)[:3])
        warn(f"The run in {folder.path} is of another model, so its weights are not used: {changes}.")
        return []
    if differences.base_weights and lora and (then.lies_at(now.path) or not lora.path):
        raise UserError(
            f"The adapter in {folder.path} was trained on other weights than model.path ({now.path}) now has. Name "
            "those. To try it on these, give it as model.lora.path, with another output_dir."
        )
    frozen = any(weight.spec.frozen for weight in named_weights(run.engine.abstract_model).values())
    if differences.base_weights and frozen and then.lies_at(now.path):
        raise UserError(
            f"The run in {folder.path} had other frozen weights than model.path ({now.path}) now has. Name those, or "
            f"set model.path={folder.model} and another output_dir."
        )
    if differences.base_weights and not then.lies_at(now.path):
        warn(f"The run in {folder.path} started from other weights than model.path has, so its weights are not used.")
        return []
    if then.digest == UNRECORDED and not then.lies_at(now.path):
        warn(
            f"The run in {folder.path} has no record of its base weights. Taking it that {then.path} is now {now.path}."
        )
    if run.config.objective.uses_reference and (differences.base_weights or _had_another_reference(run, folder)):
        warn(
            f"The run in {folder.path} started from other weights than the config now gives. The reference is the "
            "config's, so the loss and the rewards are not comparable with the run's."
        )
    return [str(path) for path in candidates]


def _had_another_reference(run: Run, folder: RunFolder) -> bool:
    if checkpoints := list(folder.checkpoints().values()):
        with suppress(DamagedError):  # the saved model may be whole
            recorded = first_complete(checkpoints, read_manifest).origin.reference
            return recorded is not None and not same_weights(recorded, reference_digest(run))
    return False
