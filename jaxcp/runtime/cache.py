"""Where jaxcp keeps what it can make again: tokenized data, compiled programs and the choice of kernels.

Tokenized data has a size limit. So that `trim` spares what is in use, a process calls `hold` on an entry before it
reads or writes it. That takes a shared lock on one byte of the file `.jaxcp-in-use`, chosen by the entry's name, and
`trim` deletes an entry only while it has that byte to itself. The system frees the locks however a process ends, and
one descriptor serves any number of entries.
"""

import errno
import fcntl
import os
import re
import threading
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from jaxcp.errors import UserError, brief

DEFAULT_LIMIT_GB = 50

# The cache may be any folder, so `trim` touches only what has one of these names.
CORPUS_FILES = (
    *("tokens.bin", "weights.bin", "columns.bin", "documents.bin", "views.bin", "images.bin", "stamps.json"),
    *("digest", "notes.json", "checksums"),
)
RECORDS_FILE = re.compile(r"(?P<name>.+)-(?P<digest>[0-9a-f]{16})\.rows\.jsonl")
_ENTRY_NAME = re.compile(rf"jaxcp-[0-9a-f]{{32}}(\.partial|\.lock|\.reference)?|{RECORDS_FILE.pattern}")

# These locks belong to the process as a whole. They don't keep out its own `trim`, and closing any descriptor of the
# file frees them all. So the process remembers what it holds, and opens each lock file once.
_descriptors: dict[tuple[int, int], int] = {}  # by device and inode
_held: set[tuple[int, int]] = set()  # descriptor and byte
_mutex = threading.Lock()


class _Entry(NamedTuple):
    """Sorts in the order of deletion: leftovers of builds first, then the least recently used."""

    finished: bool
    last_used: float
    path: Path
    files: list[Path]
    size: int


def cache_folder() -> Path:
    """The cache's root. It may not exist yet or be writable: each user of it creates what it needs."""
    return Path(os.environ.get("JAXCP_CACHE") or platformdirs.user_cache_dir("jaxcp"))


def token_folder() -> Path:
    """The cache's root, created for the token cache."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from None
    return folder


def unwritable(folder: Path, error: OSError) -> UserError:
    return UserError(f"Can't write the token cache in {folder}: {error.strerror}. Set JAXCP_CACHE to another folder.")


def size_limit() -> float:
    """Of the token cache, in bytes."""
    given = os.environ.get("JAXCP_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise UserError(f"JAXCP_CACHE_GB is {brief(given)}. It must be a number of gigabytes, 0 or more, or inf.")


def is_cache_entry(path: Path) -> bool:
    return bool(_ENTRY_NAME.fullmatch(path.name)) and os.path.realpath(path.parent) == os.path.realpath(cache_folder())


def hold(entry: Path) -> None:
    """Keep `entry`, with its `.partial` and `.lock`, from being trimmed until this process ends. It need not exist."""
    with _mutex:
        try:
            if (descriptor := _lock_file(entry.parent)) is not None:
                _held.add((descriptor, _byte(entry)))
                fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, _byte(entry))
        except OSError as error:
            if error.errno != errno.ENOSYS:  # where the file system has no locks, `trim` deletes nothing
                raise unwritable(entry.parent, error) from None
    with suppress(OSError):  # it is yet to be built, or the cache is read-only
        os.utime(entry)


def trim(folder: Path, limit: float) -> None:
    """Delete entries that no process holds, least recently used first, until `limit` bytes or fewer are left."""
    entries = _entries(folder)
    excess = sum(entry.size for entry in entries) - limit
    for entry in sorted(entries):
        if excess <= 0:
            break
        with _mutex, suppress(OSError):  # another process holds it, or this user may not delete it
            descriptor, byte = _lock_file(folder), _byte(entry.path)
            if descriptor is None or (descriptor, byte) in _held:
                continue
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            try:
                for file in entry.files:
                    file.unlink(missing_ok=True)
                excess -= entry.size
                if entry.path.is_dir():
                    entry.path.rmdir()  # fails if somebody put a file of their own there
            finally:
                fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)


def _entries(folder: Path) -> list[_Entry]:
    entries = []
    for path in folder.glob("*"):
        with suppress(OSError):  # another process has just deleted it, or it is another user's
            if _ENTRY_NAME.fullmatch(path.name) and not path.is_symlink():
                files = [file for file in path.iterdir() if file.name in CORPUS_FILES] if path.is_dir() else [path]
                size = sum(file.stat().st_size for file in files)
                finished = path.suffix not in (".partial", ".lock")
                entries.append(_Entry(finished, path.stat().st_mtime, path, files, size))
    return entries


def _byte(entry: Path) -> int:
    """Two entries that share a byte by chance only protect each other."""
    return zlib.crc32(os.fsencode(entry.stem))


def _lock_file(folder: Path) -> int | None:
    """Its descriptor, or None in a read-only cache that has no such file."""
    path = folder / ".jaxcp-in-use"
    with suppress(FileNotFoundError):
        if (identity := _identity(path.stat())) in _descriptors:
            return _descriptors[identity]
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        if not path.exists():
            return None
        descriptor = os.open(path, os.O_RDONLY)  # enough for a shared lock
    _descriptors[_identity(os.fstat(descriptor))] = descriptor
    return descriptor


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
