"""What a checkpoint's folder holds.

checkpoint.json   a `Manifest`, and a digest of it
state/            Orbax's arrays, named `weights.KEY`, `mu.KEY` and `nu.KEY`
model/            config.json, the generation config, the tokenizer, and pass-through tensors
metrics.jsonl     the run's lines up to this step
rollouts.json     under objective.num_iterations, those that have steps left
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from jaxcp.checkpoints.buckets.mirror import fetch
from jaxcp.checkpoints.failures import PASSING, cause
from jaxcp.checkpoints.migration import upgrade_manifest
from jaxcp.checkpoints.names import MANIFEST, STATE
from jaxcp.errors import DamagedError, UserError

FORMAT = 2  # later releases must read every earlier one: the tests keep a sample of each
DESCRIPTION, METRICS, ROLLOUTS = "model", "metrics.jsonl", "rollouts.json"
PASS_THROUGH = "carried"  # the stem of safetensors in model/
T = TypeVar("T")


class Totals(BaseModel):
    """What a checkpoint must keep for the metrics to go on."""

    step: int = 0
    tokens: int = 0
    loss_sum: float = 0.0
    unlogged: list[float] = []  # the losses since the last logged step
    unlogged_metrics: list[dict[str, float]] = []  # the objective's and the user's, for the same steps
    seconds: float = 0.0


class Origin(BaseModel):
    """What the run was made from."""

    config: dict[str, Any]  # resolved, by dotted key
    per_device_train_batch_size: int | None  # as it was asked for
    weights: str | None  # a digest of the source's; None from scratch
    data: dict[str, str]  # a digest of each split's rows
    reference: str | None = None  # a digest of the starting weights, where the objective compares with them
    first_rules: bool = False  # see `DataConfig.first_rules`


class Stack(BaseModel):
    """Hugging Face tensors of one shape that are stored as one array. Zeros may pad the end of each axis."""

    dtypes: dict[str, str]  # each tensor's name, in order, and the type in which it is exported
    shape: list[int]  # of each tensor
    stacked: bool  # along a new first axis; if not, there is one


class Manifest(BaseModel):
    format: int = FORMAT
    progress: Totals
    origin: Origin
    stacks: dict[str, Stack]  # by KEY
    temporary: bool = False  # written because time had passed, and deleted once a later one is complete
    checksums: dict[str, int] = {}  # of each array
    files: dict[str, str] = {}  # a digest of each file outside state/
    arrays: str | None = None  # if it was written to a bucket, the folder in state/ that has them, as plain Zarr


def read_manifest(folder: Path) -> Manifest:
    """The manifest, with the files that it lists checked. The arrays are checked as they are read."""
    fetch(folder)
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {content['format']}, and this jaxcp reads up to {FORMAT}. Upgrade it."
            )
        if content.pop("digest") != _digest(content):
            raise damaged(folder, f"{MANIFEST} is not what was written")
        upgrade_manifest(content, written_at=(folder / MANIFEST).stat().st_mtime)
        manifest = Manifest.model_validate(content)
        found = file_digests(folder)
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise unreadable(folder, f"{MANIFEST} can't be read: {cause(error)}") from None
    for name, digest in manifest.files.items():
        if found.get(name) != digest:
            raise damaged(folder, f"{name} is {'not what was written' if name in found else 'missing'}")
    return manifest


def is_temporary(folder: Path) -> bool:
    """One that can't be read is kept."""
    try:
        return json.loads((folder / MANIFEST).read_bytes())["temporary"] is True
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """After the other files, which it lists."""
    content = manifest.model_dump(mode="json") | {"files": file_digests(folder)}
    (folder / MANIFEST).write_text(json.dumps(content | {"digest": _digest(content)}, indent=1) + "\n")


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def file_digests(folder: Path) -> dict[str, str]:
    files = (
        path
        for path in (folder / METRICS, folder / ROLLOUTS, *sorted((folder / DESCRIPTION).rglob("*")))
        if path.is_file()
    )
    return {path.relative_to(folder).as_posix(): _of_file(path) for path in files}


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def damaged(folder: Path, how: str) -> DamagedError:
    return DamagedError(f"The checkpoint {folder} is damaged: {how}.")


def unreadable(folder: Path, why: str) -> UserError:
    """A fault of the system is no reason to give a checkpoint up."""
    if why.endswith(tuple(PASSING)):
        return UserError(
            f"Can't read the checkpoint {folder}: {why}. Mend that, or move it away to use the one before."
        )
    return damaged(folder, why)


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def list_checkpoints(run: Path) -> dict[int, Path]:
    """By step, the newest first. Other programs' folders of such names, as `Trainer` writes them, are left out."""
    found = {}
    for path in run.iterdir() if run.is_dir() else ():
        name = re.fullmatch(r"checkpoint-([1-9][0-9]*)", path.name)
        if name and path.is_dir() and not is_foreign(path):
            found[int(name[1])] = path
    return dict(sorted(found.items(), reverse=True))


def first_complete(
    candidates: Sequence[Path], read: Callable[[Path], T], warn: Callable[[str], None] | None = None
) -> T:
    """`read` of the first candidate for which it raises no `DamagedError`. The last one's error is raised."""
    for path in candidates[:-1]:
        try:
            return read(path)
        except DamagedError as error:
            if warn:
                warn(f"{error} Trying the one before it.")
    return read(candidates[-1])


def is_foreign(folder: Path) -> bool:
    return bool(names := set(os.listdir(folder))) and not names & {MANIFEST, STATE, METRICS}
