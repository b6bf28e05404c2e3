"""Stopping and continuing in one process, and what can go wrong in between."""

import json
import resource
import shutil
import signal
from contextlib import chdir

import numpy as np
import pytest
import tensorstore
from safetensors.numpy import load_file, save_file

from jaxcp import UserError
from jaxcp.export import export
from jaxcp.loop.metrics import Metrics
from jaxcp.train import main, train
from tests.support import (
    TINY,
    assert_same_steps,
    load_reference_model,
    logged,
    random_documents,
    reference_loss,
    save_reference_model,
    write_jsonl,
)

DOCUMENTS = random_documents([32, 5, 30, 17, 2, 28, 9])
HELD_OUT = random_documents([30, 4, 17], seed=1)
CONFIG = {
    "output_dir": "run",
    "model": {"path": "source"},
    "data": {"train": "train.jsonl", "eval": "eval.jsonl", "seq_len": 32, "packing": False},
    "train": {"per_device_train_batch_size": 2, "max_steps": 10, "learning_rate": 1e-2, "logging_steps": 2},
}
CONFIG["train"] |= {"save_steps": 3, "eval_steps": 4}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    save_reference_model(folder / "source", TINY, "bfloat16")
    write_jsonl(folder / "train.jsonl", DOCUMENTS)
    write_jsonl(folder / "eval.jsonl", HELD_OUT)
    (folder / "run.yaml").write_text(json.dumps(CONFIG))
    with chdir(folder):
        train(CONFIG)
    return folder


@pytest.fixture
def run(finished, tmp_path, monkeypatch):
    """A copy of the finished run, in the working directory."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))
    return tmp_path / "copy/run"


@pytest.fixture
def killed(run):
    """As SIGKILL would leave it while it writes its last checkpoint and a line."""
    shutil.rmtree(run / "model")
    (run / "checkpoint-10").rename(run / "checkpoint-10.partial")
    (run / "run.json").write_text('{"format": 1, "finished": false}')
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-40])
    return run


def assert_as_unbroken(run, finished):
    assert_same_steps(logged(run), logged(finished / "run"))
    for key in ("eval_loss", "train_loss"):
        got, want = ([(line["step"], line[key]) for line in logged(path, key)] for path in (run, finished / "run"))
        np.testing.assert_allclose(got, want, rtol=5e-5)


def checkpoints(run):
    return {path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*")}


def flip_a_byte(checkpoint):
    """Through the store, since its files also hold superseded parts that nothing reads."""
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{checkpoint.absolute()}/state/"}).result()
    key = max((key for key in store.list().result() if key.startswith(b"weights.")), key=lambda key: len(store[key]))
    content = bytearray(store[key])
    content[len(content) // 2] ^= 1
    store[key] = bytes(content)


def test_signals_mid_epoch_and_at_an_evaluation_lose_nothing_on_any_mesh(run, finished, monkeypatch):
    count_step, signals = Metrics.count_step, {3: signal.SIGTERM, 4: signal.SIGINT}

    def count_and_signal(metrics, *work):
        count_step(metrics, *work)
        if metrics.step in signals:
            signal.raise_signal(signals[metrics.step])

    monkeypatch.setattr(Metrics, "count_step", count_and_signal)
    shutil.rmtree(run)

    assert main(["run.yaml"]) == 143
    with pytest.raises(KeyboardInterrupt):  # weights are padded, and the size for each device would double the batch
        train(CONFIG, "mesh={dp: 2, cp: 2, tp: 2, fsdp: true}", "model.config.use_cache=false")
    kept = (run / "metrics.jsonl").read_bytes()
    train(CONFIG, "train.save_total_limit=2")

    assert (run / "metrics.jsonl").read_bytes().startswith(kept)
    assert_as_unbroken(run, finished)
    assert checkpoints(run) == {"9", "10"}
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_damaged_checkpoints_are_reported_and_kept_and_the_one_before_is_used(killed, finished, capsys):
    flip_a_byte(killed / "checkpoint-9")
    manifest = killed / "checkpoint-6/checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"step": 6', '"step": 7'))

    train(CONFIG)

    said = capsys.readouterr().out
    assert "checkpoint-9 is damaged" in said and "checkpoint-6 is damaged" in said and "from run/checkpoint-3" in said
    assert checkpoints(killed) == {"3", "6", "9", "10", "6.damaged", "9.damaged"}
    assert_as_unbroken(killed, finished)


def test_with_no_whole_checkpoint_nothing_is_replaced(killed):
    shutil.rmtree(killed / "checkpoint-9/state/ocdbt.process_0")
    (killed / "checkpoint-6/metrics.jsonl").write_text("")
    shutil.rmtree(killed / "checkpoint-3/state")
    before = (killed / "metrics.jsonl").read_bytes()

    with pytest.raises(UserError, match=r"checkpoint-3 is damaged.*no other"):
        train(CONFIG)
    assert (killed / "metrics.jsonl").read_bytes() == before


def test_a_disk_that_takes_no_more_costs_no_earlier_checkpoint_and_not_the_trained_model(killed, finished, capsys):
    limits, half = resource.getrlimit(resource.RLIMIT_FSIZE), "model.save_dtype=float16"
    train(CONFIG, "output_dir=elsewhere", "train.resume_from_checkpoint=run/checkpoint-9", half)
    shutil.rmtree(killed / "checkpoint-9")
    resource.setrlimit(resource.RLIMIT_FSIZE, (32_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Can't write run/checkpoint-9: File too large.*checkpoint-6 is complete"):
            train(CONFIG, "train.save_total_limit=1")
        train(CONFIG, "train.save_steps=100", half)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert checkpoints(killed) == {"3", "6"} and (killed / "model").exists()
    assert "Can't write run/checkpoint-10" in capsys.readouterr().out
    assert_as_unbroken(killed.with_name("elsewhere"), finished)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("train.per_device_train_batch_size=4", "train.global_batch_size was 2 and is now 4"),
        ("data.seq_len=33 train.seed=1", "data.seq_len was 32 and is now 33; train.seed was 42"),
        ("data.train=eval.jsonl", "data.train .* gives other tokens"),
        ("model.config.rms_norm_eps=0.1", "the model's rms_norm_eps was 1e-06 and is now 0.1"),
        ("model.path=other", "model.path .* has other weights"),
        ("train.max_steps=8", "at step 9"),
        ("train.resume_from_checkpoint=false", "overwrite_output_dir"),
        ("train.resume_from_checkpoint=source", "set model.path"),
        ("train.resume_from_checkpoint=true output_dir=new", "has no checkpoint"),
    ],
)
def test_another_run_is_not_continued(killed, overrides, words):
    weights = shutil.copytree("source", killed.with_name("other")) / "model.safetensors"
    save_file(load_file(weights) | {"model.norm.weight": np.ones(24, np.float32)}, weights)

    with pytest.raises(UserError, match=words):
        train(CONFIG, *overrides.split())


def test_more_steps_extend_a_finished_run_whose_files_have_moved(run):
    *kept, _ = (run / "metrics.jsonl").read_text().splitlines()
    with pytest.raises(UserError, match=r"finished run.*max_steps"):
        train(CONFIG)
    run.with_name("source").rename("moved")
    run.with_name("rows.json").write_text(json.dumps(DOCUMENTS, indent=1))

    train(CONFIG, "train.max_steps=20", "model.path=moved", "data.train=rows.json")

    assert (run / "metrics.jsonl").read_text().splitlines()[: len(kept)] == kept
    assert [line["step"] for line in logged(run)] == list(range(2, 21, 2))
    assert logged(run)[5]["learning_rate"] == pytest.approx(1e-2 * (1 - 11 / 20))
    assert len(logged(run, "train_loss")) == 1


def test_going_back_to_a_named_checkpoint_happens_once_and_keeps_the_later_ones(run, finished):
    train(CONFIG, "train.resume_from_checkpoint=run/checkpoint-6")

    assert_as_unbroken(run, finished)
    assert checkpoints(run) == {"3", "6", "9", "10", "9.abandoned", "10.abandoned"}
    assert (run / "model.abandoned/model.safetensors").exists()
    with pytest.raises(UserError, match="finished run"):
        train(CONFIG, "train.resume_from_checkpoint=run/checkpoint-6")


def test_an_export_is_the_saved_model_and_needs_no_source(run, tmp_path):
    shutil.rmtree("source")

    export("run", "same")
    shutil.rmtree(run / "checkpoint-10")
    export("run", "from-model")

    for name in ("same", "from-model"):
        files = [
            {file.name: file.read_bytes() for file in path.iterdir()} for path in (run.with_name(name), run / "model")
        ]
        assert files[0] == files[1]
    want = logged(run, "eval_loss")[-1]["eval_loss"]
    assert json.loads((run / "model/config.json").read_text())["dtype"] == "float32"  # the source is bfloat16
    assert reference_loss(load_reference_model("same"), HELD_OUT).item() == pytest.approx(want, rel=1e-5)
    for arguments, words in ((("run", "same"), "already exists"), ((tmp_path, "new"), "no checkpoint")):
        with pytest.raises(UserError, match=words):
            export(*arguments)


def test_an_export_passes_over_a_damaged_checkpoint_but_not_one_of_a_later_format(killed, capsys):
    shutil.rmtree(killed / "checkpoint-9/state/ocdbt.process_0")
    export("run", "out")
    assert "checkpoint-9 is damaged" in (said := capsys.readouterr().out) and "checkpoint-6 to out" in said

    (killed / "checkpoint-9/checkpoint.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        export("run", "later")
