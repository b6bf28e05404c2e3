"""Whole runs, as users start them."""

import json
import logging
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxcp.config.load import load_config
from jaxcp.train import main, train
from tests.support import (
    TINY,
    load_reference_model,
    random_documents,
    reference_loss,
    run_trainer,
    save_reference_model,
    tiny_config,
    write_jsonl,
)

RECIPE = {
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 3e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "weight_decay": 0.3,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-6,
    "logging_steps": 1,
}


def test_a_run_logs_trainers_numbers_compiles_once_and_saves_trainers_model(tmp_path, caplog):
    folder = save_reference_model(tmp_path / "source", TINY | {"attention_bias": True})
    documents = random_documents([48, 5, 30, 17, 2, 44, 9, 21, 33])  # an epoch's last step has one row
    held_out = random_documents([40, 3, 48, 11, 25, 7, 19], seed=1)
    config = tiny_config(
        tmp_path, documents, 48, folder, global_batch_size=None, per_device_train_batch_size=1, **RECIPE
    )
    config["data"] |= {"packing": False, "eval": write_jsonl(tmp_path / "eval.jsonl", held_out)}

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        result = train(
            config, "mesh={dp: 2, cp: 2, tp: 2, fsdp: true}", "train.eval_on_start=true", "train.eval_steps=4"
        )

    trainer = run_trainer(load_reference_model(folder), documents, tmp_path / "trainer", **RECIPE)
    *history, end = trainer.state.log_history
    steps = [line for line in result.metrics if "loss" in line]
    for ours, theirs in zip(steps, history, strict=True):
        for key in ("step", "loss", "grad_norm", "learning_rate"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-5), key
    assert result.train_loss == pytest.approx(end["train_loss"], rel=1e-5)
    assert steps[-1]["num_input_tokens_seen"] == 2 * sum(len(document["input_ids"]) for document in documents)

    evals = {line["step"]: line["eval_loss"] for line in result.metrics if "eval_loss" in line}
    assert list(evals) == [0, 4, 6]
    for step, model in (
        (0, load_reference_model(folder)),
        (6, trainer.model),
        (6, load_reference_model(result.model_dir)),
    ):
        assert evals[step] == pytest.approx(reference_loss(model, held_out).item(), rel=1e-5)

    compiles = [message.split()[1] for message in caplog.messages if message.startswith("Compiling")]
    assert compiles.count("jit(train)") == compiles.count("jit(evaluate)") == 1
    assert [
        json.loads(line) for line in (result.output_dir / "metrics.jsonl").read_text().splitlines()
    ] == result.metrics
    assert (result.model_dir / "generation_config.json").exists()
    resolved = load_config(result.output_dir / "config.yaml")
    assert (resolved.train.global_batch_size, resolved.model.dtype) == (4, "float32")


def command_line(tmp_path, documents, *overrides):
    (tmp_path / "run.yaml").write_text(json.dumps(tiny_config(tmp_path, documents), default=str))
    return [str(tmp_path / "run.yaml"), *overrides]


def test_the_command_trains_on_text_from_scratch_and_prints_plain_lines(tmp_path):
    overrides = "model.tokenizer=bytes model.config.vocab_size=257 model.config.max_position_embeddings=16 mesh.cp=2"
    more = (
        "train.profile=true model.save_dtype=float16 train.max_steps=20 train.logging_steps=10 train.learning_rate=2e-2"
    )
    arguments = command_line(tmp_path, [{"text": "round and round " * 5}], *overrides.split(), *more.split())

    done = subprocess.run([sys.executable, "-m", "jaxcp", "train", *arguments], capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
    for words in (
        "2 emulated CPU devices",
        "xla kernel",
        "84% full",
        "touched 1 document",
        "rope_scaling",
        "step 20/20",
    ):
        assert words in done.stdout
    assert "\x1b" not in done.stdout
    first, second, last = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert second["loss"] < first["loss"] / 2
    assert "loss" not in last and last["train_runtime"] > 0
    assert {x.dtype for x in load_file(tmp_path / "run/model/model.safetensors").values()} == {np.dtype(np.float16)}
    assert (tmp_path / "run/model/tokenizer.json").exists()
    assert json.loads((tmp_path / "run/model/config.json").read_text())["eos_token_id"] == 256
    assert list((tmp_path / "run/profile").rglob("*.xplane.pb"))
    assert first["model_flops_per_second"] > 0 and first["peak_memory_bytes"] > 0 and "mfu" not in first


def test_a_run_that_diverges_names_the_step_and_saves_nothing(tmp_path, capsys):
    status = main(
        command_line(tmp_path, random_documents([30] * 4), "train.learning_rate=1e30", "train.weight_decay=1e30")
    )

    assert status == 1
    assert "At step 2" in capsys.readouterr().err
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 1
    assert not (tmp_path / "run/model").exists()


@pytest.mark.parametrize(
    ("documents", "overrides", "words"),
    [
        ([], "", "train.jsonl) is empty"),
        ([{"input_ids": [1]}, {"input_ids": [1, 2], "labels": [1, -100]}], "", "has no label"),
        ([{"input_ids": [1] * 40}], "data.overlong=drop", "removed all 39"),
        ([{"input_ids": [1, 2]}, {"input_ids": [1, 970]}], "", "train.jsonl, line 2: input_ids has the token 970"),
        ([{"text": "z"}], "model.tokenizer=bytes", "line 1: the tokenized text has the token 122"),
        ([], "data.train=[red]\x1b[2J.txt", "not valid YAML"),
        ([], r'data.train="[red]\e[2J.txt"', r"[red]\x1b[2J.txt"),
        ([{"input_ids": [1, 2]}], "data.seq_len=16777216 train.global_batch_size=120", "jaxcp plan"),
        ([], "model.attention=cudnn", "needs an NVIDIA GPU"),
        ([], "model.attention=pallas", "'triton'"),
        ([], "model.attention=triton model.dtype=bfloat16", "interpreter gets bfloat16 wrong"),
        ([], "mesh.tp=4", "6 query heads. These do: 1, 2, 3, 6"),
        ([], "mesh.dp=3", "global_batch_size is 2, which mesh.dp=3"),
        ([], "data.seq_len=16777216 train.global_batch_size=128", "2³¹"),
    ],
)
def test_bad_input_ends_with_status_2_and_one_line_and_writes_nothing(tmp_path, capsys, documents, overrides, words):
    status = main(command_line(tmp_path, documents, *overrides.split()))

    (message,) = capsys.readouterr().err.splitlines()
    assert status == 2 and words in message and "\x1b" not in message
    assert not (tmp_path / "run").exists()
