"""From what the config names (files, globs, folders) to a list of files."""

import glob
import os
from collections.abc import Callable
from pathlib import Path

from jaxcp.data.manual import MANUAL_PARTS, write_manual
from jaxcp.errors import UserError, brief

SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt")
_READABLE = f"jaxcp reads {', '.join(SUFFIXES)}, each also as .gz"


def suffix(path: Path) -> str:
    """The suffix that gives the format: in lower case, and under any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(key: str, names: list[str], warn: Callable[[str], None]) -> list[Path]:
    """The names in the order given; what a glob or folder holds, sorted by path."""
    return [file for name in names for file in _expand(key, name, warn)]


def _expand(key: str, name: str, warn: Callable[[str], None]) -> list[Path]:
    if name in MANUAL_PARTS:
        return [write_manual(name)]
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        if suffix(Path(path)) not in SUFFIXES:
            raise UserError(f"{key} names {name}, which is of no known format. {_READABLE}.")
        return [Path(path)]
    matches = [path] if os.path.isdir(path) else glob.glob(path, recursive=True)
    if not matches:
        raise UserError(f"{key} names {brief(name)}, but no file or folder matches it from {Path.cwd()}.")
    listed = sorted((file for match in matches for file in _files_under(match)), reverse=True)
    found = sorted({file.resolve(): file for file in listed}.values())  # a file that links lead to again stands once
    files = [file for file in found if suffix(file) in SUFFIXES]
    others = [file for file in found if suffix(file) not in SUFFIXES]
    example = f", such as {others[0]}" if others else ""
    if not files:
        raise UserError(
            f"{key} names {brief(name)}, which has no data among its {len(others)} files{example}. {_READABLE}."
        )
    if others:
        warn(f"{key} leaves out {len(others)} of the files in {name}{example}. {_READABLE}.")
    return files


def _files_under(path: str) -> list[Path]:
    """Hidden files and folders, such as .ipynb_checkpoints, are not data."""
    if not os.path.isdir(path):
        return [Path(path)]
    below = glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
    return [Path(file) for file in below if not os.path.isdir(file)]
