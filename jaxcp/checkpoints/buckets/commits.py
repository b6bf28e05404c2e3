"""Changes to the mirror, written through to the bucket. These functions do nothing for a path that is not in a mirror.

A bucket can't rename, so a folder is committed by one object that is written last and deleted first: `checkpoint.json`,
or a model's config.
"""

import itertools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxcp.checkpoints.buckets.mirror import COMMITS, LEASES, outline
from jaxcp.checkpoints.names import PARTIAL, STATE
from jaxcp.hf.hub import IS_WEIGHT_FILE
from jaxcp.runtime.buckets.addresses import address_of
from jaxcp.runtime.buckets.clients import clients, reaching
from jaxcp.runtime.buckets.objects import descendants, for_each

_NEW_MODEL, _EXPORTING = ".jaxcp-new-model", ".jaxcp-exporting"


def send(path: Path, source: Path | None = None) -> None:
    """Write a file, or commit a folder, from `source` if that is given."""
    if not (address := address_of(path)):
        return
    _is_held(path)
    source = source or path
    names = [""] if source.is_file() else [str(x.relative_to(source)) for x in source.rglob("*") if x.is_file()]

    async def upload(files: Any, name: str) -> None:
        await files._put_file(str(source / name), address_of(path / name))

    for_each(address, upload, [name for name in names if name not in COMMITS])
    if last := [name for name in names if name in COMMITS]:
        _is_held(path)  # the rest may have taken long
        for_each(address, upload, last)


def send_model(model: Path) -> None:
    """An earlier one gives way only when the new one is whole beside it."""
    if not _is_held(model) or not descendants(str(address_of(model))):
        return send(model)
    send(model.with_name(_NEW_MODEL), model)
    _is_held(model)
    swap_model(str(address_of(model.parent)))


def swap_model(run: str) -> None:
    """It may be cut off at any point, and called again. The user's files stay, and edited ones are kept."""
    staged, model = f"{run}/{_NEW_MODEL}", f"{run}/model"
    if not (new := list(descendants(staged))):
        return
    if last := {name: name for name in new if name in COMMITS}:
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
        _delete(address, [name for name in descendants(address) if name in COMMITS or IS_WEIGHT_FILE.fullmatch(name)])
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
    for folder, lease in list(LEASES.items()):
        below = path.parts[len(folder.parts) :]
        if path.is_relative_to(folder) and not any(part.startswith(".") or part.endswith(PARTIAL) for part in below):
            lease.renew()
            return True
    return False


def _copy(address: str, target: str, names: dict[str, str]) -> None:
    for_each(address, lambda files, name: files._cp_file(f"{address}/{name}", f"{target}/{names[name]}"), names)


def _delete(address: str, names: list[str]) -> None:
    """The arrays go last: they tell what is left of a checkpoint from another program's folder."""
    turns = {name: 0 if name in COMMITS else 2 if name.startswith(f"{STATE}/") else 1 for name in names}
    for turn in range(3):
        chosen = (f"{address}/{name}".rstrip("/") for name in names if turns[name] == turn)
        for_each(address, lambda files, each: files._rm_file(each), chosen)
