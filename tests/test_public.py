"""Every name in docs/python.md, used as the page shows it. Later releases must keep these working."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxcp
from tests.support import random_documents, tiny_config, write_jsonl

EVENTS = ["on_train_begin", "on_step_end", "on_log", "on_evaluate", "on_save", "on_train_end"]
STATE = ["global_step", "max_steps", "epoch", "num_input_tokens_seen", "log_history", "is_world_process_zero"]
STATE += ["best_metric", "best_global_step"]


class Listener(jaxcp.Callback):
    def __init__(self):
        self.heard = {}

    def __getattribute__(self, name):
        if name not in EVENTS:
            return super().__getattribute__(name)

        def hear(args, state, control, **more):
            self.heard[name] = [args.max_steps, *(getattr(state, field) for field in STATE)], sorted(more)
            control.should_evaluate = control.should_save = control.should_training_stop = False

        return hear


@pytest.fixture
def config(tmp_path):
    config = tiny_config(tmp_path, random_documents([32, 5, 30]), max_steps=2)
    config["data"]["eval"] = write_jsonl(tmp_path / "eval.jsonl", random_documents([9, 4], seed=1))
    return config


def test_the_commands_are_there_after_a_bare_import():
    names = "jaxcp.train.train, jaxcp.predict.predict, jaxcp.verify.verify, jaxcp.inspect.inspect, jaxcp.plan.plan"
    subprocess.run([sys.executable, "-c", f"import jaxcp; {names}, jaxcp.export.export"], check=True)


def test_the_trainer_and_its_callbacks(config):
    listener, rows = Listener(), random_documents([9, 4], seed=1)
    trainer = jaxcp.Trainer(config, "mesh.cp=1", train_dataset=rows, eval_dataset=rows, callbacks=[listener])

    result = trainer.train(resume_from_checkpoint=None)
    predictions, verdict = trainer.predict(test_dataset=rows), trainer.verify(steps=1)
    trainer.inspect(documents=1)

    assert result.model_dir == result.output_dir / "model" and result.metrics[-1]["train_loss"] == result.train_loss
    assert trainer.evaluate(eval_dataset=rows)["eval_loss"] == predictions.metrics["eval_loss"] == result.eval_loss
    assert len(list(predictions)) == len(predictions.path.read_text().splitlines()) == 2
    first = verdict.differences[0]
    assert (verdict.ok, verdict.layers, verdict.seq_len, first.what) == (True, 2, 32, "loss of step 1")
    assert first.ok and first.error <= first.tolerance and first.on_mesh == pytest.approx(first.on_one_device)
    assert trainer.draw_batch(step=1).axes
    assert sorted(listener.heard) == sorted(EVENTS)
    assert listener.heard["on_train_end"] == ([2, 2, 2, 2.0, 26, result.metrics, True, None, None], [])
    assert (listener.heard["on_log"][1], listener.heard["on_evaluate"][1]) == (["logs"], ["metrics"])


def test_the_commands_as_functions(config, tmp_path):
    result = jaxcp.train.train(config)
    jaxcp.inspect.inspect(config, documents=1)

    assert jaxcp.predict.predict(config).metrics["eval_loss"] == result.eval_loss
    assert jaxcp.verify.verify(config, steps=1).ok
    assert jaxcp.plan.plan(config, gpu=None, gpus=None, host_gb=None, quiet=True).fits
    out = jaxcp.export.export(result.output_dir, tmp_path / "out", dtype="auto", merge=False, base=None)
    assert (out / "model.safetensors").exists()
    with pytest.raises(jaxcp.UserError, match="finished run"):
        jaxcp.train.train(config)
    with pytest.raises(jaxcp.NonFiniteError):
        jaxcp.train.train(config, "train.max_steps=9", "train.learning_rate=1e18")


def test_an_online_run_with_a_loss_of_the_users(config):
    def loss(labels: jaxcp.Labels):
        return jaxcp.Mean(-labels.mean_over_completion(labels.logprobs), over="completions", completion=None)

    del config["data"]["train"], config["data"]["eval"]
    with jaxcp.Trainer(config, loss=loss).online(resume_from_checkpoint=None) as run:
        (logprobs,), *_ = run.logprobs(records=(records := random_documents([9])))
        assert run.step(records=records)["loss"] == pytest.approx(-logprobs.mean(), rel=1e-5)
        run.close()

    assert run.finished and run.global_step == 1 and run.result.model_dir.is_dir()


def test_ring_attention_takes_rows_in_either_order():
    mesh, x = jaxcp.make_mesh(dp=1, cp=2, tp=1), jax.random.normal(jax.random.key(0), (1, 9, 2, 8))
    cp = jaxcp.make_context(mesh, 9, style="hybrid", ulysses=2, attention="auto", head_dim=8, dtype=np.float32)
    options = {"segment_ids": np.ones((1, 9), int), "window": 3, "scale": 0.5}

    want = jaxcp.ring_attention(x, x, x, cp, **options)

    assert isinstance(cp, jaxcp.CPContext)
    got = jaxcp.ring_attention(*[cp.shard(x, fill=0)] * 3, cp, **options, sharded=True)
    np.testing.assert_allclose(cp.unshard(got), want, atol=1e-6)
