import hashlib
import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxcp.checkpoints.migration import same_weights
from jaxcp.hf.weights import digests
from jaxcp.hf.weights.digests import WeightFiles
from jaxcp.hf.weights.writing import write_shards

TABLE = np.random.default_rng(0).integers(-99, 99, (2100, 1000)).astype(np.float32)  # three pieces to hash
TENSORS = {"a": TABLE, "b": -TABLE[:3], "c": np.arange(5), "d": np.ones((), np.float32)}


@pytest.fixture
def reads(monkeypatch):
    """The names of the tensors that are hashed. Files count as old enough to be remembered."""
    names, of_tensor = [], digests._of_tensor
    monkeypatch.setattr(digests, "_SETTLED_NS", -1)
    monkeypatch.setattr(digests, "_of_tensor", lambda *given: names.append(given[2]) or of_tensor(*given))
    return names


def saved(folder, tensors=TENSORS, shard_bytes=2**30):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text("{}")
    write_shards(folder, "model", tensors.items(), shard_bytes)
    return folder


def test_the_digest_is_the_same_in_every_release(tmp_path):
    found = WeightFiles(saved(tmp_path, {"a": np.float32([1, 2])})).digest()

    ends = hashlib.sha256(bytes.fromhex("0000803f00000040") * 2).hexdigest()[:16]
    assert found == f"{ends}-{hashlib.sha256(b'a [2] float ' + bytes.fromhex('803f0040')).hexdigest()[:32]}"
    assert same_weights(ends, found) and same_weights(f"{ends} {ends}", f"{found} {found}")
    assert not same_weights(ends, f"{found} {found}") and not same_weights(f"{ends}-{0:032}", found)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_shards_and_the_type_of_equal_floats_do_not_count(tmp_path, dtype):
    other = saved(tmp_path / "other", TENSORS | {"a": TABLE.astype(dtype)}, shard_bytes=1)
    assert WeightFiles(other).digest() == WeightFiles(saved(tmp_path / "one")).digest()


def test_a_file_is_read_once_and_again_when_one_bit_changes_though_its_time_is_put_back(tmp_path, reads):
    file = saved(tmp_path) / "model.safetensors"
    before, status = WeightFiles(tmp_path).digest(), file.stat()
    assert WeightFiles(tmp_path).digest() == before and sorted(reads) == list("abcd")
    mended = TABLE.copy()
    mended[1500, 7] = np.nextafter(mended[1500, 7], np.float32(100))
    save_file(TENSORS | {"a": mended}, tmp_path / "mended", {"format": "pt"})

    file.write_bytes((tmp_path / "mended").read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert file.stat().st_size == status.st_size and not same_weights(before, WeightFiles(tmp_path).digest())


def test_processes_share_the_files_that_they_have_in_common_and_read_their_own_copies(tmp_path, reads):
    common, copy = saved(tmp_path / "common", shard_bytes=1), saved(tmp_path / "copy", TENSORS | {"c": np.ones(5, int)})
    hosts = [WeightFiles(folder) for folder in (common, copy, common)]

    shares = [host.share_of(n, [each.remembered for each in hosts]) for n, host in enumerate(hosts)]

    first, second, third = (host.digest(shares) for host in hosts)
    assert first == third == WeightFiles(common).digest() != second
    assert [len(share) for share in shares] == [2, 1, 2] and sorted(reads) == list("aabbccdd")
