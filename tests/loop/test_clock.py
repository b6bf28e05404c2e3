"""Checkpoints by elapsed time, and SLURM's time limit. Each step is made to seem ten minutes long."""

import errno
import os
import shutil
import signal
from types import SimpleNamespace

import pytest

from jaxcp import Trainer
from jaxcp.checkpoints import writer
from jaxcp.checkpoints.manifest import list_checkpoints
from jaxcp.loop import clock
from jaxcp.loop.metrics import Metrics
from jaxcp.runtime import time_limit
from jaxcp.runtime.memory import HostNeed
from tests.support import assert_same_steps, logged, random_documents, tiny_config


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Trains, and returns the steps at which a checkpoint was begun."""
    config = tiny_config(tmp_path, random_documents([32, 5, 30, 17]), global_batch_size=2, max_steps=10)
    now, count_step = [0], Metrics.count_step

    def slow_step(self, loss, work, _, others):
        now[0] += 600
        count_step(self, loss, work, 600, others)

    monkeypatch.setattr(Metrics, "count_step", slow_step)
    monkeypatch.setattr(clock, "monotonic", lambda: now[0])
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(time=lambda: now[0]))

    def train(*overrides):
        saved = []
        callback = SimpleNamespace(on_save=lambda args, state, control, **_: saved.append(state.global_step))
        Trainer(config, *overrides, callbacks=[callback]).train()
        return saved

    return train


def kept(folder):
    return sorted(list_checkpoints(folder / "run"))


@pytest.mark.parametrize(
    ("overrides", "saved", "left"),
    [
        ("train.save_steps=4", [3, 4, 7, 8, 10], [4, 8, 10]),
        ("train.save_steps=4 train.save_total_limit=2 train.save_minutes=15", [2, 4, 6, 8, 10], [8, 10]),
        ("train.save_strategy=no", [], []),
    ],
)
def test_a_slow_run_is_saved_by_the_clock_and_leaves_only_what_was_asked_for(run, tmp_path, overrides, saved, left):
    assert (run(*overrides.split()), kept(tmp_path)) == (saved, left)


def test_a_disk_without_room_for_a_timed_checkpoint_does_not_end_the_run(run, tmp_path, monkeypatch, capsys):
    free, write_arrays = iter([1000, 10**12, 10**12]), writer.write_arrays

    def over_quota(folder, *arguments):
        if folder.stem == "checkpoint-6":
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        write_arrays(folder, *arguments)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**13, free=next(free)))
    monkeypatch.setattr(writer, "write_arrays", over_quota)

    assert run() == [6, 9, 10]

    said = capsys.readouterr().out
    assert "Skipping a checkpoint" in said and "checkpoint-6: Disk quota exceeded. The run goes on" in said
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-10"]


def test_a_run_stops_before_a_step_that_slurm_would_cut_short_and_goes_on_when_given_time(run, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "3100")
    monkeypatch.setenv("PATH", str(tmp_path))
    with monkeypatch.context() as short_of_memory, pytest.raises(SystemExit) as stop:
        short_of_memory.setattr(HostNeed, "spare", 0)  # so the checkpoints are written in pieces
        run()
    assert stop.value.code == 128 + signal.SIGUSR1 and kept(tmp_path) == [4]

    (tmp_path / "squeue").write_text("#!/bin/sh\necho 90000\n")
    (tmp_path / "squeue").chmod(0o755)
    assert run("train.save_minutes=null") == [10]

    run(f"output_dir={tmp_path / 'unbroken'}", "train.save_strategy=no")
    assert_same_steps(logged(tmp_path / "run"), logged(tmp_path / "unbroken"))
