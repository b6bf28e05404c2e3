"""Adapters on routed experts and routers, against PEFT's."""

import json

import pytest

from jaxcp import UserError
from jaxcp.export import export
from jaxcp.train import train
from tests.support import (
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

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
RECIPE = {"max_steps": 2, "learning_rate": 1e-2, "weight_decay": 0.3, "logging_steps": 1}
GEMMA = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 11}
FAMILIES = "qwen3_moe gpt_oss qwen3_5_moe_text qwen3_next mixtral minimax_m2 glm4_moe glm4_moe_lite deepseek_v3"


@pytest.mark.parametrize("family", [*FAMILIES.split(), "gemma4_text"])
def test_names_mean_what_they_do_in_peft(family):
    peft, (_, transformers) = pytest.importorskip("peft"), reference_libraries()
    fields = tiny(family, **GEMMA if family == "gemma4_text" else {})
    for lora in (
        {"target_modules": "all-linear"},
        {"target_modules": SEVEN},
        {"target_modules": ["o_proj"], "target_parameters": BOTH[1:], "rank_pattern": {r"layers\.1\..*": 3}},
    ):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
        want, _ = peft.get_peft_model(model, peft.LoraConfig(**lora)).get_nb_trainable_parameters()
        assert engine_for(model={"config": fields, "lora": lora}).trained_parameters == want, lora


@pytest.mark.parametrize(
    ("family", "lora", "mesh"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}, "mesh.cp=2 mesh.tp=2 mesh.expert_parallel=true"),
        ("gpt_oss", {"target_parameters": BOTH, "alpha_pattern": {r"0\.mlp.*": 20}}, "mesh.cp=2 mesh.fsdp=true"),
        ("mixtral", {"target_parameters": BOTH[:1], "use_rslora": True}, "model.layer_kernels=triton"),
    ],
    ids=["qwen3_moe", "gpt_oss", "mixtral"],
)
def test_from_pefts_adapter_a_run_logs_pefts_losses_and_saves_what_peft_loads(family, lora, mesh, tmp_path):
    peft, base = pytest.importorskip("peft"), save_reference_model(tmp_path / "base", tiny(family))
    model = peft.get_peft_model(load_reference_model(base), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **lora))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(tmp_path / "adapter")
    documents, held_out = random_documents([48, 5, 30, 17]), random_documents([40, 3], seed=1)
    config = tiny_config(tmp_path, documents, 48, base, **RECIPE)
    config["data"] |= {"packing": False, "eval": write_jsonl(tmp_path / "eval.jsonl", held_out)}

    result = train(config, f"model.lora.path={tmp_path}/adapter", *mesh.split())

    *history, _ = run_trainer(model, documents, tmp_path / "trainer", **RECIPE).state.log_history
    for ours, theirs in zip(logged(result.output_dir), history, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=2e-5)
    for saved in (
        peft.PeftModel.from_pretrained(load_reference_model(base), result.model_dir),
        load_reference_model(export(result.output_dir, tmp_path / "merged", merge=True)),
    ):
        assert reference_loss(saved, held_out).item() == pytest.approx(result.eval_loss, rel=1e-5)


def test_of_patterns_that_overlap_the_first_counts_in_the_saved_adapter_too(tmp_path):
    peft, base = pytest.importorskip("peft"), save_reference_model(tmp_path / "base", tiny("qwen3_moe"))
    config = tiny_config(tmp_path, documents := random_documents([30, 17]), model=base, **RECIPE)
    config["model"]["lora"] = {"r": 2, "alpha_pattern": {"self_attn.q_proj": 64, ".*_proj": 4}}

    result = train(config, f"data.eval={config['data']['train']}")

    saved = peft.PeftModel.from_pretrained(load_reference_model(base), result.model_dir)
    assert reference_loss(saved, documents).item() == pytest.approx(result.eval_loss, rel=1e-5)


def test_a_run_that_began_with_frozen_experts_continues_so(tmp_path):
    base = save_reference_model(tmp_path / "base", tiny("qwen3_moe", num_hidden_layers=1))
    config = tiny_config(tmp_path, random_documents([30, 17]), model=base, save_steps=1, **RECIPE)
    config["model"]["lora"] = {"target_modules": "all-linear"}
    first = train(config, "model.lora.target_parameters=[]").output_dir

    again = train(config, f"output_dir={tmp_path}/again", f"train.resume_from_checkpoint={first}/checkpoint-1")

    assert_same_steps(logged(again.output_dir), logged(first))
    assert "target_parameters" not in json.loads((again.model_dir / "adapter_config.json").read_text())


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ({"target_modules": ["q_proj", "up_proj"]}, "name both"),
        ({"target_parameters": ["mlp.experts.down_prj"]}, "Did you mean mlp.experts.down_proj"),
        ({"target_parameters": ["0.mlp.experts.down_proj"]}, "in all layers"),
        ({"rank_pattern": {"(": 2}}, "broken pattern"),
    ],
)
def test_experts_that_cannot_be_adapted_so_are_refused(lora, words):
    with pytest.raises(UserError, match=words):
        engine_for(model={"config": tiny("qwen3_moe"), "lora": lora})
