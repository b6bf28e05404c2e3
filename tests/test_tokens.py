"""New and untrained tokens, whole modules under LoRA, and a saved model that stops."""

import json
from datetime import date
from unittest import mock

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import jaxcp
from jaxcp import UserError
from jaxcp.export import export
from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from jaxcp.predict import predict
from jaxcp.train import train
from tests.chats import CHATML, LLAMA, said, save_tokenizer
from tests.support import (
    TINY,
    assert_same_steps,
    engine_for,
    load_reference_model,
    logged,
    random_documents,
    reference_loss,
    run_trainer,
    save_reference_model,
    tiny_config,
    write_jsonl,
)

RECIPE = {"max_steps": 3, "learning_rate": 1e-2, "weight_decay": 0.3, "logging_steps": 1}
DOCUMENTS, HELD_OUT = random_documents([48, 5, 30, 17, 2, 44]), random_documents([40, 3, 48], seed=1)
VOCAB = 267  # of the tokenizer in tests.chats
ROWS = list(range(1, 97, 3))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """An untied and a tied base model. They stop at </s>, and have a second template."""
    found = []
    for tied in (False, True):
        fields = TINY | {"vocab_size": VOCAB, "tie_word_embeddings": tied, "eos_token_id": 258}
        found.append(save_reference_model(tmp_path_factory.mktemp("base"), fields))
        save_tokenizer(found[-1], {"default": CHATML, "rag": LLAMA})
        settings = found[-1] / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model_max_length": 4096}))
    return found


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"], "use_rslora": True}),
        (True, {"trainable_token_indices": ROWS}),
        (False, {"trainable_token_indices": {"embed_tokens": ROWS, "lm_head": ROWS[::2]}}),
    ],
    ids=["saved modules", "tied rows", "untied rows"],
)
def test_saved_modules_and_token_rows_log_pefts_losses(bases, tied, options, tmp_path):
    peft, base = pytest.importorskip("peft"), bases[tied]
    theirs = peft.LoraConfig(r=3, target_modules=["v_proj"], task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(load_reference_model(base), theirs)
    model.save_pretrained(tmp_path / "adapter")
    config = tiny_config(tmp_path, DOCUMENTS, 48, base, **RECIPE) | {"mesh": {"cp": 2, "tp": 2, "fsdp": True}}
    config["data"] |= {"packing": False, "eval": write_jsonl(tmp_path / "eval.jsonl", HELD_OUT)}

    result = train(config, f"model.lora.path={tmp_path}/adapter")

    *history, _ = run_trainer(model, DOCUMENTS, tmp_path / "trainer", **RECIPE).state.log_history
    for ours, want in zip(logged(result.output_dir), history, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((want["loss"], want["grad_norm"]), rel=1e-5)
    for loaded in (
        peft.PeftModel.from_pretrained(load_reference_model(base), result.model_dir),
        load_reference_model(export(result.output_dir, tmp_path / "merged", merge=True)),
    ):
        assert reference_loss(loaded, HELD_OUT).item() == pytest.approx(result.eval_loss, rel=1e-5)


def test_dropout_changes_the_losses_and_the_mesh_does_not(bases, tmp_path):
    config = tiny_config(tmp_path, DOCUMENTS, 48, bases[0], **RECIPE | {"learning_rate": 0.1})
    config["model"]["lora"] = {"dropout": 0.3, "target_modules": ["q_proj", "down_proj"]}
    elsewhere = "mesh={cp: 3, tp: 2}", "train.gradient_accumulation_steps=2", "train.gradient_checkpointing=true"

    one, other, without = (
        logged(train(config, f"output_dir={tmp_path}/{number}", *more).output_dir)
        for number, more in enumerate([(), elsewhere, ["model.lora.dropout=0"]])
    )

    assert_same_steps(other, one)
    assert one[0]["loss"] == pytest.approx(without[0]["loss"])  # the adapter starts at 0
    assert one[2]["loss"] != pytest.approx(without[2]["loss"], rel=1e-4)


def chat_config(folder, base):
    config = tiny_config(folder, [{"messages": said("Ping", "<a>Pong<b>")}] * 2, 32, base, **RECIPE)
    config["model"]["add_tokens"] = ["<a>", "<b>"]
    config["data"]["eval"] = config["data"]["train"]
    return config


def assert_chats(model, folder, eval_loss):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(said("Ping", "<a>Pong<b>"), return_assistant_tokens_mask=True)
    labels = np.where(chat["assistant_masks"], chat["input_ids"], -100).tolist()
    assert labels.count(VOCAB) == labels.count(VOCAB + 1) == 1 and tokenizer.eos_token == "<|eot|>"
    assert reference_loss(model, [{"input_ids": chat["input_ids"], "labels": labels}]).item() == pytest.approx(
        eval_loss, rel=1e-5
    )
    return tokenizer


def test_the_saved_model_has_the_new_tokens_its_templates_and_its_length_and_stops(bases, tmp_path):
    yarn = "model.config.rope_scaling={rope_type: yarn, factor: 2, original_max_position_embeddings: 4096}"
    result = train(chat_config(tmp_path, bases[0]), "mesh.tp=2", yarn)

    for folder in (result.model_dir, export(result.output_dir / "checkpoint-3", tmp_path / "exported")):
        model = load_reference_model(folder)
        tokenizer = assert_chats(model, folder, result.eval_loss)
        end = tokenizer.eos_token_id
        assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (end, [end, 258])
        assert tokenizer.chat_template == {"default": CHATML, "rag": LLAMA} and tokenizer.model_max_length == 8192


@pytest.mark.parametrize("tied", [False, True])
def test_under_lora_the_rows_of_new_tokens_and_of_the_end_of_turn_are_trained(bases, tied, tmp_path, capsys):
    peft, config = pytest.importorskip("peft"), chat_config(tmp_path, bases[tied])

    result = train(config, "model.lora.r=2")

    merged = export(result.output_dir, tmp_path / "merged", merge=True)
    printed = "".join(capsys.readouterr())
    assert f"the rows of 3 tokens (261, {VOCAB}, {VOCAB + 1}) are trained too" in printed
    assert "Give generate eos_token_id=[261]" in printed
    assert_chats(load_reference_model(merged), merged, result.eval_loss)
    assert_chats(peft.AutoPeftModelForCausalLM.from_pretrained(result.model_dir), result.model_dir, result.eval_loss)
    assert predict(config, "model.lora.r=2").metrics["eval_loss"] == pytest.approx(result.eval_loss)
    table = "model.embed_tokens.weight" if tied else "lm_head.weight"
    before, after = (load_file(folder / "model.safetensors")[table][:VOCAB] for folder in (bases[tied], merged))
    assert np.flatnonzero((before != after).any(1)).tolist() == [261]


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ({"modules_to_save": ["lm_haed"]}, "Did you mean lm_head"),
        ({"trainable_token_indices": [VOCAB]}, f"below {VOCAB}"),
        ({"trainable_token_indices": [1], "modules_to_save": ["embed_tokens"]}, "Keep one"),
    ],
)
def test_rows_and_modules_that_cannot_be_trained_are_refused(bases, lora, words):
    with pytest.raises(UserError, match=words):
        engine_for(model={"path": bases[0], "lora": lora})


def test_an_online_runs_models_stop_and_it_keeps_the_date_on_which_it_began(tmp_path, monkeypatch):
    config, chat = tiny_config(tmp_path, seq_len=64, max_steps=2), [{"messages": said("a", "b")}]
    tokenizer = save_tokenizer(tmp_path / "tokenizer", "{{ strftime_now('%F') }}" + CHATML)
    config["model"] = {"config": TINY | {"vocab_size": 300}, "tokenizer": tokenizer}
    del config["data"]["train"]
    trainer = jaxcp.Trainer(config, eval_dataset=chat)
    with trainer.online() as run:
        run.step(chat)
        policy = run.save_model(tmp_path / "policy")

    for folder in (policy, tmp_path / "run/model"):
        stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
        assert Tokenizer("test", tokenizer).token_id("<|eot|>") in stops
    monkeypatch.setattr("jaxcp.loop.run.date", mock.Mock(today=lambda: date(2099, 1, 1)))
    with trainer.online() as run:  # with another date, the eval data would be refused as changed
        assert run.step(chat)["step"] == 2
