"""Listing a bucket's objects, and bringing local copies up to date with them."""

import asyncio
import os
import re
import uuid
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock

from jaxcp.errors import BucketError, UserError, brief
from jaxcp.runtime.buckets.addresses import address_of, copies_folder, is_plain, path_for
from jaxcp.runtime.buckets.clients import clients, is_refusal, patience, reaching

T = TypeVar("T")
_AT_ONCE = 8
_ARRIVING = ".jaxcp-arriving-"


class Object(NamedTuple):
    size: int
    stamp: int  # its time in nanoseconds. A bucket gives whole seconds, and a hash of its version fills the rest


def children(address: str) -> dict[str, Object | None]:
    """What lies directly in a folder, by name. A folder has None."""
    return _listed(address, lambda files: files.ls(address, detail=True))


def descendants(address: str) -> dict[str, Object]:
    """By their paths below `address`. If that is itself an object, its path is empty."""
    found = _listed(address, lambda files: files.find(address, detail=True).values())
    return {name: each for name, each in found.items() if each}


def _listed(address: str, entries: Callable[[Any], Iterable[dict[str, Any]]]) -> dict[str, Object | None]:
    scheme, _, root = address.partition("://")
    found: dict[str, Object | None] = {}
    with reaching(address):
        files = clients(address).files
        with suppress(FileNotFoundError):
            for entry in entries(files):
                name = entry["name"].removeprefix(root).removeprefix("/")
                if is_plain(name) or (entry["name"] == root and entry["type"] == "file"):
                    found[name] = _described(entry) if entry["type"] == "file" else None
        if not found:
            _require_bucket(files, scheme, root.partition("/")[0])
    return found


def _described(entry: dict[str, Any]) -> Object:
    seconds = int((entry.get("LastModified") or entry["mtime"]).timestamp())
    version = zlib.crc32(str(entry.get("ETag") or entry["generation"]).encode())
    return Object(entry["size"], seconds * 10**9 + version % 10**9)


@lru_cache(16)
def _require_bucket(files: Any, scheme: str, bucket: str) -> None:
    try:
        files.info(bucket) if scheme == "s3" else files.ls(bucket)  # gcsfs's `info` may miss an empty one
    except FileNotFoundError:
        raise BucketError(f"The bucket {scheme}://{bucket} does not exist. Check its name, or create it.") from None
    except OSError as error:
        if not is_refusal(error):  # access may be limited to a folder
            raise


def for_each(address: str, work: Callable[[Any, T], Awaitable[object]], items: Iterable[T]) -> None:
    """`work(files, item)`, several at once, until one fails. The names of fsspec's coroutines start with `_`."""
    import fsspec.asyn

    async def one_by_one(files: Any, left: Iterator[T]) -> None:
        for item in left:
            await work(files, item)

    async def watch(files: Any, left: Iterator[T]) -> None:
        """An upload has no time limit of its own, so the server is asked now and then whether it is still there."""
        workers = [asyncio.create_task(one_by_one(files, left)) for _ in range(_AT_ONCE)]
        together = asyncio.gather(*workers)
        try:
            while not (await asyncio.wait([together], timeout=patience() / 4))[0]:
                await files._exists(f"{address}/{_ARRIVING}")
            together.result()
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(together, *workers, return_exceptions=True)

    with reaching(address):
        files = clients(address).files
        fsspec.asyn.sync(files.loop, watch, files, iter(list(items)))


def bring(folder: Path, objects: dict[str, Object]) -> None:
    """Make these files in the copy of a folder what the bucket has. Each appears whole."""

    async def download(files: Any, name: str) -> None:
        path, stamp = folder / name, objects[name].stamp
        with suppress(FileNotFoundError):
            if (path.stat().st_size, path.stat().st_mtime_ns) == objects[name]:
                return
        path.parent.mkdir(parents=True, exist_ok=True)
        arriving = path.with_name(_ARRIVING + uuid.uuid4().hex)
        try:
            await files._get_file(address_of(path), str(arriving))
            os.utime(arriving, ns=(stamp, stamp))
            arriving.replace(path)
        finally:
            arriving.unlink(missing_ok=True)

    for_each(str(address_of(folder)), download, objects)


def download(key: str, address: str, patterns: tuple[str, ...] = ("**",)) -> Path:
    """An input's copy in the cache: a file, or a folder with those of its files that match. It is what they are now."""
    from fsspec.utils import glob_translate

    path, objects = path_for(address, owner := copies_folder() / "downloads"), descendants(address)
    if not objects:
        raise UserError(f"{key} names {brief(address)}, but the bucket has nothing there.")
    wanted = re.compile("|".join(map(glob_translate, patterns)))
    owner.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(owner / "lock"):  # a host's other processes want the same
        for file in filter(Path.is_file, list(path.rglob("*"))):
            if file.relative_to(path).as_posix() not in objects:
                file.unlink()
        if "" in objects and len(objects) == 1:
            bring(path.parent, {path.name: objects[""]})
        else:
            path.mkdir(parents=True, exist_ok=True)
            bring(path, {name: each for name, each in objects.items() if name and wanted.match(name)})
    return path
