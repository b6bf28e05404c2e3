"""A run that fails keeps its good steps, and one that diverges harms nothing that was good."""

import filecmp
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp.data.loader import DataLoader
from jaxcp.errors import ClusterError
from tests.support import assert_same_steps, free_port, logged, random_documents, tiny_config

DOCUMENTS = [document | {"scale": 1.0, "shown": 1.0} for document in random_documents([9, 5, 12, 7, 8, 11])]
COMMON = ("objective.columns=[scale,shown]", "data.packing=false", "train.global_batch_size=1", "train.max_steps=6")


def loss(labels):
    return {
        "loss": jaxcp.Mean(-labels.logprobs * jnp.sqrt(labels["scale"])),
        "root": jaxcp.Mean(labels["shown"] ** 0.5),
    }


def trainer(folder, *overrides, documents=DOCUMENTS, **callback):
    config = tiny_config(folder, documents, seq_len=16, learning_rate=1e-2, lr_scheduler_type="constant")
    return jaxcp.Trainer(config, *COMMON, *overrides, loss=loss, callbacks=[SimpleNamespace(**callback)])


def checkpoints(folder):
    return sorted(path.name.removeprefix("checkpoint-") for path in folder.glob("run/checkpoint-*"))


def failing_at(step, error):
    def listen(args, state, control, **_):
        if state.global_step == step:
            raise error

    return listen


def loader_failing_at(step):
    row_numbers = DataLoader.row_numbers

    def read(feed, number):
        if number == step - 1:
            raise OSError("the share is gone")
        return row_numbers(feed, number)

    return mock.patch.object(DataLoader, "row_numbers", read)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trainer(folder := tmp_path_factory.mktemp("unbroken")).train()
    return folder


def test_failing_callbacks_and_a_failing_loader_lose_no_step(unbroken, tmp_path):
    with pytest.raises(KeyError):
        trainer(tmp_path, on_step_end=failing_at(2, KeyError())).train()
    with loader_failing_at(5), pytest.raises(OSError, match="share is gone"):
        trainer(tmp_path).train()
    assert checkpoints(tmp_path) == ["2", "4"] and not (tmp_path / "run/model").exists()

    trainer(tmp_path).train()

    assert_same_steps(logged(tmp_path / "run"), logged(unbroken / "run"))


def test_a_bad_batch_in_a_file_leaves_the_steps_before_it(tmp_path):
    with pytest.raises(jaxcp.NonFiniteError, match="At step 3"):
        trainer(tmp_path, documents=[*DOCUMENTS[:2], DOCUMENTS[2] | {"scale": -1.0}]).train()

    assert checkpoints(tmp_path) == ["2"]


def test_an_online_run_survives_whatever_ends_its_loop(unbroken, tmp_path):
    online = trainer(tmp_path, "data.train=null", "train.save_total_limit=1", "train.save_strategy=no").online

    def ctrl_c_twice(_):
        signal.raise_signal(signal.SIGINT)
        with mock.patch("jaxcp.runtime.signals._ECHO_SECONDS", -1):
            signal.raise_signal(signal.SIGINT)

    failures = [
        (jaxcp.NonFiniteError, lambda run: run.step([DOCUMENTS[0] | {"scale": -1.0}])),
        (jaxcp.NonFiniteError, lambda run: run.step([DOCUMENTS[0] | {"shown": -1.0}])),
        (KeyboardInterrupt, ctrl_c_twice),
        (jaxcp.UserError, lambda run: run.step([{}])),
    ]
    for step, (kind, fail) in enumerate(failures):
        with pytest.raises(kind), online() as run:
            assert run.global_step == step
            run.step([DOCUMENTS[step]])
            fail(run)
    assert checkpoints(tmp_path) == ["3", "4"] and not (tmp_path / "run/model").exists()

    with online() as run:
        for document in DOCUMENTS[4:]:
            run.step([document])

    assert_same_steps(logged(tmp_path / "run"), logged(unbroken / "run"))


@pytest.mark.parametrize("steps", [7, 9], ids=["in its last step", "earlier"])
def test_an_extension_that_diverges_costs_neither_the_model_nor_the_last_good_checkpoint(unbroken, tmp_path, steps):
    shutil.copytree(unbroken / "run", tmp_path / "run")
    longer = f"train.max_steps={steps}", "train.save_steps=1", "train.save_total_limit=1"

    with pytest.raises(jaxcp.NonFiniteError):
        trainer(tmp_path, *longer, "train.learning_rate=1e18").train()

    assert checkpoints(tmp_path) == ["6", "7.diverged"]
    assert filecmp.cmp(*(folder / "run/model/model.safetensors" for folder in (tmp_path, unbroken)), shallow=False)
    assert trainer(tmp_path, *longer).train().train_loss < 5
    assert checkpoints(tmp_path) == ["7.diverged", str(steps)][:: 1 if steps > 7 else -1]


def test_a_users_metrics_are_logged_returned_and_tracked_and_a_bad_one_changes_nothing(unbroken, tmp_path):
    settings = "data.train=null", "train.logging_steps=2", "train.report_to=tensorboard"
    mistakes = [
        *([("a", 1)], {"loss": 1}, {"root": 1}, {"eval_a": 1}, {3: 1}, {"": 1}, {"$a": 1}),
        *({"a": "1"}, {"a": None}, {"a": [1]}, {"a": np.ones(2)}, {"a": float("nan")}, {"a": 10**400}),
    ]
    with (own := trainer(tmp_path, *settings)).online() as run:
        first = run.step(DOCUMENTS[:1], metrics={"tools/calls": np.float32(1), "pass@1": True})
        for mistake in mistakes:
            with pytest.raises(jaxcp.UserError, match="metric"):
                run.step(DOCUMENTS[1:2], metrics=mistake)
        run.step(DOCUMENTS[1:2], {"tools/calls": jnp.array(4)})
        next_loss = own.evaluate(DOCUMENTS[2:3])["eval_loss"]

    (line,), want = logged(tmp_path / "run"), logged(unbroken / "run")
    assert (first["tools/calls"], line["tools/calls"], line["pass@1"]) == (1, 2.5, 1)
    assert (line["grad_norm"], next_loss) == pytest.approx((want[1]["grad_norm"], want[2]["loss"]), rel=1e-5)
    assert b"train/tools/calls" in next((tmp_path / "run/tensorboard").iterdir()).read_bytes()


def as_one_of_two(index, port, folder):
    """One process fails alone, in each way in turn. In the end the other is not there to be told."""
    launch = f"launch={{coordinator: '127.0.0.1:{port}', num_processes: 2, process_id: {index}}}"
    (own := folder / str(index)).mkdir()
    settings = launch, f"output_dir={folder / 'run'}", "mesh.cp=2", "data.dispatch=true"

    def raising(kind, on):
        return pytest.raises(kind) if index == on else pytest.raises(ClusterError, match=f"{on} of 2.*{kind.__name__}")

    with raising(KeyError, on=1):
        trainer(own, *settings, on_log=failing_at(index or None, KeyError())).train()
    with raising(OSError, on=0), loader_failing_at(3 if index == 0 else 99):
        trainer(own, *settings).train()
    with raising(TimeoutError, on=1), trainer(own, *settings, "data.train=null").online() as run:
        run.step(DOCUMENTS[2:3])
        if index == 1:
            raise TimeoutError
        run.save_checkpoint()
    with trainer(own, *settings, "data.train=null", "launch.timeout_seconds=1").online() as run:
        run.step(DOCUMENTS[3:4])
        if index == 1:
            raise TimeoutError("alone")
        time.sleep(600)


def test_a_failure_on_one_of_two_processes_is_saved_by_both_and_never_hangs(unbroken, tmp_path):
    port = free_port()
    commands = ([sys.executable, "-m", "tests.test_failures", str(index), str(port), tmp_path] for index in range(2))
    root = Path(__file__).parents[1]
    processes = [subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        said = processes[1].communicate(timeout=300)[1]
    finally:
        for process in processes:
            process.kill()
            process.communicate()

    assert processes[1].returncode == 1 and "Process 1 of 2 can't go on: alone" in said, said
    assert checkpoints(tmp_path) == ["1", "2", "3"]
    assert_same_steps(logged(tmp_path / "run"), logged(unbroken / "run")[:4])


if __name__ == "__main__":
    as_one_of_two(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
