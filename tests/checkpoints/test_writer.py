import gc
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxcp import make_mesh
from jaxcp.checkpoints.arrays import read_part
from jaxcp.checkpoints.manifest import Manifest, Origin, Totals, list_checkpoints
from jaxcp.checkpoints.writer import Writer
from jaxcp.errors import UserError
from jaxcp.runtime.cluster import Cluster
from tests.support import free_port

VALUES = np.arange(4096, dtype=np.float32).reshape(64, 64)


def save(writer, step, temporary=False, count=2, trusted=True):
    sharding = jax.NamedSharding(make_mesh(cp=2), jax.P("cp"))
    arrays = {f"a{n}": jax.make_array_from_callback(VALUES.shape, sharding, VALUES.__getitem__) for n in range(count)}
    origin = Origin(config={}, per_device_train_batch_size=None, weights=None, data={})
    writer.trust(step if trusted else step - 1)
    writer.save(arrays, Manifest(progress=Totals(step=step), origin=origin, stacks={}, temporary=temporary), id)
    return writer.wait()


def read(folder):
    return read_part(folder, "a1", (slice(None),) * 2)


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "name",
    [
        *("a[1]", "*?", "**", "{a,b}", "%20#", "a b", "a\\b", "é字", "a:b", "gs:", "a.__lock", "a\nb", "a|b"),
        *("deep/../run", "./run/.", "link", "link/../run", "to-pattern"),
        pytest.param(os.fsdecode(b"\xff"), id="not-utf-8", marks=pytest.mark.skipif("sys.platform != 'linux'")),
    ],
)
def test_a_checkpoint_lies_in_its_folder_and_is_read_there_whatever_the_name(tmp_path, monkeypatch, name):
    for folder in ("work/deep/er", "work/deep/[x]", "tmp"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    Path("link").symlink_to("deep/er")
    Path("to-pattern").symlink_to("deep/[x]")
    (run := Path(name)).mkdir(exist_ok=True)

    save(Writer(run, None, Cluster(), pytest.fail), 1)

    np.testing.assert_array_equal(read(run / "checkpoint-1"), VALUES)
    moved = (run / "checkpoint-1").rename(tmp_path / "moved")
    np.testing.assert_array_equal(read(moved), VALUES)
    assert (moved / "state/manifest.ocdbt").exists()
    assert not [file for _, _, files in os.walk(".") for file in files] and not os.listdir(tmp_path / "tmp")


def test_a_temporary_folder_that_takes_no_link_is_named_and_does_not_make_a_checkpoint_damaged(tmp_path, monkeypatch):
    (run := tmp_path / "a[1]").mkdir()
    save(writer := Writer(run, None, Cluster(), pytest.fail), 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))

    for attempt in (lambda: read(run / "checkpoint-1"), lambda: save(writer, 2)):
        with pytest.raises(UserError, match="Set TMPDIR") as raised:
            attempt()
        assert raised.type is UserError


def test_only_the_runs_own_old_checkpoints_are_retired(tmp_path):
    others = {"checkpoint-1", "checkpoint-2.damaged", "checkpoint-3.abandoned", "checkpoint-5"}
    for name in others:
        (tmp_path / name).mkdir()
        (tmp_path / name / "optimizer.pt").touch()
    writer, kept = Writer(tmp_path, 2, Cluster(), pytest.fail), []

    for step, temporary in ((2, False), (3, True), (4, True), (5, False), (6, True)):
        save(writer, step, temporary)
        kept.append(list(list_checkpoints(tmp_path)))

    assert kept == [[2], [3, 2], [4, 2], [5, 2], [6, 5]]
    assert set(os.listdir(tmp_path)) == others | {"checkpoint-5.other", "checkpoint-6"}
    save(writer, 7, trusted=False)
    assert list(list_checkpoints(tmp_path)) == [7, 6, 5] and writer.has_put_off_deleting
    writer.trust(7)
    assert list(list_checkpoints(tmp_path)) == [7, 5] and not writer.has_put_off_deleting


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_full_disk_gives_one_error_and_nothing_else(tmp_path, caplog, in_pieces):
    hook, warnings = sys.unraisablehook, []
    writer = Writer(tmp_path, 1, Cluster(), warnings.append, in_pieces=in_pieces)
    save(writer, 1)

    with files_of_at_most(4000):
        assert not save(writer, 2, temporary=True, count=20)
        with pytest.raises(UserError, match=r"checkpoint-3: File too large.*checkpoint-1 is complete"):
            save(writer, 3, count=20)
    del writer
    gc.collect()  # abandoned writes would report now

    assert os.listdir(tmp_path) == ["checkpoint-1"] and len(warnings) == 1
    assert not caplog.records and sys.unraisablehook is hook


@pytest.mark.parametrize("file", ["_METADATA", "manifest.ocdbt", "commit_success.txt"])
def test_a_small_file_that_cannot_be_written_fails_the_save_as_quietly(tmp_path, caplog, monkeypatch, file):
    def obstruct(folder, _):
        (folder / "state" / file / "in the way").mkdir(parents=True)

    monkeypatch.setattr("jaxcp.checkpoints.writer.write_manifest", obstruct)

    with pytest.raises(UserError, match="Can't write"):
        save(Writer(tmp_path, None, Cluster(), pytest.fail), 1)
    assert not os.listdir(tmp_path) and not caplog.records


def as_one_of_two(index, port, run):
    """Step 1 is saved. Then each process's disk fails in turn, with the copy whole and in pieces.

    A timed checkpoint only warns, and the same writer then saves that very step.
    """
    jax.distributed.initialize(
        address := f"127.0.0.1:{port}",
        2,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    cluster = Cluster()
    save(Writer(run, 1, cluster, print), 1)
    for step, (failing, in_pieces) in enumerate([(0, False), (1, False), (0, True), (1, True)], start=2):
        with files_of_at_most(4000 if index == failing else 10**6), pytest.raises(UserError, match="File too large"):
            save(Writer(run, 1, cluster, print, in_pieces=in_pieces), step)
    warnings = []
    writer = Writer(run, 1, cluster, warnings.append)
    for failing in range(2):
        with files_of_at_most(4000 if index == failing else 10**6):
            assert not save(writer, 6, temporary=True) and not writer.whole_step
        assert f"on process {failing}: File too large" in warnings[failing]
    assert save(writer, 6) and writer.whole_step == 6


def test_two_processes_write_one_checkpoint_and_both_hear_of_either_disk(tmp_path):
    (run := tmp_path / "a[1]").mkdir()
    port = free_port()
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    commands = ([sys.executable, __file__, str(index), str(port), run] for index in range(2))
    processes = [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        errors = [process.communicate(timeout=180)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()

    assert [process.returncode for process in processes] == [0, 0] and "Traceback" not in "".join(errors), "".join(
        errors
    )
    assert os.listdir(run) == ["checkpoint-6"]
    np.testing.assert_array_equal(read(run / "checkpoint-6"), VALUES)
    (run / "checkpoint-6/state/manifest.ocdbt").unlink()  # as early releases left it in such a folder
    np.testing.assert_array_equal(read(run / "checkpoint-6"), VALUES)


if __name__ == "__main__":
    as_one_of_two(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
