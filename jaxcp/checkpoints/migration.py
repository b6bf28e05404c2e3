"""What only the run folders of earlier releases need. They are brought up to date as they are read, never on disk."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

import tensorstore

from jaxcp.errors import DamagedError

UNRECORDED = "unrecorded"  # the base model's digest, where a run's folder doesn't say it
READ_DIFFERENTLY = (
    " (if it is unchanged, the release that began this run read it wrongly, or on another data.date: the changelog "
    "says how to go on)"
)


def upgrade_manifest(content: dict[str, Any], written_at: float) -> None:
    """Add what a `checkpoint.json` lacks, with the values under which its run trained."""
    origin, config = content["origin"], content["origin"]["config"]
    origin.setdefault("first_rules", True)
    config.setdefault("model.freeze", [])
    config.setdefault("train.optim", "adamw_torch")
    config.setdefault("objective.type", "sft")
    config.setdefault("objective.num_iterations", 1)
    # Unless the run has paused, the checkpoint's age gives the date on which it began.
    config.setdefault("data.date", date.fromtimestamp(written_at - content["progress"]["seconds"]).isoformat())
    if config["objective.type"] == "grpo" and "objective.delta" not in config:
        config["objective.delta"] = None
        if config["objective.loss_type"] == ["cispo"] and config["objective.epsilon_high"] is None:
            config["objective.epsilon_high"] = config["objective.epsilon"]
    if content["format"] == 1:  # it has the source's types here, however the run computed
        for stack in content["stacks"].values():
            stack["dtypes"] = dict.fromkeys(stack["dtypes"], "float32")


def same_weights(recorded: str | None, now: str | None) -> bool:
    """Each is a digest, or several with spaces between them. Format 1 recorded only a digest's first part."""
    if recorded is None or now is None:
        return recorded == now
    return recorded.split() in (now.split(), [each.partition("-")[0] for each in now.split()])


def base_digest(marked: str | None, checkpoints: Iterable[Path], read_manifest: Callable[[Path], Any]) -> str | None:
    """The first release's `run.json` has no digest of the base model, but its checkpoints do."""
    for path in checkpoints if marked == UNRECORDED else ():
        with suppress(DamagedError):
            return read_manifest(path).origin.weights
    return marked


def has_moved(then: str | None, now: str | None) -> bool:
    """With no digest to go by, a model is taken to have moved only if a folder stands in for one that is gone."""
    return bool(then and now and not os.path.isdir(os.path.expanduser(then)) and os.path.isdir(os.path.expanduser(now)))


def find_state(state: Path) -> Path:
    """A backslash or `link/..` in a checkpoint's path sent its arrays to another folder."""
    misread = os.path.normpath(state.parent.absolute()).replace("\\", "/")
    stray = Path(f"{misread}.partial", "state.orbax-checkpoint-tmp")
    return stray if os.path.isdir(stray) and not os.path.exists(state / "manifest.ocdbt") else state


def unindexed_store(state: Path, name: str, store: Callable[[Path, str], dict[str, Any]]) -> dict[str, Any] | None:
    """A path that read as a pattern left the arrays with no common index. Each process's own is then read."""
    if os.path.exists(state / "manifest.ocdbt"):
        return None
    layers = [
        {"exact": key.decode(), "base": store(root, f"{name}/{key.decode()}")}
        for root in state.glob("ocdbt.process_*")
        for key in tensorstore.KvStore.open(store(root, f"{name}/")).result().list().result()
    ]
    return {"driver": "kvstack", "layers": layers} if layers else None
