"""Where a run starts: which checkpoint it continues from, and whether it is still the same run."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from jaxcp.checkpoints.atomic import set_aside
from jaxcp.checkpoints.buckets import mirror
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.checkpoints.identity import ModelIdentity, changed
from jaxcp.checkpoints.manifest import Manifest, Origin, first_complete, is_foreign, read_manifest
from jaxcp.checkpoints.migration import READ_DIFFERENTLY, same_weights
from jaxcp.config.schema import Config
from jaxcp.config.training import TrainConfig
from jaxcp.errors import DamagedError, UserError, brief

Warn = Callable[[str], None]

_DECIDE_THE_BATCHES = (
    *("train.global_batch_size", "data.seq_len", "data.packing", "data.overlong", "data.shuffle"),
    "objective.num_iterations",
)
_CHANGE_THE_RESULT = re.compile(
    r"model\.(dtype|lora\.dropout)|train\.(learning_rate|lr_|warmup|weight_decay|adam_|max_grad|average_)|objective|generation\.(?!batch|eval|server)"
)
_RESUME, _FROZEN = "train.resume_from_checkpoint", "model.lora.frozen_dtype"


class Start(BaseModel):
    """Process 0 decides it, and tells the others."""

    candidates: list[Path] = []  # to try in turn; none for a new run
    readable: tuple[Path, Manifest] | None = None  # the first whose manifest can be read
    own: bool = False  # whether they lie in the run's folder
    finished: bool = False  # whether there is nothing to do unless the run has grown

    def here(self) -> "Start":
        """Each process has its own mirror of a bucket."""
        readable = self.readable and (mirror.fetch(mirror.own(self.readable[0])), self.readable[1])
        return self.model_copy(update={"candidates": list(map(mirror.own, self.candidates)), "readable": readable})


def find_start(folder: RunFolder, train: TrainConfig, warn: Warn) -> Start:
    asked, own, state = train.resume_from_checkpoint, list(folder.checkpoints().values()), folder.state()
    if isinstance(asked, str):
        return _named_start(folder, asked, train.overwrite_output_dir)
    if asked and not own:
        raise UserError(f"{_RESUME} is true, but {folder.path} has no checkpoint. Leave the key out to start anew.")
    if own and (asked or (asked is None and not train.overwrite_output_dir)):
        try:
            return Start(candidates=own, readable=_first_readable(own), own=True, finished=state == "finished")
        except DamagedError as error:
            raise none_complete(error) from None
    if not train.overwrite_output_dir and (own or state == "finished"):
        raise folder.occupied("a finished run" if state == "finished" else f"checkpoints, and {_RESUME} is false")
    if state == "unfinished":
        why = "train.overwrite_output_dir is true" if own else "it has no checkpoint"
        warn(f"{folder.path} holds an unfinished run, which this one replaces: {why}.")
    return Start()


def _named_start(folder: RunFolder, name: str, overwrite: bool) -> Start:
    path = mirror.mirrored(_RESUME, name) or Path(os.path.expanduser(name))
    own = list(folder.checkpoints().values())
    finished = folder.state() == "finished"
    with suppress(DamagedError):
        newest = _first_readable(own) if own else None
        got_further = newest and newest[1].origin.config.get(_RESUME) == name  # under this very command
        if got_further and not (finished and overwrite):
            return Start(candidates=own, readable=newest, own=True, finished=finished)
    mirror.outline(path)
    if not path.is_dir() or is_foreign(path):
        advice = "To start from a Hugging Face model, set model.path." if path.is_dir() else ""
        raise UserError(f"{_RESUME} is {brief(name)}, which is not a folder that jaxcp saved. {advice}".strip())
    inside = path.resolve().parent == folder.path.resolve()
    if not inside and (own or finished) and not overwrite:
        raise folder.occupied("another run")
    return Start(candidates=[path], readable=(path, read_manifest(path)), own=inside)


def _first_readable(candidates: list[Path]) -> tuple[Path, Manifest]:
    """Those before it are reported when their turn comes to be restored."""
    return first_complete(candidates, lambda path: (path, read_manifest(path)))


def none_complete(error: DamagedError) -> UserError:
    return UserError(f"{error} There is no other to continue from. To start anew, set train.overwrite_output_dir=true.")


def as_it_began(config: Config, start: Start, dp: int) -> Config:
    """What jaxcp worked out for a run stays as it was when the run continues."""
    if start.readable is None:
        return config
    origin = start.readable[1].origin
    config = ModelIdentity.of_checkpoint(*start.readable).keep_adapter(config)
    config = config.changed(data={"date": config.data.date or origin.config["data.date"]})
    if origin.first_rules:
        config = config.model_copy(update={"data": config.data.under_first_rules()})
    return _keep_batch_size(config, origin, dp)


def _keep_batch_size(config: Config, origin: Origin, dp: int) -> Config:
    """Under the same size for each device, another mesh gets another accumulation and not another batch."""
    each = config.train.per_device_train_batch_size
    if each is None or each != origin.per_device_train_batch_size:
        return config
    size = origin.config["train.global_batch_size"]
    sizes = {"global_batch_size": size, "per_device_train_batch_size": None}
    if size % (dp * each) == 0:
        sizes["gradient_accumulation_steps"] = size // (dp * each)
    return config.changed(train=sizes)


def require_continuable(
    start: Start, folder: RunFolder, steps: int, now: Origin, model: ModelIdentity, warn: Warn
) -> None:
    """Paths may change, and so may the way a file is saved: what counts is what they hold."""
    if start.readable is None:
        return
    path, manifest = start.readable
    then, done = manifest.origin, manifest.progress.step
    if start.finished and steps <= max(done, folder.model_step()):
        raise folder.occupied("a finished run", "A larger train.max_steps would extend it. ")
    differences = ModelIdentity.of_checkpoint(path, manifest).differences(model)
    changes = _changed_batches(then, now) + differences.adapter + [f"the model's {x}" for x in differences.settings]
    changes += changed(["model.freeze", "train.optim"], then.config, now.config)
    if (then.config.get(_FROZEN) == "nf4") != (now.config.get(_FROZEN) == "nf4"):
        changes += changed([_FROZEN], then.config, now.config)
    if differences.base_weights and not differences.settings:
        changes.append(f"model.path ({_was('model.path', then, now)}) has other weights")
    if not changes and then.reference and now.reference and not same_weights(then.reference, now.reference):
        changes.append(
            "the reference would be another, since model.lora.path or train.seed gives other initial weights"
        )
    if changes:
        raise UserError(
            f"Can't continue from {path}: {'; '.join(changes[:5])}. Undo that, or start anew with another output_dir "
            "or with train.overwrite_output_dir=true."
        )
    if steps < done:
        raise UserError(f"{path} is at step {done}, and the run now has {steps}. Raise train.max_steps.")
    # A continued run may change these, though its later steps are then not the unbroken run's.
    for change in changed(filter(_CHANGE_THE_RESULT.match, then.config), then.config, now.config):
        warn(f"Since {path.name}, {change}.")


def _changed_batches(then: Origin, now: Origin) -> list[str]:
    if (kind := then.config["objective.type"]) != now.config["objective.type"]:
        return [f"objective.type was {kind} and is now {now.config['objective.type']}"]
    keys = [*_DECIDE_THE_BATCHES, "train.seed"] if now.config["data.shuffle"] else [*_DECIDE_THE_BATCHES]
    if then.data.get("train") == now.data.get("train"):  # another policy may come to the same rows
        keys.remove("data.overlong")
    elif kind != "sft":
        keys += ["objective.columns", "objective.scale_rewards"]
    if then.data != now.data and not then.first_rules:
        keys.append("data.date")
    hint = READ_DIFFERENTLY * then.first_rules
    return changed(keys, then.config, now.config) or [
        f"data.{split} ({_was(f'data.{split}', then, now)}) gives other tokens or images{hint}"
        for split, digest in now.data.items()
        if then.data.get(split, digest) != digest
    ]


def set_aside_later(folder: RunFolder, step: int, damaged: list[Path], named: bool, warn: Warn) -> None:
    """The run will take the steps after `step` again. What it wrote for them the first time is kept.

    A later model is set aside only if the user `named` the checkpoint. Otherwise it stays until its replacement comes.
    """
    with folder.writing():
        folder.finish_replacing_model()
        if named and folder.model.exists() and folder.model_step() > step:
            warn(f"{folder.model} is kept as {set_aside(folder.model, 'abandoned').name}.")
        folder.mark(finished=False, model_step=folder.model_step())
        for later, path in folder.checkpoints().items():
            if later > step:
                warn(f"{path} is kept as {set_aside(path, 'damaged' if path in damaged else 'abandoned').name}.")


def _was(key: str, then: Origin, now: Origin) -> str:
    old, new = then.config.get(key), now.config.get(key)
    return brief(new) if old == new else f"{brief(new)}, before {brief(old)}"
