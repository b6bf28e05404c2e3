"""Orbax and TensorStore, made to work in any folder and to fail with one exception.

Left to itself, Orbax writes in threads that log a traceback when a disk fails, and it abandons the other writes in
flight, each of which prints one more. Here its own routines run in the caller's thread, and every write is awaited.
"""

import asyncio
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

# Orbax exports the classes to extend, but not the routines that they are made of.
from orbax.checkpoint._src.metadata import metadata_manager
from orbax.checkpoint._src.serialization import jax_array_handlers, replica_slices, serialization, tensorstore_utils

from jaxcp.errors import UserError

_SLOWEST_SAVE_MS = 4 * 3_600_000


class PeerFailedError(Exception):
    """Another process could not write its shards, and reports that itself."""


@contextmanager
def all_or_none(name: str) -> Iterator[None]:
    """Wait until every process has left the block. One that fails comes too, so that none waits for it in vain.

    They meet in the key-value store of `jax.distributed`, since the devices belong to the thread that trains.
    """
    if jax.process_count() == 1:
        yield
        return
    store, key, outcome = ocp.multihost.get_jax_distributed_client(), f"jaxcp-save/{name}/", "failed"
    try:
        yield
        outcome = "written"
    finally:
        store.key_value_set(f"{key}{jax.process_index()}", outcome, allow_overwrite=True)
        store.wait_at_barrier(key, _SLOWEST_SAVE_MS)
    if any(outcome != "written" for _, outcome in store.key_value_dir_get(key)):
        raise PeerFailedError


@contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """A name for `folder` that both libraries take literally: its real path, or else a temporary link to it.

    Orbax reads `[`, `*` and `?` as a pattern, and drops `..` without following links. TensorStore reads a backslash as
    a slash, and refuses `..`, names that end in `.__lock`, and bytes that aren't UTF-8.
    """
    path = Path(os.path.realpath(folder))
    with ExitStack() as stack:
        if not _is_plain(str(path)):
            try:
                parent = tempfile.gettempdir() if _is_plain(tempfile.gettempdir()) else "/tmp"
                link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxcp-", dir=parent))) / "link"
                link.symlink_to(path)
            except OSError as error:
                raise UserError(
                    f"Orbax needs a temporary link to {folder}, which can't be made: {error.strerror}. "
                    "Set TMPDIR to a folder that can be written to."
                ) from None
            path = link
        yield path


def _is_plain(path: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9_/.,+=@ -]+", path) is not None and ".__lock" not in path


def make_handler(
    arrays: dict[str, jax.Array], copied: Callable[[], None], piece_bytes: int | None
) -> ocp.PyTreeCheckpointHandler:
    """Orbax's handler for one save of `arrays`. Its `save` is to be given their shapes."""
    largest = max(x.addressable_shards[0].data.nbytes for x in arrays.values())
    writer = _ShardWriter(arrays, copied, piece_bytes)
    registry = ocp.type_handlers.create_type_handler_registry((jax.ShapeDtypeStruct, writer), (jax.Array, writer))
    return ocp.PyTreeCheckpointHandler(
        handler_impl=ocp.BasePyTreeCheckpointHandler(
            use_zarr3=True,
            use_compression=False,  # float32 hardly compresses
            save_concurrent_bytes=(largest // 10**9 + 1) * 10**9,  # what is being written is held twice
            type_handler_registry=registry,
            metadata_manager=_MetadataWriter(use_zarr3=True),
        )
    )


class _ShardWriter(ocp.type_handlers.ArrayHandler):
    """Orbax is shown only shapes, so that it keeps no device's memory alive while the host's copies are written."""

    def __init__(self, arrays: dict[str, jax.Array], copied: Callable[[], None], piece_bytes: int | None) -> None:
        super().__init__(array_metadata_store=None)  # the store has each process wait for process 0's disk
        self._arrays, self._copied, self._piece_bytes = arrays, copied, piece_bytes
        # Replicas take turns with whole shards. To give each a part of every shard, Orbax would slice on the devices:
        # it compiles a program for each slice in mid-run, and the slices take memory that no step has left for them.
        names = sorted(arrays)
        turns = replica_slices.get_balanced_replica_ids([arrays[name] for name in names], use_replica_parallel=False)
        self._replicas = dict(zip(names, turns, strict=True))

    def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
        return [(0, 0)] * len(values)  # only for Orbax's statistics

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        targets = {info.name: (info, arg) for info, arg in zip(infos, args, strict=True)}
        for names in self._pieces():
            await self._write_piece(names, targets)
        if self._piece_bytes:
            self._copied()
        await jax_array_handlers._async_serialize_shardings([x.sharding for x in values], infos, primary_host=0)
        return []

    def _pieces(self) -> list[list[str]]:
        pieces: list[list[str]] = [[]]
        filled = 0
        for name, x in self._arrays.items():
            size = sum(shard.data.nbytes for shard in x.addressable_shards)
            if self._piece_bytes and filled and filled + size > self._piece_bytes:
                pieces.append([])
                filled = 0
            pieces[-1].append(name)
            filled += size
        return pieces

    async def _write_piece(self, names: list[str], targets: dict[str, tuple[Any, Any]]) -> None:
        # Not through pinned memory, which is budgeted for offloaded activations.
        on_host = replica_slices.transfer_arrays_to_host(
            [_alias(self._arrays.pop(name)) for name in names],
            [self._replicas[name] for name in names],
            use_replica_parallel=False,
        )
        if not self._piece_bytes:
            self._copied()
        others = asyncio.all_tasks()
        try:
            await asyncio.gather(*(_write(x, *targets[name]) for name, x in zip(names, on_host, strict=True)))
        finally:  # `gather` returns at the first failure, both here and within Orbax
            while in_flight := asyncio.all_tasks() - others:
                await asyncio.wait(in_flight)


def _alias(x: jax.Array) -> jax.Array:
    """The same buffers in a new array. JAX keeps an array's host copy for as long as the array lives."""
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, [shard.data for shard in x.addressable_shards])


async def _write(shards: replica_slices.ReplicaSlices, info: Any, arg: ocp.SaveArgs) -> None:
    spec = tensorstore_utils.build_array_write_spec(
        info,
        arg,
        global_shape=shards.global_shape,
        local_shape=shards.local_shape,
        dtype=shards.dtype,
        use_ocdbt=True,
        process_index=jax.process_index(),
    )
    await serialization.async_serialize_from_host(
        shards, spec.json, context=info.ts_context, byte_limiter=info.byte_limiter
    )


class _MetadataWriter(metadata_manager.MetadataManager):
    """Orbax always writes this one file in a thread of its own, so its failure is kept for `finalize` to raise."""

    _error: OSError | None = None

    async def write_metadata_file(self, *arguments: Any) -> None:
        try:
            await super().write_metadata_file(*arguments)
        except OSError as error:
            self._error = error

    async def finalize_async(self, directory: Any) -> None:
        if self._error is not None:
            raise self._error
        await super().finalize_async(directory)
