import json
import shutil

import pytest

from jaxcp import UserError
from jaxcp.engine.optimizer import state_arrays
from jaxcp.export import export
from jaxcp.predict import predict
from jaxcp.train import train
from tests.support import (
    TINY,
    assert_same_steps,
    engine_for,
    load_reference_model,
    logged,
    random_documents,
    reference_libraries,
    reference_loss,
    run_trainer,
    save_reference_model,
    tiny,
    tiny_config,
    write_jsonl,
)

RECIPE = {"max_steps": 4, "learning_rate": 1e-2, "weight_decay": 0.3, "logging_steps": 1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_reference_model(tmp_path_factory.mktemp("base"), TINY | {"attention_bias": True})


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    peft, folder = pytest.importorskip("peft"), tmp_path_factory.mktemp("adapter")
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["k_proj", "o_proj", "up_proj"], task_type="CAUSAL_LM")
    peft.get_peft_model(load_reference_model(base), config).save_pretrained(folder)
    return folder


def test_from_pefts_adapter_a_run_logs_pefts_losses_and_saves_what_peft_loads(base, adapter, tmp_path):
    peft, _ = pytest.importorskip("peft"), reference_libraries()
    documents, held_out = random_documents([48, 5, 30, 17, 2, 44, 9, 21]), random_documents([40, 3, 48], seed=1)
    config = tiny_config(tmp_path, documents, 48, base, **RECIPE) | {"mesh": {"cp": 2, "tp": 2, "fsdp": True}}
    config["data"] |= {"packing": False, "eval": write_jsonl(tmp_path / "eval.jsonl", held_out)}
    config["model"]["lora"] = {"path": adapter}
    result = train(config, "train.save_steps=2")
    again = train(config, f"output_dir={tmp_path}/again", f"train.resume_from_checkpoint={tmp_path}/run/checkpoint-2")

    model = peft.PeftModel.from_pretrained(load_reference_model(base), adapter, is_trainable=True)
    *history, _ = run_trainer(model, documents, tmp_path / "trainer", **RECIPE).state.log_history
    for ours, theirs in zip(logged(result.output_dir), history, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-5)
    assert_same_steps(logged(again.output_dir), logged(result.output_dir))

    shutil.rmtree(again.output_dir / "checkpoint-4")
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(result.model_dir),
        peft.AutoPeftModelForCausalLM.from_pretrained(export(result.output_dir, tmp_path / "exported")),
        load_reference_model(export(result.output_dir, tmp_path / "merged", merge=True)),
        load_reference_model(export(again.output_dir, tmp_path / "merged-from-model", merge=True)),
    ):
        assert reference_loss(model, held_out).item() == pytest.approx(result.eval_loss, rel=1e-5)
    assert predict(config, f"output_dir={again.output_dir}").metrics["eval_loss"] == pytest.approx(result.eval_loss)


def test_frozen_weights_may_be_bfloat16_and_have_no_optimizer_state(base):
    engine = engine_for("model.lora.frozen_dtype=bfloat16", model={"path": base})

    assert engine.config.model.lora.target_modules == ["q_proj", "v_proj"]
    assert engine.trained_parameters == 2 * 8 * ((24 + 24) + (24 + 12)) == engine.bytes_per_device["gradients"] / 4
    assert sum(each.part == "mu" for each in state_arrays(engine.optimizer.abstract_state(engine.abstract_model))) == 4
    assert engine.abstract_model.embedding.get_raw_value().dtype == "bfloat16"


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ({"target_modules": ["q_prj"]}, "Did you mean q_proj"),
        ({"target_modules": ["q_proj", "lm_head"]}, "names lm_head"),
        ({"target_modules": r".*\.0\..*q_proj"}, "in all layers"),
        ({"target_modules": "("}, "broken pattern"),
    ],
)
def test_targets_that_cannot_be_adapted_are_refused(base, lora, words):
    with pytest.raises(UserError, match=words):
        engine_for(model={"path": base, "lora": lora})


def test_an_adapter_that_computes_something_else_is_refused(base, adapter, tmp_path):
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"use_dora": True}))
    (pissa := tmp_path / "pissa").mkdir()
    (pissa / "adapter_config.json").write_text(json.dumps(settings | {"init_lora_weights": "pissa"}))

    for model, words in (
        ({"path": base, "lora": {"path": tmp_path}}, "use_dora"),
        ({"path": base, "lora": {"path": pissa}}, "init_lora_weights"),
        ({"path": base, "lora": {"path": adapter, "r": 4}}, "r is 4"),
        ({"path": adapter}, "model.lora.path"),
    ):
        with pytest.raises(UserError, match=words):
            engine_for(model=model)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("deepseek_v3", ["kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "q_a_proj", "q_b_proj"]),
        ("deepseek_v4", ["o_b_proj", "q_a_proj", "self_attn.kv_proj", "self_attn.q_b_proj"]),
    ],
)
def test_where_peft_has_no_default_it_is_attentions_projections_and_never_the_indexers(family, targets):
    assert engine_for(model={"config": tiny(family), "lora": {}}).config.model.lora.target_modules == targets
    with pytest.raises(UserError, match="only the indexer"):
        engine_for(model={"config": tiny("glm_moe_dsa"), "lora": {"target_modules": ["wk"]}})


def test_an_adapter_can_be_planned_but_not_trained_without_a_base(tmp_path):
    with pytest.raises(UserError, match=r"model\.lora is for a trained model"):
        train(tiny_config(tmp_path, random_documents([5])), "model.lora.r=2")
