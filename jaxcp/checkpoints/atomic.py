"""Changing folders so that a kill or a power cut leaves each one complete or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from jaxcp.checkpoints.buckets import commits
from jaxcp.checkpoints.names import PARTIAL
from jaxcp.errors import UserError
from jaxcp.hf.hub import ADAPTER_CONFIG


@contextmanager
def replacing(folder: Path, scratch: Path, old: Path | None = None) -> Iterator[Path]:
    """An empty folder in `scratch`, to write a model to. `folder` changes only when the block has ended well.

    With `scratch` beside `folder`, the new folder is renamed, and what was there moves to `old`. A folder that may be a
    mount point can't be renamed: with `scratch` inside it, the files are moved in, and others stay.
    """
    new, in_place = scratch / f"model{PARTIAL}", scratch.parent == folder
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(scratch / "lock", timeout=0):
            for path in (*half_moved(scratch), scratch / "moved", new):
                remove(path)
            new.mkdir()
            try:
                yield new
                _move_files(new, folder) if in_place else publish(new, folder, old)
            finally:
                if not (half_moved(scratch) and any(new.iterdir())):  # or else the next try needs the list
                    shutil.rmtree(scratch, ignore_errors=True)
    except filelock.Timeout:
        raise UserError(f"Another export is writing {folder}. Wait for it, or give another folder.") from None
    except OSError as error:
        raise UserError(f"Can't write {folder}: {error.strerror}.") from None


def half_moved(scratch: Path) -> list[Path]:
    """The files that `replacing` had moved in when it was interrupted."""
    names = (scratch / "moved").read_text(encoding="utf-8").splitlines() if (scratch / "moved").exists() else []
    return [path for path in scratch.parent.iterdir() if path.name in names] if names else []


def _move_files(new: Path, folder: Path) -> None:
    """The configs go last, since a folder without one can't be loaded."""
    files = sorted(new.iterdir(), key=lambda file: file.name in ("config.json", ADAPTER_CONFIG))
    (new.parent / "moved").write_text("\n".join(file.name for file in files), encoding="utf-8")
    for file in files:
        file.rename(folder / file.name)


def publish(partial: Path, final: Path, old: Path | None = None) -> None:
    """Rename a folder or file, so that a power cut leaves it complete or absent. What was there moves to `old`."""
    for path in (*partial.rglob("*"), partial):
        _flush(path)
    if old and os.path.lexists(final):
        final.rename(old)
    partial.rename(final)
    _flush(final.parent)


def _flush(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def remove(path: Path) -> None:
    """A folder is renamed first, so that a half-deleted one is never taken for complete."""
    commits.delete(path)
    if path.is_dir() and not path.is_symlink():
        if path.suffix != PARTIAL:
            remove(path.with_suffix(PARTIAL))
            path = path.rename(path.with_suffix(PARTIAL))
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def set_aside(folder: Path, why: str) -> Path:
    """Keep a folder under a name that runs pass over."""
    target = folder.with_name(commits.free_name(f"{folder.name}.{why}", lambda x: os.path.lexists(folder.with_name(x))))
    commits.move(folder, target)
    return folder.rename(target)
