import shutil
import weakref

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxcp import make_mesh
from jaxcp.checkpoints.arrays import checksums, read_part, write_arrays
from jaxcp.errors import DamagedError


@pytest.fixture
def transfers(monkeypatch):
    """For each shard that goes to the host: its device, its buffer, and the bytes that such arrays keep alive."""
    device_get, alive, seen = jax.device_get, [], []

    def watched(shards):
        alive.extend(map(weakref.ref, shards))  # each keeps its host copy
        held = sum(shard().nbytes for shard in alive if shard() is not None)
        seen.extend((x.device.id, x.unsafe_buffer_pointer(), held) for x in shards)
        return device_get(shards)

    monkeypatch.setattr(jax, "device_get", watched)
    return seen


def test_a_save_in_pieces_holds_one_at_a_time_and_keeps_the_devices_until_all_have_left(tmp_path, transfers):
    sharding = jax.NamedSharding(make_mesh(cp=2), jax.P("cp"))
    arrays = {f"a{n}": jax.device_put(np.full(1000, n, np.float32), sharding) for n in range(6)}
    before_release = []

    write_arrays(tmp_path, dict(arrays), lambda: before_release.append(len(transfers)), piece_bytes=5000)

    assert max(held for _, _, held in transfers) == 4000 and before_release == [12]
    for name, x in arrays.items():
        np.testing.assert_array_equal(read_part(tmp_path, name, (slice(None),)), x)


def test_replicas_take_turns_with_whole_shards_and_no_device_memory_is_taken(tmp_path, transfers):
    sharding = jax.NamedSharding(make_mesh(dp=2, cp=2), jax.P("cp"))
    arrays = {f"a{n}": jax.device_put(np.arange(8, dtype=np.float32) + n, sharding) for n in range(4)}
    buffers = {shard.data.unsafe_buffer_pointer() for x in arrays.values() for shard in x.addressable_shards}

    write_arrays(tmp_path, dict(arrays), lambda: None)

    assert sorted(device for device, _, _ in transfers) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert {buffer for _, buffer, _ in transfers} <= buffers
    for name, x in arrays.items():
        np.testing.assert_array_equal(read_part(tmp_path, name, (slice(None),)), x)


def test_orbax_itself_restores_what_was_written_whatever_its_shape_and_type(tmp_path):
    values = {"weights.a": np.eye(4, dtype=np.float32), "count": np.int32(7), "key": np.zeros(2, np.uint32)}
    arrays = jax.device_put(values, jax.NamedSharding(make_mesh(cp=2), jax.P()))
    write_arrays(tmp_path, dict(arrays), lambda: None)

    with ocp.StandardCheckpointer() as checkpointer:
        np.testing.assert_equal(jax.device_get(checkpointer.restore(tmp_path / "state", arrays)), values)
        np.testing.assert_equal(checkpointer.restore(tmp_path / "state"), values)
    assert read_part(tmp_path, "count", ()) == checksums(arrays)["count"] == 7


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
