"""Runs, models and data in a bucket, on a real S3 server."""

import json
import os
import shutil
import signal
import uuid

import numpy as np
import pytest
from safetensors.numpy import load, load_file

import jaxcp
from jaxcp import UserError
from jaxcp.checkpoints.buckets import commits, lease, mirror
from jaxcp.export import export
from jaxcp.predict import predict
from jaxcp.runtime.buckets.clients import clients
from jaxcp.train import train
from tests.s3_server import KEY, SECRET, s3_server
from tests.support import assert_same_steps, logged, random_documents, tiny_config, write_jsonl

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS, which conda-forge has")
RECIPE = {"max_steps": 4, "learning_rate": 1e-2, "save_steps": 3, "save_total_limit": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as (process, environment), pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in (environment | {"TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS": "2"}).items():
            patch.setenv(name, value)  # TensorStore reads its own only once
        clients("s3://").files.mkdir("runs")
        clients("s3://").files.pipe_file("runs/first", b"This waits until the server has storage." * 99)
        yield process


@pytest.fixture
def s3(server):
    return clients("s3://").files


@pytest.fixture
def root(server):
    return f"s3://runs/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def config(tmp_path, root):
    return tiny_config(tmp_path, random_documents([20] * 8), **RECIPE) | {"output_dir": f"{root}/run"}


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    return train(tiny_config(tmp_path_factory.mktemp("disk"), random_documents([20] * 8), **RECIPE))


def steps_in(s3, run):
    return [line for line in map(json.loads, s3.cat_file(f"{run}/metrics.jsonl").splitlines()) if "loss" in line]


def folders(s3, run):
    return {name.removeprefix(run[len("s3://") :]).split("/")[1] for name in s3.find(run)}


class After(jaxcp.Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.act()


def test_a_run_lives_in_the_bucket_and_export_and_predict_read_it_there(config, s3, root, on_disk, tmp_path, capsys):
    run, held_out = config["output_dir"], write_jsonl(tmp_path / "eval.jsonl", random_documents([9, 12], seed=1))
    s3.put_file(str(config["data"]["train"]), f"{root}/data/train.jsonl")
    s3.put_file(str(held_out), f"{root}/data/eval.jsonl")
    config["data"]["train"] = f"{root}/data/tr*.jsonl"

    result = train(config, "mesh.cp=2", "mesh.fsdp=true", "train.save_total_limit=1")

    assert (result.output_dir, result.model_dir) == (run, f"{run}/model")
    files = {"run.json", "config.yaml", "metrics.jsonl", "plot.png"}
    assert folders(s3, run) == files | {"checkpoint-4", "model"}
    assert_same_steps(steps_in(s3, run), logged(on_disk.output_dir))
    assert export(f"{run}/checkpoint-4", f"{root}/exported") == f"{root}/exported"
    s3.get(f"{run}/", f"{tmp_path}/copied", recursive=True)
    for got in (
        load(s3.cat_file(f"{root}/exported/model.safetensors")),
        load(s3.cat_file(f"{run}/model/model.safetensors")),
        load_file(export(tmp_path / "copied", tmp_path / "out") / "model.safetensors"),
    ):
        for name, want in load_file(on_disk.model_dir / "model.safetensors").items():
            np.testing.assert_allclose(got[name], want, atol=1e-4)
    scored = predict(config, f"data.eval={root}/data/eval.jsonl")
    lines = list(map(json.loads, s3.cat_file(scored.path).splitlines()))
    assert lines == list(scored) and lines[0]["file"] == f"{root}/data/eval.jsonl"
    started = predict(config, f"model.path={run}/model", f"output_dir={tmp_path}/p", f"data.eval={held_out}")
    assert started.metrics["eval_loss"] == pytest.approx(scored.metrics["eval_loss"])
    said = capsys.readouterr().out
    assert f"{run}/checkpoint-4" in said and "jaxcp-buckets" not in said
    assert not any(x.encode() in content for content in s3.cat(s3.find(root)).values() for x in (KEY, SECRET))
    with pytest.raises(UserError, match=f"{run} already holds a finished run"):
        train(config)
    with pytest.raises(UserError, match=f"reads {run}/model, and would replace it"):
        train(config, f"model.path={run}/model", "train.overwrite_output_dir=true")


@pytest.mark.parametrize("harm", ["uncommitted", "damaged"])
def test_a_run_copied_from_a_disk_continues_from_its_last_whole_checkpoint(harm, config, s3, on_disk):
    run = config["output_dir"]
    s3.put(f"{on_disk.output_dir}/", run, recursive=True)
    s3.pipe_file(f"{run}/run.json", b'{"format": 1, "finished": false}')
    s3.pipe({f"{run}/model/notes.txt": b"mine", f"{run}/model/config.json": b'{"edited": true}'})
    s3.rm(f"{run}/checkpoint-4/" + ("" if harm == "uncommitted" else "state/manifest.ocdbt"), recursive=True)
    s3.pipe_file(f"{run}/checkpoint-9/state/0123456789ab/weights/c/0", b"of a save that was killed")

    train(config)

    assert_same_steps(steps_in(s3, run), logged(on_disk.output_dir))
    assert ("checkpoint-4.damaged" in folders(s3, run)) == (harm == "damaged")
    assert folders(s3, run).isdisjoint({"checkpoint-9", ".jaxcp-new-model"})
    assert s3.cat_file(f"{run}/model/config.json.previous") == b'{"edited": true}'
    assert s3.cat_file(f"{run}/model/config.json") == (on_disk.model_dir / "config.json").read_bytes()
    assert s3.cat_file(f"{run}/model/notes.txt") == b"mine"


def test_a_server_that_falls_silent_ends_the_run_and_loses_no_whole_checkpoint(config, s3, server):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=r"-3: .*checkpoint-2 is complete"):
        patch.setenv("JAXCP_BUCKET_TIMEOUT", "1")
        try:
            with jaxcp.Trainer(config, "data.train=null", "train.save_steps=9").online() as run:
                for step, pair in enumerate(np.reshape(random_documents([20] * 8), (4, 2)), 1):
                    run.step(list(pair))
                    if step == 3:
                        server.send_signal(signal.SIGSTOP)
                    if step > 1:
                        run.save_checkpoint()
        finally:
            server.send_signal(signal.SIGCONT)

    out = export(config["output_dir"], f"{config['output_dir']}-out")
    assert s3.exists(f"{out}/model.safetensors")


def test_an_upload_to_a_silent_server_ends(root, server, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCP_BUCKET_TIMEOUT", "1")
    (tmp_path / "file").write_bytes(b"x")
    server.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(UserError, match=f"Can't use {root}/file"):
            commits.send(mirror.own(f"{root}/file"), tmp_path / "file")
    finally:
        server.send_signal(signal.SIGCONT)


def test_an_upload_that_fails_leaves_the_earlier_model_and_an_export_can_be_repeated(config, s3, on_disk, monkeypatch):
    run, put = config["output_dir"], s3._put_file
    s3.put(f"{on_disk.output_dir}/", run, recursive=True)
    before = s3.cat(s3.find(f"{run}/model"))

    async def failing(file, address):
        if address.endswith(("new-model/config.json", "out/config.json")):
            raise OSError("Gone")
        await put(file, address)

    with monkeypatch.context() as patch:
        patch.setattr(s3, "_put_file", failing)
        for command in (lambda: train(config, "train.max_steps=5"), lambda: export(run, f"{run}/out")):
            with pytest.raises(UserError, match="Gone"):
                command()

    assert s3.cat(s3.find(f"{run}/model")) == before
    assert folders(s3, export(run, f"{run}/out")) >= {"config.json", "model.safetensors"}
    with pytest.raises(UserError, match="not an empty folder"):
        export(run, f"{run}/out")


def test_another_programs_checkpoint_is_left_alone(config, s3):
    s3.pipe_file(theirs := f"{config['output_dir']}/checkpoint-100/state/weights.bin", b"theirs")

    with pytest.raises(UserError, match="checkpoint-100"):
        train(config)

    assert s3.cat_file(theirs) == b"theirs"


def test_a_run_starts_from_a_checkpoint_below_its_own_folder(config, s3, on_disk):
    run = config["output_dir"]
    s3.put(f"{on_disk.output_dir}/checkpoint-3/", f"{run}/first/checkpoint-3", recursive=True)

    train(config, f"train.resume_from_checkpoint={run}/first/checkpoint-3", "train.save_strategy=no")

    assert_same_steps(steps_in(s3, run), logged(on_disk.output_dir))


def test_a_second_run_is_refused_and_one_that_was_taken_over_changes_nothing_more(config, s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEWED_SECONDS", 0.2)
    run, seen = config["output_dir"], {}

    def second_run():
        with pytest.raises(UserError, match=f"Another run is writing to output_dir {run}"):
            train(config)
        s3.pipe_file(f"{run}/run.lock", b'{"holder": "another"}')
        seen["then"] = s3.find(run)

    with pytest.raises(UserError, match="taken over"):
        jaxcp.Trainer(config, callbacks=[After(2, second_run)]).train()

    assert s3.find(run) == seen["then"] and s3.cat_file(f"{run}/run.lock") == b'{"holder": "another"}'
    monkeypatch.setattr(lease, "EXPIRES_SECONDS", 0.5)
    assert train(config, "train.save_strategy=no").metrics[-1]["step"] == 4


def test_of_two_that_find_the_lease_free_one_gets_it(root):
    first, second = (lease.Lease(root, name, lambda _: False) for name in "ab")
    assert first.is_free() and second.is_free()

    assert first.take() and not second._write(second._expired)

    first.release()


def test_data_is_what_the_bucket_has_now(config, s3, root):
    def documents(name=""):
        return len(list(predict(config | {"data": config["data"] | {"eval": f"{root}/data/{name}"}})))

    for name in "ab":
        s3.pipe_file(f"{root}/data/{name}.jsonl", b'{"input_ids": [1, 2, 3, 4, 5, 6, 7, 8, 9]}\n')
    assert documents() == 2
    s3.rm(f"{root}/data/a.jsonl")
    s3.pipe_file(f"{root}/data/b.jsonl", b'{"input_ids": [1,2]}\n{"input_ids": [1, 2]}\n')
    s3.pipe_file(f"{root}/data/more/c[1].jsonl", b'{"input_ids": [1, 2]}\n')
    assert [documents(name) for name in ("", "**.jsonl", "more/c[1].jsonl")] == [3, 2, 1]


@pytest.mark.parametrize(
    ("settings", "override", "words"),
    [
        ({}, "output_dir=s3://absent/run", "bucket s3://absent does not exist"),
        ({}, "data.train=s3://runs/absent.jsonl", "data.train names 's3://runs/absent.jsonl', but the bucket has no"),
        ({}, f"output_dir=s3://{KEY}:{SECRET}@runs/run", "credentials or options"),
        ({}, f"model.path=s3://runs/model?X-Amz-Signature={SECRET}", "credentials or options"),
        ({}, "output_dir=s3://runs/../run", "no empty part"),
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "mesh.cp=1", "credentials. Check AWS_"),
        ({"AWS_SECRET_ACCESS_KEY": SECRET * 2}, "mesh.cp=1", "Check AWS_"),
    ],
    ids=["bucket", "file", "password", "signature", "dots", "no credentials", "wrong credentials"],
)
def test_mistakes_are_named_and_credentials_are_not(settings, override, words, config, s3, root, monkeypatch, capfd):
    for name, value in settings.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)

    with pytest.raises(UserError, match=words) as error:
        train(config, override)

    assert not any(secret in f"{error.value} {capfd.readouterr()}" for secret in (KEY, SECRET))
    assert not s3.find(root)
