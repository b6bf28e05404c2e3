"""Each process works in a local mirror of the run's folder, which shows only what is committed.

It starts as an outline, with empty files for all that a run doesn't read at once, and `fetch` fills a folder in. A
checkpoint's arrays never pass through it. These functions do nothing for a path that is not in a mirror.
"""

import atexit
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import filelock

from jaxcp.checkpoints.buckets.lease import Lease
from jaxcp.checkpoints.names import MANIFEST, PARTIAL, STATE
from jaxcp.errors import UserError
from jaxcp.runtime.buckets.addresses import address_of, as_address, copies_folder, path_for
from jaxcp.runtime.buckets.objects import bring, children, descendants

COMMITS = (MANIFEST, "config.json", "adapter_config.json")
_READ_AT_ONCE = ("run.json", "config.yaml", "metrics.jsonl", "samples.jsonl", MANIFEST)
_SMALL_BYTES = 2**26
LEASES: dict[Path, Lease] = {}  # that this process holds, by the run's folder


def mirrored(key: str, name: str | os.PathLike[str]) -> Path | None:
    """This process's mirror of an address, or of what another copy stands for."""
    address = as_address(key, address_of(Path(name)) or name)
    return path_for(address, own_folder(copies_folder())) if address else None


def own(path: str | Path) -> Path:
    """For a path that another process has named."""
    return mirrored("", path) or Path(path)


@cache
def own_folder(copies: Path) -> Path:
    """It is locked while the process lives. Those of killed processes go, but for the lock that says so."""
    copies.mkdir(parents=True, exist_ok=True)
    for other in copies.glob("process-*/"):
        if has_ended(other.name):
            shutil.rmtree(other, ignore_errors=True)
    folder = copies / f"process-{uuid.uuid4().hex}"
    (lock := filelock.FileLock(folder.with_suffix(".lock"), thread_local=False)).acquire()
    atexit.register(lambda: Path(lock.lock_file).unlink(missing_ok=True))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def has_ended(process: str) -> bool:
    with suppress(OSError), (copies_folder() / f"{Path(process).name}.lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def outline(folder: Path) -> None:
    """Bring the mirror of a run's folder up to date, unless this process is writing that."""
    if address_of(folder) is None or folder in LEASES:
        return
    for stale in folder.glob("*"):
        if not any(held.is_relative_to(stale) for held in LEASES):
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    names = _outline(folder, lambda name, _: name in _READ_AT_ONCE)
    for path in (folder / name for name in names if (folder / name).is_dir()):
        if any(held.is_relative_to(path) for held in LEASES):
            continue
        if re.fullmatch(r"checkpoint-\d+", path.name):
            inside = _outline(path, lambda name, _: name == MANIFEST)
            if MANIFEST not in inside and "run.json" in names and _is_left_over(path):
                path.rename(path.with_suffix(PARTIAL))
        elif path.name == "model":
            inside = _outline(path, lambda name, size: size < _SMALL_BYTES and ".safetensors" not in name, False)
            if set(inside).isdisjoint(COMMITS) and ("run.json" in names or not inside):
                shutil.rmtree(path)
        elif path.name == "wandb":
            _outline(path, lambda name, _: name == "id")


def _is_left_over(checkpoint: Path) -> bool:
    """Of a save or a deletion that was cut short. Anything else is another program's, or a copy that is not whole."""
    names = descendants(str(address_of(checkpoint)))
    arrays = [name for name in names if name.startswith(f"{STATE}/")]
    return not names or (bool(arrays) and all(re.match(rf"{STATE}/[0-9a-f]{{12}}/", name) for name in arrays))


def _outline(folder: Path, is_read: Callable[[str, int], bool], shows_rest: bool = True) -> list[str]:
    found = children(str(address_of(folder)))
    if found.pop("", None):
        raise UserError(f"{folder} is a file. Give a folder.")
    for name, each in found.items() if shows_rest else ():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch() if each else (folder / name).mkdir(exist_ok=True)
    bring(folder, {name: each for name, each in found.items() if each and is_read(name, each.size)})
    return list(found)


def fetch(folder: Path) -> Path:
    """All of a model's or a checkpoint's files, apart from the checkpoint's arrays."""
    if address := address_of(folder):
        bring(folder, {name: x for name, x in descendants(address).items() if not name.startswith(f"{STATE}/")})
    return folder
