"""A run in a bucket. Each process works in a local mirror of the run's folder, and changes are written through.

A bucket can't rename, so a folder is committed by one object that is written last and deleted first: `checkpoint.json`,
or a model's config. The mirror shows only committed ones. It starts as an outline, with empty files for all that a run
doesn't read at once, and `fetch` fills a folder in. A checkpoint's arrays never pass through it.

Every function here does nothing for a path that is not in a mirror.
"""

import atexit
import fcntl
import itertools
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import filelock

from jaxcp.checkpoints.lease import Lease
from jaxcp.errors import UserError
from jaxcp.hf.hub import IS_WEIGHT_FILE
from jaxcp.runtime.buckets.addresses import address_of, as_address, copies_folder, path_for
from jaxcp.runtime.buckets.clients import clients, reaching
from jaxcp.runtime.buckets.objects import bring, children, descendants, for_each

PARTIAL = ".partial"
_MANIFEST, _STATE = "checkpoint.json", "state"
_COMMITS = (_MANIFEST, "config.json", "adapter_config.json")
_READ_AT_ONCE = ("run.json", "config.yaml", "metrics.jsonl", "samples.jsonl", _MANIFEST)
_LOGS = ("metrics.jsonl", "samples.jsonl", "plot.png", "tensorboard/**/*", "profile/**/*", "wandb/id")
_LOGS_SECONDS = 30
_SMALL_BYTES = 2**26
_NEW_MODEL, _EXPORTING = ".jaxcp-new-model", ".jaxcp-exporting"
_leases: dict[Path, Lease] = {}  # that this process holds, by the run's folder


def mirrored(key: str, name: str | os.PathLike[str]) -> Path | None:
    """This process's mirror of an address, or of what another copy stands for."""
    address = as_address(key, address_of(Path(name)) or name)
    return path_for(address, _own_folder(copies_folder())) if address else None


def own(path: str | Path) -> Path:
    """For a path that another process has named."""
    return mirrored("", path) or Path(path)


@cache
def _own_folder(copies: Path) -> Path:
    """It is locked while the process lives. Those of killed processes go, but for the lock that says so."""
    copies.mkdir(parents=True, exist_ok=True)
    for other in copies.glob("process-*/"):
        if _has_ended(other.name):
            shutil.rmtree(other, ignore_errors=True)
    folder = copies / f"process-{uuid.uuid4().hex}"
    (lock := filelock.FileLock(folder.with_suffix(".lock"), thread_local=False)).acquire()
    atexit.register(lambda: Path(lock.lock_file).unlink(missing_ok=True))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _has_ended(process: str) -> bool:
    with suppress(OSError), (copies_folder() / f"{Path(process).name}.lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def outline(folder: Path) -> None:
    """Bring the mirror of a run's folder up to date, unless this process is writing that."""
    if address_of(folder) is None or folder in _leases:
        return
    for stale in folder.glob("*"):
        if not any(held.is_relative_to(stale) for held in _leases):
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    names = _outline(folder, lambda name, _: name in _READ_AT_ONCE)
    for path in (folder / name for name in names if (folder / name).is_dir()):
        if any(held.is_relative_to(path) for held in _leases):
            continue
        if re.fullmatch(r"checkpoint-\d+", path.name):
            inside = _outline(path, lambda name, _: name == _MANIFEST)
            if _MANIFEST not in inside and "run.json" in names and _is_left_over(path):
                path.rename(path.with_suffix(PARTIAL))
        elif path.name == "model":
            inside = _outline(path, lambda name, size: size < _SMALL_BYTES and ".safetensors" not in name, False)
            if set(inside).isdisjoint(_COMMITS) and ("run.json" in names or not inside):
                shutil.rmtree(path)
        elif path.name == "wandb":
            _outline(path, lambda name, _: name == "id")


def _is_left_over(checkpoint: Path) -> bool:
    """Of a save or a deletion that was cut short. Anything else is another program's, or a copy that is not whole."""
    names = descendants(str(address_of(checkpoint)))
    arrays = [name for name in names if name.startswith(f"{_STATE}/")]
    return not names or (bool(arrays) and all(re.match(rf"{_STATE}/[0-9a-f]{{12}}/", name) for name in arrays))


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
        bring(folder, {name: x for name, x in descendants(address).items() if not name.startswith(f"{_STATE}/")})
    return folder


def send(path: Path, source: Path | None = None) -> None:
    """Write a file, or commit a folder, from `source` if that is given."""
    if not (address := address_of(path)):
        return
    _is_held(path)
    source = source or path
    names = [""] if source.is_file() else [str(x.relative_to(source)) for x in source.rglob("*") if x.is_file()]

    async def upload(files: Any, name: str) -> None:
        await files._put_file(str(source / name), address_of(path / name))

    for_each(address, upload, [name for name in names if name not in _COMMITS])
    if last := [name for name in names if name in _COMMITS]:
        _is_held(path)  # the rest may have taken long
        for_each(address, upload, last)


def send_model(model: Path) -> None:
    """An earlier one gives way only when the new one is whole beside it."""
    if not _is_held(model) or not descendants(str(address_of(model))):
        return send(model)
    send(model.with_name(_NEW_MODEL), model)
    _is_held(model)
    _swap_model(str(address_of(model.parent)))


def _swap_model(run: str) -> None:
    """It may be cut off at any point, and called again. The user's files stay, and edited ones are kept."""
    staged, model = f"{run}/{_NEW_MODEL}", f"{run}/model"
    if not (new := list(descendants(staged))):
        return
    if last := {name: name for name in new if name in _COMMITS}:
        old = descendants(model)
        with reaching(model):
            read = clients(model).files.cat_file
            shared = (name for name in new if name in old and not IS_WEIGHT_FILE.fullmatch(name))
            edited = [name for name in shared if read(f"{model}/{name}") != read(f"{staged}/{name}")]
        _copy(model, model, {name: free_name(f"{name}.previous", old.__contains__) for name in edited})
        _delete(model, [name for name in old if name in last or IS_WEIGHT_FILE.fullmatch(name)])
        _copy(staged, model, {name: name for name in new if name not in last})
        _copy(staged, model, last)
    _delete(staged, new)


def free_name(name: str, is_taken: Callable[[str], bool]) -> str:
    return next(each for n in itertools.count(1) if not is_taken(each := name + f"-{n}" * (n > 1)))


def send_export(out: Path) -> None:
    """While an object marks the folder as unfinished, another export may take it."""
    if address := address_of(out):
        for_each(address, lambda files, name: files._pipe_file(f"{address}/{name}", b""), [_EXPORTING])
        _delete(address, [name for name in descendants(address) if name in _COMMITS or IS_WEIGHT_FILE.fullmatch(name)])
        send(out)
        _delete(address, [_EXPORTING])


def outline_export(out: Path) -> None:
    outline(out)
    if address_of(out) and (out / _EXPORTING).exists():
        shutil.rmtree(out)


def delete(path: Path) -> None:
    if _is_held(path) and (address := address_of(path)):
        _delete(address, list(descendants(address)))


def move(folder: Path, target: Path) -> None:
    """The server copies each object."""
    if _is_held(folder) and (address := address_of(folder)):
        names = list(descendants(address))
        _copy(address, str(address_of(target)), {name: name for name in names})
        _delete(address, names)


def _is_held(path: Path) -> bool:
    """Whether it is a finished part of a run that this process writes. That raises if another run has taken over."""
    for folder, lease in list(_leases.items()):
        below = path.parts[len(folder.parts) :]
        if path.is_relative_to(folder) and not any(part.startswith(".") or part.endswith(PARTIAL) for part in below):
            lease.renew()
            return True
    return False


def _copy(address: str, target: str, names: dict[str, str]) -> None:
    for_each(address, lambda files, name: files._cp_file(f"{address}/{name}", f"{target}/{names[name]}"), names)


def _delete(address: str, names: list[str]) -> None:
    """The arrays go last: they tell what is left of a checkpoint from another program's folder."""
    turns = {name: 0 if name in _COMMITS else 2 if name.startswith(f"{_STATE}/") else 1 for name in names}
    for turn in range(3):
        chosen = (f"{address}/{name}".rstrip("/") for name in names if turns[name] == turn)
        for_each(address, lambda files, each: files._rm_file(each), chosen)


class BucketRun:
    """A run's hold on its folder, and the copying of its logs."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._mutex, self._closed = folder, threading.Lock(), threading.Event()
        self._sent: dict[Path, tuple[int, int]] | None = None  # until the run has started
        children(address := str(address_of(folder)))  # it says best what is wrong with the bucket or the credentials
        self.lease = Lease(address, _own_folder(copies_folder()).name, _has_ended)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Once the lease is taken."""
        try:
            _swap_model(str(address_of(self._folder)))
            outline(self._folder)
            _leases[self._folder] = self.lease
            yield
        finally:
            self._closed.set()
            if self._sent is not None and self.lease.answers:
                with suppress(UserError):  # a run that ends well has sent them
                    self.send_logs()
            _leases.pop(self._folder, None)
            self.lease.release()

    def start(self) -> None:
        """From now on, logs are sent as they change."""
        self._sent = {path: stamp for path, stamp in self._logs().items() if path.name == "plot.png"}
        self.send_logs()
        threading.Thread(target=self._keep_sending, daemon=True).start()

    def send_logs(self) -> None:
        with self._mutex:
            sent = self._sent or {}
            changed = {path: stamp for path, stamp in self._logs().items() if sent.get(path) != stamp}
            if changed:
                self.lease.renew()
                address = str(address_of(self._folder))  # they are read whole, since they may be growing
                for_each(address, lambda files, path: files._pipe_file(address_of(path), path.read_bytes()), changed)
            self._sent = sent | changed

    def _logs(self) -> dict[Path, tuple[int, int]]:
        found = {path: path.stat() for pattern in _LOGS for path in self._folder.glob(pattern) if path.is_file()}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}

    def _keep_sending(self) -> None:
        while not self._closed.wait(_LOGS_SECONDS):
            with suppress(UserError, OSError):  # a checkpoint has the metrics too
                self.send_logs()
