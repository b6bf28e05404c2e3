"""A run's files last, and the right weights are taken from them, whatever has happened to the folder."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import filelock
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxcp
from jaxcp import NonFiniteError, UserError
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.checkpoints.manifest import read_manifest
from jaxcp.checkpoints.tensors import StoredTensors
from jaxcp.engine.optimizer import TrainState
from jaxcp.export import export
from jaxcp.models import stacks
from jaxcp.models.weights import gathered_tensors, trainable
from jaxcp.predict import predict
from jaxcp.train import main, train
from tests.support import TINY, engine_for, logged, random_documents, save_reference_model, write_jsonl

CONFIG = {
    "output_dir": "run",
    "model": {"path": "source"},
    "data": {"train": "rows.jsonl", "eval": "rows.jsonl", "seq_len": 32},
    "train": {"global_batch_size": 2, "max_steps": 3, "learning_rate": 1e-2, "save_steps": 2},
}
LORA = ("output_dir=lora", "model.lora.r=2")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    save_reference_model(folder / "source", TINY)
    write_jsonl(folder / "rows.jsonl", random_documents([32, 5, 26]))
    (folder / "run.yaml").write_text(json.dumps(CONFIG))
    with chdir(folder):
        train(CONFIG)
        train(CONFIG, *LORA)
    return folder


@pytest.fixture(autouse=True)
def run(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))
    return Path("run")


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def eval_loss(run):
    return pytest.approx(logged(Path(run), "eval_loss")[-1]["eval_loss"], rel=1e-5)


def change_weights(folder):
    weights = Path(folder, "model.safetensors")
    save_file(load_file(weights) | {"model.norm.weight": np.ones(24, np.float32)}, weights)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("az://bucket/run", "an address"),
        (Path("hdfs://bucket"), "an address"),
        ("x" * 300, "too long"),
        ("x/" * 2000, "too long"),
        ("a\0b", "null"),
    ],
    ids=["address", "address as a Path", "long name", "long path", "null"],
)
def test_a_place_that_cannot_be_a_folder_is_refused_at_the_start(name, words):
    before = set(os.listdir())
    for command in (train, predict):
        with pytest.raises(UserError, match=f"output_dir.*{words}"):
            command(CONFIG | {"output_dir": name})
    with pytest.raises(UserError, match=f"OUT_DIR.*{words}"):
        export("run", name)
    assert set(os.listdir()) == before


@pytest.mark.parametrize("folder", ["run", "run/checkpoint-3", "source"])
def test_an_unreadable_folder_is_a_message(folder, capsys):
    os.chmod(folder, 0)
    try:
        if os.access(folder, os.R_OK):
            pytest.skip("permissions don't bind this user")
        assert main(["run.yaml", "train.max_steps=4"]) == 2
        with pytest.raises(UserError, match=r"[Pp]ermission"):
            predict(CONFIG)
    finally:
        os.chmod(folder, 0o755)
    assert folder in capsys.readouterr().err


@pytest.mark.parametrize("last_checkpoint", ["complete", "damaged"])
def test_an_extension_keeps_the_model_until_the_next_is_complete_and_then_the_users_files(run, last_checkpoint):
    if last_checkpoint == "damaged":
        (run / "checkpoint-3/checkpoint.json").write_text("")
    shutil.copytree(run / "model", run / "model.previous")
    (run / "model/README.md").write_text("mine")
    (run / "model/generation_config.json").write_text("{}")
    (run / "model/onnx").mkdir()
    (run / "model/onnx/model.safetensors").write_text("mine too")
    before = files(run / "model")

    with pytest.raises(NonFiniteError):
        train(CONFIG, "train.max_steps=9", "train.learning_rate=1e18", "train.save_steps=99")
    assert files(run / "model") == before

    train(CONFIG, "train.max_steps=5")
    after = files(run / "model")
    assert after.pop("generation_config.json.previous") == b"{}"
    differing = {name for name in before | after if before.get(name) != after.get(name)}
    assert differing == {"model.safetensors", "generation_config.json"}
    assert sorted(path.name for path in run.glob("*model*")) == ["model", "model.previous"]


@pytest.mark.parametrize("new_one_came", [False, True])
def test_a_kill_while_the_model_is_replaced_loses_neither_model_nor_files(run, new_one_came):
    (run / "model/README.md").write_text("mine")
    want = files(run / "model")
    (run / "model").rename(run / ".jaxcp-old-model")
    if new_one_came:
        shutil.copytree(run / ".jaxcp-old-model", run / "model", ignore=shutil.ignore_patterns("README.md"))

    RunFolder(run).finish_replacing_model()

    assert files(run / "model") == want and not (run / ".jaxcp-old-model").exists()


@pytest.mark.parametrize("kept", ["checkpoint-3", "model"])
def test_predict_takes_the_trained_weights_after_the_base_has_moved_and_with_other_settings(run, kept, capsys):
    if kept == "model":
        shutil.rmtree(run / "checkpoint-3")
    os.rename("source", "moved")

    found = predict(CONFIG, "model.path=moved", "model.config.max_position_embeddings=9999")

    assert found.metrics["eval_loss"] == eval_loss(run)
    assert f"weights    run/{kept}" in capsys.readouterr().out


def test_predict_says_so_when_the_config_names_another_model(capsys):
    change_weights(shutil.copytree("source", "other"))

    predict(CONFIG, "model.path=other")

    said = capsys.readouterr().out
    assert "started from other weights" in said and "weights    other" in said


@pytest.mark.parametrize("kept", ["checkpoint-3", "model"])
def test_an_adapter_is_never_put_on_other_base_weights(kept):
    if kept == "model":
        shutil.rmtree("lora/checkpoint-3")
    assert predict(CONFIG, *LORA).metrics["eval_loss"] == eval_loss("lora")
    change_weights("source")

    with pytest.raises(UserError, match="trained on other weights"):
        predict(CONFIG, *LORA)
    with pytest.raises(UserError, match="other weights than the adapter"):
        export("lora", "merged", merge=True, base="source")


@pytest.mark.parametrize("checkpoints", ["kept", "deleted"])
def test_a_run_whose_marker_has_no_digest_is_told_from_others_too(run, checkpoints, capsys):
    (run / "run.json").write_text('{"format": 1, "finished": true}')
    for path in run.glob("checkpoint-3" if checkpoints == "kept" else "checkpoint-*"):
        shutil.rmtree(path)
    change_weights(shutil.copytree("source", "other"))

    predict(CONFIG, "model.path=other")
    assert "weights    other" in capsys.readouterr().out
    os.rename("source", "moved")
    assert predict(CONFIG, "model.path=moved").metrics["eval_loss"] == eval_loss(run)
    assert ("no record of its base" in capsys.readouterr().out) == (checkpoints == "deleted")


def test_evaluate_says_which_weights_it_took_even_where_it_passes_a_run_over(capsys):
    jaxcp.Trainer(CONFIG, "train.overwrite_output_dir=true").evaluate()
    assert "weights    source" in capsys.readouterr().out


def test_a_second_predict_in_one_folder_is_refused_and_leaves_the_first_alone(run):
    (run / "predictions.partial").write_text("the first one's")
    with filelock.FileLock(run / "predictions.lock"), pytest.raises(UserError, match="Another command is writing"):
        predict(CONFIG)
    assert (run / "predictions.partial").read_text() == "the first one's"


@pytest.mark.parametrize("lost", ["checkpoint.json", "state/manifest.ocdbt"])
def test_a_complete_model_stands_in_for_a_damaged_last_checkpoint(run, lost, capsys):
    (run / "checkpoint-3" / lost).write_text("damaged")
    (run / "config.yaml").write_text("")

    assert predict(CONFIG).metrics["eval_loss"] == eval_loss(run)
    assert files(export(run, "out")) == files(run / "model")
    assert capsys.readouterr().out.count("checkpoint-3 is damaged") == 2


@pytest.mark.parametrize("moment", ["writing", "moving"])
@pytest.mark.parametrize("existed", [False, True])
def test_an_export_that_was_killed_can_be_tried_again(run, existed, moment):
    out = Path("out")
    scratch = out / ".jaxcp-export" if existed else Path(".out.jaxcp-export")
    (scratch / "model.partial").mkdir(parents=True)
    (scratch / "model.partial/0.partial").write_text("half")
    if existed and moment == "moving":
        (scratch / "moved").write_text("model-00001-of-00002.safetensors\nconfig.json")
        (out / "model-00001-of-00002.safetensors").write_text("of the first try")

    assert files(export(run, out)) == files(run / "model") and not scratch.exists()


def test_a_checkpoint_is_read_by_tensor_name_whatever_the_grouping_of_layers(run, monkeypatch):
    monkeypatch.setattr(stacks, "find_runs", lambda kinds: [[range(n, n + 1)] for n in range(len(kinds))])
    model = engine_for("mesh.cp=2 mesh.tp=2 mesh.fsdp=true").abstract_model
    stored = StoredTensors(run / "checkpoint-3", read_manifest(run / "checkpoint-3"))

    state = stored.onto_mesh(TrainState(model, ()))

    stored.verify(stored.checksums(state))
    assert len(model.layers) == 2
    np.testing.assert_equal(dict(gathered_tensors(trainable(state.model))), load_file(run / "model/model.safetensors"))


@pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"intermediate_size": 38}])
def test_a_checkpoint_is_never_padded_or_cut_to_fit(run, change):
    stored = StoredTensors(run / "checkpoint-3", read_manifest(run / "checkpoint-3"))
    with pytest.raises(UserError, match="does not fit this model"):
        stored.onto_mesh(TrainState(engine_for(model={"config": TINY | change}).abstract_model, ()))
