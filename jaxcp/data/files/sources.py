"""From what the config names (files, globs, folders, buckets, hub datasets) to a list of files."""

import glob
import json
import os
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from jaxcp.config.schema import Source
from jaxcp.data.files.globbing import matches
from jaxcp.data.files.hub import download_split
from jaxcp.data.files.manual import MANUAL_PARTS, write_manual
from jaxcp.errors import UserError, brief, one_line
from jaxcp.runtime.buckets.addresses import as_address
from jaxcp.runtime.buckets.objects import descendants, download
from jaxcp.runtime.cache import RECORDS_FILE, hold, is_cache_entry

_JSON = (".jsonl", ".ndjson", ".json")
TEXTS, TABLES, ARROW = (*_JSON, ".txt"), (".csv", ".tsv"), (".parquet", ".arrow")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_READABLE = f"jaxcp reads {', '.join(TEXTS + TABLES)}, each also as .gz or .zst, and {' and '.join(ARROW)}"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e)s?([-_.].*)?\.txt|(copying|notice|citation)\.txt|dataset_info.*", re.I
)
_SPLIT = re.compile(
    r"(?P<prefix>|.*[-_.])((?P<train>train(ing)?)|(?P<other>test(ing)?|val(id|idation)?|dev|eval(uation)?))"
    r"([-_](sft|prefs|gen|set|data|split))?([-_]?\d[^.]*)?(\..*)?",
    re.I,
)
_MOST_NOTES = 3
_USUAL_SPLITS = {"data.train": ("train",), "data.eval": ("validation", "eval", "test")}


def suffix(path: Path) -> str:
    """The suffix that gives the format: in lower case, and under any compression's."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() in COMPRESSIONS and inner not in ARROW else path.suffix.lower()


def place(path: Path, number: int) -> str:
    """Where a record is, for a message."""
    if written := RECORDS_FILE.fullmatch(path.name):
        path = Path(written["name"])
    if not path.suffix:  # a list in Python
        return f"{path}[{number - 1}]"
    return f"{path}, {'row' if suffix(path) in ARROW else 'line'} {number}"


def find_files(key: str, source: Source, warn: Callable[[str], None]) -> list[Path]:
    """What a glob or folder holds is sorted by path."""
    name = _downloaded(key, address) if (address := as_address(key, source.path)) else source.path
    path = Path(os.path.expanduser(name))
    if name in MANUAL_PARTS:
        return [write_manual(name)]
    if _HUB_NAME.fullmatch(name) and not os.path.lexists(path.parent) and suffix(path) not in TEXTS + TABLES + ARROW:
        return download_split(key, source, partial(_choose_split, key, source))
    if source.revision:
        raise UserError(f"{key} gives a revision of {name}, which is not a hub dataset.")
    if os.path.isfile(path / "dataset_dict.json"):
        path /= _choose_split(key, source, _listed(path / "dataset_dict.json", "splits"))
    elif source.split or source.subset:
        raise UserError(f"{key} gives a split or subset of {name}, which is neither a hub dataset nor a DatasetDict.")
    if os.path.isfile(path / "state.json") and os.path.isfile(path / "dataset_info.json"):  # by save_to_disk
        return [path / name for name in _listed(path / "state.json", "_data_files", "filename")]
    if not os.path.isfile(path):
        return _matching(key, name, warn)
    if suffix(path) not in TEXTS + TABLES + ARROW:
        raise UserError(f"{key} names {name}, which is of no known format. {_READABLE}.")
    if is_cache_entry(path):  # a run's saved config names the file that `write_rows` made in another process
        hold(path)
    return [path]


def _downloaded(key: str, address: str) -> str:
    """The same file, folder or glob, in the cache."""
    folder, pattern = re.split(r"/(?=[^/]*[*?\[])|$", address, maxsplit=1)
    if not pattern or descendants(address):  # a name may hold such signs itself
        return str(download(key, address))
    pattern = "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/"))
    path = download(key, folder, (pattern, f"{pattern}/**"))
    if not any(matches(path, pattern)):
        raise UserError(f"{key} names {brief(address)}, but nothing in the bucket matches it.")
    return f"{glob.escape(str(path))}/{pattern}"


def _matching(key: str, name: str, warn: Callable[[str], None]) -> list[Path]:
    # Where links lead to one file by several paths, the first path stands for it.
    by_target = {file.resolve(): file for file in sorted(_all_files(key, name), reverse=True)}
    found = sorted(by_target.values())
    files = _data_among(found)
    others = sorted(set(found) - set(files))
    example = f", such as {others[0]}" if others else ""
    if not files:
        raise UserError(
            f"{key} names {brief(name)}, which has no data among its {len(others)} files{example}. {_READABLE}."
        )
    if displaced := _displaced(others, files):
        raise UserError(
            f"{key} names {brief(name)}, which has files of two kinds, such as {files[0]} and {displaced[0]}. Name "
            f"those that are the data with a glob, such as '**/*{displaced[0].suffix}', or with a list of globs."
        )
    if others:
        warn(f"{key} leaves out {len(others)} of the files in {name}{example}, which are copies or hold no data.")
    return _training_split(name, files, warn) if key == "data.train" else files


def _displaced(others: list[Path], files: list[Path]) -> list[Path]:
    """Those that may hold other records than `files` do. A table is no larger than its copy as text, and notes on
    tables are few and smaller than those."""
    sizes = {_without_suffixes(file): file.stat().st_size for file in files}
    found = [x for x in others if _may_be_data(x) and x.stat().st_size > 2 * sizes.get(_without_suffixes(x), -1)]
    are_notes = len(found) <= _MOST_NOTES and all(suffix(file) == ".txt" for file in found)
    return [] if are_notes and sum(x.stat().st_size for x in found) <= max(sum(sizes.values()), 2**10) else found


def _without_suffixes(file: Path) -> Path:
    return (file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file).with_suffix("")


def _may_be_data(file: Path) -> bool:
    return suffix(file) in TEXTS + TABLES + ARROW and not _ABOUT_THE_DATA.fullmatch(file.name)


def _data_among(found: list[Path]) -> list[Path]:
    """The JSON and text files, or else the tables."""
    candidates = list(filter(_may_be_data, found))
    kinds = set(map(suffix, candidates))
    has_json, has_only_text = not kinds.isdisjoint(_JSON), ".txt" in kinds and kinds.isdisjoint(ARROW)
    return [file for file in candidates if (suffix(file) in TEXTS) == (has_json or has_only_text)]


def _training_split(name: str, files: list[Path], warn: Callable[[str], None]) -> list[Path]:
    """Without the files of a split for evaluation. Only what the user did not spell out counts."""
    spelled = set(Path(os.path.expanduser(name)).parts)
    patterns = " ".join(part for part in spelled if not set(part).isdisjoint("*?["))
    splits = {
        file: [x for part in file.parts if part not in spelled and (x := _SPLIT.fullmatch(part))] for file in files
    }
    trained = {found["prefix"] for each in splits.values() for found in each if found["train"]}

    def is_held_out(found: re.Match[str]) -> bool:
        """`web-dev` is a split only beside a `web-train`."""
        return bool(found["other"]) and found["other"] not in patterns and found["prefix"] in {"", *trained}

    held_out = {file for file in files if any(map(is_held_out, splits[file]))}
    if held_out and trained:
        warn(f"data.train leaves out {len(held_out)} files that are named for evaluation, such as {min(held_out)}.")
        return [file for file in files if file not in held_out]
    if unclear := [file for file in held_out if suffix(file) != ".txt"]:  # a document may have any name
        raise UserError(
            f"data.train names {brief(name)}, where {min(unclear)} is named for evaluation. Name only the training "
            "files, with a glob or a list. To train on that one too, put it in the list."
        )
    return files


def _all_files(key: str, name: str) -> list[Path]:
    """The files that a folder or glob names, with those in the folders that it matches."""
    path = os.path.expanduser(name)
    try:
        named = [Path(path)] if os.path.isdir(path) else list(matches(Path(Path(path).anchor), path))
        below = [file for match in named for file in matches(match, "**/*")]
    except OSError as error:
        link = f" (a link to {os.readlink(error.filename)})" if os.path.islink(error.filename) else ""
        raise UserError(f"Can't read {error.filename}{link}, for {key}: {error.strerror}.") from None
    if not named:
        raise UserError(f"{key} names {brief(name)}, but no file or folder matches it from {Path.cwd()}.")
    return [file for file in named + below if not file.is_dir()]


def _listed(path: Path, key: str, inner: str | None = None) -> list[str]:
    """From the index of `save_to_disk`. Importing `datasets` for its own reader would add a second to every start."""
    try:
        return [os.path.basename(item[inner] if inner else item) for item in json.loads(path.read_bytes())[key]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Can't read {path} ({one_line(error)}). Save the dataset again.") from None


def _choose_split(key: str, source: Source, splits: Collection[str]) -> str:
    wanted = (source.split,) if source.split else _USUAL_SPLITS[key]
    if found := next((split for split in wanted if split in splits), None):
        return found
    raise UserError(
        f"{source.path} has no split {' or '.join(wanted)}, but {', '.join(splits)}. "
        f"Name one: {key}={{path: {source.path}, split: NAME}}."
    )
