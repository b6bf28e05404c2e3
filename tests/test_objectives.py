"""Whole runs of DPO, GRPO and a loss of the user's own."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxcp
from jaxcp.commands import verify
from jaxcp.loop import reference
from jaxcp.loop.distributed import joined
from jaxcp.loop.run import open_run
from tests.completions import logprobs_alone, random_groups, random_pairs, save_model_for_trl, trl_trainer
from tests.support import (
    assert_same_steps,
    load_reference_model,
    logged,
    random_documents,
    save_reference_model,
    tiny,
    tiny_config,
    write_jsonl,
)

RECIPE = {"max_steps": 4, "learning_rate": 2e-3, "adam_epsilon": 1e-3, "lr_scheduler_type": "constant"}
METRICS = ["logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected", "rewards/margins"]
HELD_OUT = random_pairs([(12, 3, 5), (4, 6, 2), (30, 2, 2)], seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model_for_trl(tmp_path_factory.mktemp("model"), model_type="mistral", sliding_window=11)


@pytest.fixture
def computed(monkeypatch):
    """The rows whose reference is computed, by split."""
    found, compute = [], reference.with_reference

    def count(run, split, weights, into, missing):
        found.extend((name, len(missing)) for name, each in run.splits.items() if each is split and len(missing))
        return compute(run, split, weights, into, missing)

    monkeypatch.setattr(reference, "with_reference", count)
    return found


def dpo_config(tmp_path, folder):
    config = tiny_config(tmp_path, random_pairs(), seq_len=41, model=folder, **RECIPE)
    config["data"] |= {"packing": False, "eval": write_jsonl(tmp_path / "eval.jsonl", HELD_OUT)}
    return config | {"objective": {"type": "dpo", "beta": 0.5}, "mesh": {"dp": 2, "cp": 2, "tp": 2}}


def sums_alone(folder, records):
    model = load_reference_model(folder)
    return np.array([[x.sum().item() for x in logprobs_alone(model, record)] for record in records])


def test_dpo_on_a_mesh_logs_trls_numbers_and_continues_with_the_same_reference(folder, tmp_path, computed):
    config = dpo_config(tmp_path, folder)
    theirs = trl_trainer(
        "dpo", folder, tmp_path / "trl", random_pairs(), beta=0.5, per_device_train_batch_size=2, **RECIPE
    )
    theirs.train()

    jaxcp.Trainer(config, "train.max_steps=2").train()
    for file in Path(os.environ["JAXCP_CACHE"]).glob("*.reference"):
        file.write_bytes(b"damaged" + file.read_bytes()[7:])
    result = (trainer := jaxcp.Trainer(config)).train()
    predictions = trainer.predict()

    assert computed == [("train", 4), ("eval", 3), ("train", 1), ("eval", 1)]
    for got, want in zip(logged(result.output_dir), theirs.state.log_history[:4], strict=True):
        for key in ("loss", "grad_norm", *METRICS):
            assert got[key] == pytest.approx(want[key], rel=1e-4, abs=5e-5), key
    now, then = sums_alone(result.model_dir, HELD_OUT), sums_alone(folder, HELD_OUT)
    margins = 0.5 * ((now - then) @ [1, -1])
    want = {
        "loss": np.logaddexp(0, -margins).mean(),
        "rewards/margins": margins.mean(),
        "logps/chosen": now[:, 0].mean(),
    }
    for line in (logged(result.output_dir, "eval_loss")[-1], predictions.metrics):
        assert {key: line[f"eval_{key}"] for key in want} == pytest.approx(want, abs=5e-5)
    assert [(line["line"], line["completion"]) for line in predictions] == [(n, c) for n in (1, 2, 3) for c in (0, 1)]
    assert [sum(line["logprobs"]) for line in predictions] == pytest.approx(now.ravel(), rel=1e-5)
    assert result.metrics[-1]["num_input_tokens_seen"] == 2 * (32 + 14 + 12 + 30)  # a prompt of 1 is not shared
    with pytest.raises(jaxcp.UserError, match=r"objective\.type was dpo and is now custom"):
        own = config | {"objective": {}}
        jaxcp.Trainer(own, "train.max_steps=9", loss=lambda labels: jaxcp.Mean(labels.logprobs)).train()


def test_scoring_a_run_against_another_reference_is_said(tmp_path, capsys):
    config = tiny_config(tmp_path, random_pairs(), seq_len=41, max_steps=1) | {"objective": {"type": "dpo"}}
    jaxcp.Trainer(config).train()

    for seed, warns in ((42, False), (1, True)):
        jaxcp.Trainer(config, f"train.seed={seed}").evaluate(HELD_OUT)
        assert ("not comparable" in capsys.readouterr().out) == warns


def test_a_recurrent_model_shares_the_prompt_too(tmp_path, capsys):
    folder = save_reference_model(tmp_path / "model", tiny("nemotron_h", hybrid_override_pattern="M*"))
    config = tiny_config(tmp_path, HELD_OUT, seq_len=128, model=folder) | {"objective": {"type": "custom"}}

    trainer = jaxcp.Trainer(config, "mesh.cp=2", loss=lambda labels: jaxcp.Mean(-labels.logprobs))

    found = [sum(line["logprobs"]) for line in trainer.predict(HELD_OUT)]
    assert found == pytest.approx(sums_alone(folder, HELD_OUT).ravel(), rel=1e-5)
    assert "sharing saves" in capsys.readouterr().out


def test_grpo_verifies_even_where_its_prompts_must_be_shortened(folder, tmp_path, monkeypatch):
    config = tiny_config(tmp_path, random_groups(), seq_len=64, model=folder, gradient_accumulation_steps=2, **RECIPE)
    config["objective"] = {"type": "grpo", "loss_type": "grpo", "beta": 0.2, "temperature": 0.7}
    monkeypatch.setattr(verify, "_fits", lambda engine: engine.config.data.seq_len <= 16)

    verdict = jaxcp.Trainer(config, "mesh.cp=3").verify()

    assert verdict.ok and verdict.seq_len == 16


def test_a_loss_of_the_users_gives_sfts_run_where_it_means_the_same(tmp_path):
    documents = random_documents([32, 5, 20, 7, 2])
    random = np.random.default_rng(0)
    for document in documents:
        document["Scale"] = random.uniform(0.5, 2, len(document["input_ids"])).tolist()
    config = tiny_config(tmp_path, documents, **RECIPE)

    def loss(labels):
        lengths = jaxcp.Mean(labels.sum_over_record(1.0), over="records")
        return {"loss": jaxcp.Mean(-labels["scale"] * labels.logprobs), "length": lengths}

    ours = jaxcp.Trainer(config, "objective.columns=[scale]", "mesh.cp=2", "train.logging_steps=2", loss=loss).train()

    sft = jaxcp.train.train(config, "data.weight_column=scale", "train.logging_steps=2", f"output_dir={tmp_path}/sft")
    assert_same_steps(logged(ours.output_dir), logged(sft.output_dir))
    assert logged(ours.output_dir)[0]["length"] == pytest.approx(((22 + 4 + 14 + 5) / 4 + 1) / 2)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("beta=0.1", "objective.beta is for dpo or grpo"),
        ("objective.type=dpo objective.epsilon=0.1", "objective.epsilon is for grpo"),
        ("objective.type=dpo loss_type=[sigmoid,sft] loss_weights=[1]", "one for each of sigmoid, sft"),
        ("objective.type=dpo objective.loss_type=apo_zero", "not supported"),
        (
            "objective.type=dpo objective.label_smoothing=0.1",
            "objective.label_smoothing is 0.1, which is not supported",
        ),
        ("objective.type=grpo objective.scale_rewards=batch", "for a run that samples"),
        ("objective.type=dpo data.overlong=split", "keeps a record in one row"),
        ("objective.type=dpo train.average_tokens_across_devices=false", "is for sft"),
        ("objective.type=dpo data.eval_fraction=0.5 metric_for_best_model=accuracy", "eval_rewards/accuracies"),
        ("objective.type=custom", "needs a function"),
    ],
)
def test_settings_that_cannot_work_are_named(overrides, words, tmp_path):
    with pytest.raises(jaxcp.UserError, match=words):
        jaxcp.train.train(tiny_config(tmp_path, random_pairs()), *overrides.split())


def test_grpo_cannot_choose_its_best_model_by_a_loss_that_never_changes(tmp_path):
    config = tiny_config(tmp_path, random_groups(), seq_len=64, load_best_model_at_end=True, eval_steps=1)
    with pytest.raises(jaxcp.UserError, match=r"records of data\.eval have no logprobs"):
        jaxcp.Trainer(config, "objective.type=grpo", eval_dataset=random_groups(1)).train()


def test_the_reference_is_cached_apart_for_each_precision_of_the_frozen_weights(folder, tmp_path):
    def path(*overrides):
        config = jaxcp.Trainer(dpo_config(tmp_path, folder), *overrides)._config()
        with joined(config) as dist:
            run = open_run(config, dist.mesh(config.mesh), dist, ("train",))
            run = replace(run, adapter=run.pretrained)  # any files stand in for an adapter to start from
            return reference._file(run, run.splits["train"]).path

    assert path("model.lora.frozen_dtype=float32") != path("model.lora.frozen_dtype=bfloat16")


def test_inspect_shows_a_record_with_its_completions(tmp_path, capsys):
    group = {"prompt_ids": [1, 2], "completion_ids": [[3, 4, 5], [6]], "advantages": [1, -2]}
    group["completion_mask"] = [[1, 0, 1], [1]]

    jaxcp.inspect.inspect(tiny_config(tmp_path, [group]), "objective.type=grpo")

    shown = "prompt: 1 2\ncompletion 0, advantages 1: ⟦3⟧4⟦5⟧\ncompletion 1, advantages -2: ⟦6⟧\n"
    assert capsys.readouterr().out.endswith(shown)
