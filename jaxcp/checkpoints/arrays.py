"""A checkpoint's arrays, in Orbax's layout: out from any mesh, and back a part at a time.

Orbax chooses the chunks and joins the processes' indexes, and TensorStore writes. Orbax's `AsyncCheckpointer` can't
drive the two: when a disk fails, its threads log tracebacks, and the other processes wait at its barrier.
In a bucket there is no index to join: each chunk is an object, in a folder that no other save writes to.
"""

import asyncio
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from jaxcp.checkpoints import migration
from jaxcp.checkpoints.failures import cause
from jaxcp.checkpoints.location import plain_path
from jaxcp.checkpoints.manifest import damaged, unreadable
from jaxcp.checkpoints.names import STATE
from jaxcp.runtime.buckets.addresses import address_of
from jaxcp.runtime.buckets.clients import clients, reaching, store_spec, unreachable

_CHUNK_BYTES = 2**26  # so that reading one layer, or another mesh's shard, reads little else
_BYTES_IN_FLIGHT = 2**30  # TensorStore holds a second copy of what it is writing
_SLOWEST_SAVE_MS = 4 * 3_600_000


class PeerFailedError(Exception):
    """Another process could not write its shards, and reports that itself."""


class _Shard(NamedTuple):
    name: str
    index: Any
    data: Any  # on its device, or on the host


def write_arrays(
    folder: Path,
    arrays: dict[str, jax.Array],
    copied: Callable[[], None],
    piece_bytes: int | None = None,
    address: str | None = None,
) -> None:
    """Each process writes its own shards. `copied` is called, and `arrays` emptied, once they have left the devices.

    With `address`, they go there, and not to `folder`.
    With `piece_bytes`, the host holds only that many bytes of them, or one shard, at a time.
    No process waits for another before `copied`. If another one fails, this raises `PeerFailedError`.
    """
    with _all_or_none(folder.name), plain_path(folder) as path, reaching(address) if address else nullcontext():
        context = clients(address).context if address else ocp.type_handlers.get_ts_context()
        specs = {name: _write_spec(path / STATE, name, x, context) for name, x in arrays.items()}
        if address:
            specs = {name: spec | {"kvstore": store_spec(f"{address}/{name}")} for name, spec in specs.items()}
        results = _first_failure if address else _results
        shards = _own_shards(arrays)
        arrays.clear()
        if not piece_bytes:
            shards = _to_host(shards)
            copied()
        first = jax.process_index() == 0
        mode: dict[str, Any] = {"create": True} if first else {"open": True, "assume_metadata": True}
        opened = results([tensorstore.open(spec, context=context, **mode) for spec in specs.values()])
        stores = dict(zip(specs, opened, strict=True))
        while shards:
            results(_write_piece(stores, _take(shards, piece_bytes or _BYTES_IN_FLIGHT)))
        copied()
    if jax.process_index() == 0 and not address:
        with plain_path(folder) as path:
            asyncio.run(ocp.type_handlers.merge_ocdbt_per_process_files(path / STATE, context, use_zarr3=True))
        _describe_for_orbax(folder / STATE, list(specs))


def _write_spec(state: Path, name: str, x: jax.Array, context: tensorstore.Context) -> dict[str, Any]:
    """With no compression, which gains little on float32."""
    info = ocp.type_handlers.ParamInfo(
        name=name, parent_dir=state, use_zarr3=True, use_compression=False, ts_context=context
    )
    return ocp.type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=True,
        global_shape=x.shape,
        local_shape=x.sharding.shard_shape(x.shape),
        dtype=x.dtype,
        process_index=jax.process_index(),
        arg=ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,) if x.ndim else ()),
    )


def _own_shards(arrays: dict[str, jax.Array]) -> list[_Shard]:
    """Replicas take turns with whole shards. Slices would need programs, and memory that no step has left for them."""
    shards = []
    for turn, name in enumerate(sorted(arrays, key=lambda name: (arrays[name].nbytes, name))):
        replicas = 1 + max(shard.replica_id for shard in arrays[name].global_shards)
        own = (shard for shard in arrays[name].addressable_shards if shard.replica_id == turn % replicas)
        shards += [_Shard(name, shard.index, shard.data) for shard in own]
    return shards


def _to_host(shards: list[_Shard]) -> list[_Shard]:
    """Through new arrays on the same buffers, since JAX keeps an array's host copy for as long as the array lives."""
    aliases = [jax.make_array_from_single_device_arrays(x.shape, x.sharding, [x]) for _, _, x in shards]
    return [shard._replace(data=x) for shard, x in zip(shards, jax.device_get(aliases), strict=True)]


def _take(shards: list[_Shard], most_bytes: int) -> list[_Shard]:
    piece = [shards.pop()]
    room = most_bytes - piece[0].data.nbytes
    while shards and (room := room - shards[-1].data.nbytes) >= 0:
        piece.append(shards.pop())
    return piece


def _write_piece(stores: dict[str, tensorstore.TensorStore], piece: list[_Shard]) -> list[Any]:
    on_host = _to_host(piece) if isinstance(piece[0].data, jax.Array) else piece
    return [stores[name][at].write(x, can_reference_source_data_indefinitely=True) for name, at, x in on_host]


def _results(futures: list[Any]) -> list[Any]:
    """All end before one's failure is raised, so that nothing is still writing when the folder is deleted."""
    for future in futures:
        future.exception()
    return _first_failure(futures)


def _first_failure(futures: list[Any]) -> list[Any]:
    """A server that is silent would keep each of the others waiting in turn."""
    return [future.result() for future in futures]


def _describe_for_orbax(state: Path, names: list[str]) -> None:
    """Only Orbax's own readers ask for these two files."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value} for name in names}
    (state / "_METADATA").write_text(json.dumps({"tree_metadata": tree, "use_ocdbt": True, "use_zarr3": True}))
    (state / "commit_success.txt").write_text("")


@contextmanager
def _all_or_none(name: str) -> Iterator[None]:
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


def read_part(folder: Path, name: str, at: tuple[slice, ...], plain: str | None = None) -> np.ndarray:
    """What the array has of this part, through TensorStore. Orbax reads arrays only whole, and fails noisily.

    `plain` is `Manifest.arrays`. A checkpoint may have been copied into a bucket, or out of one.
    """
    if address := address_of(folder / STATE):
        indexed = {"driver": "ocdbt", "base": store_spec(address), "path": f"{name}/"}
        try:
            return _read(store_spec(f"{address}/{plain}/{name}") if plain else indexed, at, clients(address).context)
        except (ValueError, OSError) as error:
            is_damage = str(error).startswith(("NOT_FOUND", "DATA_LOSS"))
            raise damaged(folder, f"{name} is not whole") if is_damage else unreachable(address, error) from None
    state = migration.find_state(folder / STATE)
    with plain_path(state) as path:
        try:
            if plain:
                return _read({"driver": "file", "path": f"{path}/{plain}/{name}/"}, at)
            return _read(migration.unindexed_store(path, name, _store) or _store(path, f"{name}/"), at)
        except (ValueError, OSError) as error:
            raise unreadable(folder, cause(error).replace(str(path), str(state))) from None


def _read(store: dict[str, Any], at: tuple[slice, ...], context: Any = None) -> np.ndarray:
    array = tensorstore.open({"driver": "zarr3", "kvstore": store}, read=True, context=context).result()
    within = tuple(slice(*part.indices(size)) for part, size in zip(at, array.shape, strict=True))
    return array[within].read().result()


def _store(root: Path, key: str) -> dict[str, Any]:
    return {"driver": "ocdbt", "base": {"driver": "file", "path": f"{root}/"}, "path": key}


def checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    """The same on any mesh. The arrays' own format would not notice a changed byte."""
    return {name: int(_on_devices(x)) for name, x in arrays.items()}  # one at a time: a CPU makes a copy to sum


@jax.jit
def _on_devices(x: jax.Array) -> jax.Array:
    return checksum(x, jnp)


def checksum(x: Any, numpy: Any) -> Any:
    """The sum of the bit patterns, modulo 2³². Padding adds nothing, even where it has become -0."""
    bits = x.view(numpy.uint32)
    return numpy.where(bits == numpy.uint32(2**31), numpy.uint32(0), bits).sum(dtype=numpy.uint32)
