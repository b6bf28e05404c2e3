import shutil
import weakref

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint._src.serialization import replica_slices

from jaxcp import make_mesh
from jaxcp.checkpoints.arrays import read_part, write_arrays
from jaxcp.errors import DamagedError


def test_a_save_in_pieces_holds_two_at_a_time_and_keeps_the_devices_until_all_have_left(tmp_path, monkeypatch):
    sharding = jax.NamedSharding(make_mesh(cp=2), jax.P("cp"))
    arrays = {f"a{n}": jax.device_put(np.full(1000, n, np.float32), sharding) for n in range(6)}
    transfer, shards, held, before_release = replica_slices.transfer_arrays_to_host, [], [], []

    def watched(piece, *arguments, **options):
        shards.extend(weakref.ref(shard.data) for x in piece for shard in x.addressable_shards)
        held.append(sum(shard().nbytes for shard in shards if shard() is not None))  # each keeps its host copy
        return transfer(piece, *arguments, **options)

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", watched)

    write_arrays(tmp_path, dict(arrays), lambda: before_release.append(len(shards)), piece_bytes=5000)

    assert max(held) <= 2 * 4000 and before_release == [12]
    for name, x in arrays.items():
        np.testing.assert_array_equal(read_part(tmp_path, name, (slice(None),)), x)


def test_replicas_take_turns_with_whole_shards_and_no_program_runs(tmp_path, monkeypatch):
    sharding = jax.NamedSharding(make_mesh(dp=2, cp=2), jax.P("cp"))
    arrays = {f"a{n}": jax.device_put(np.arange(8, dtype=np.float32) + n, sharding) for n in range(4)}
    data, copied = replica_slices.ReplicaSlice.data, []

    def watched(part):
        if not part.is_on_host:
            copied.append((part.unsliced_data.device.id, data(part) is part.unsliced_data))
        return data(part)

    monkeypatch.setattr(replica_slices.ReplicaSlice, "data", watched)

    write_arrays(tmp_path, dict(arrays), lambda: None)

    assert sorted(copied) == [(device, True) for device in range(4) for _ in range(2)]
    for name, x in arrays.items():
        np.testing.assert_array_equal(read_part(tmp_path, name, (slice(None),)), x)


def test_orbax_itself_restores_what_was_written(tmp_path):
    x = jax.device_put(np.arange(16, dtype=np.float32).reshape(4, 4), jax.NamedSharding(make_mesh(cp=2), jax.P()))
    write_arrays(tmp_path, {"weights.a": x}, lambda: None)

    with ocp.StandardCheckpointer() as checkpointer:
        np.testing.assert_array_equal(checkpointer.restore(tmp_path / "state", {"weights.a": x})["weights.a"], x)


@pytest.mark.parametrize(("name", "written_to"), [("a[1]", None), ("a\\b", "a/b")])
def test_arrays_that_orbax_wrote_to_a_path_that_it_misread_are_found(tmp_path, name, written_to):
    x = jax.device_put(np.arange(16, dtype=np.float32), jax.NamedSharding(make_mesh(cp=2), jax.P("cp")))
    (partial := tmp_path / name / "checkpoint-1.partial").mkdir(parents=True)
    with ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_zarr3=True)) as checkpointer:
        checkpointer.save(partial / "state", args=ocp.args.PyTreeSave({"a": x}))
    folder = partial.rename(partial.with_suffix(""))

    np.testing.assert_array_equal(read_part(folder, "a", (slice(None),)), x)

    shutil.rmtree(tmp_path / written_to if written_to else folder / "state/ocdbt.process_0")
    with pytest.raises(DamagedError) as raised:
        read_part(folder, "a", (slice(None),))
    assert "/link" not in str(raised.value)
