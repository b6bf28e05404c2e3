"""Whole runs on images, against transformers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxcp import Trainer, UserError
from jaxcp.export import export
from jaxcp.plan import plan
from jaxcp.predict import predict
from jaxcp.train import train
from tests.images import MODELS, chat, load_seeing_model, reference_image_loss, reference_logprobs, save_seeing_model
from tests.support import TINY, assert_same_steps, engine_for, logged, tiny_config, write_jsonl


def run_on(folder, family, **train):
    """A model, records of which one step takes all, and a config."""
    model = save_seeing_model(folder / "model", family)
    records = [chat(folder, (20, 13), (9, 30)), chat(folder, reply="None."), chat(folder, (40, 24), reply="Large.")]
    config = tiny_config(folder, records, 131, model, max_steps=2, learning_rate=1e-2, **train)
    config["data"]["eval"] = write_jsonl(folder / "eval.jsonl", records)
    return model, records, config


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_vl_moe", "mesh.cp=3 mesh.tp=2 mesh.expert_parallel=true data.image_processor.size.longest_edge=600"),
        ("idefics3", "mesh.dp=2 mesh.cp=2 mesh.fsdp=true mesh.cp_style=ulysses train.gradient_checkpointing=true"),
    ],
)
def test_loss_gradient_and_saved_model_are_those_of_transformers(family, overrides, tmp_path):
    model, records, config = run_on(tmp_path, family)

    result = train(config, *overrides.split())

    reference, first = load_seeing_model(model), logged(result.output_dir)[0]
    (want := reference_image_loss(reference, model, records)).backward()
    norm = sum(float(each.grad.square().sum()) for each in reference.parameters()) ** 0.5
    assert (first["loss"], first["grad_norm"]) == pytest.approx((want.item(), norm), rel=2e-5)
    after = reference_image_loss(load_seeing_model(result.model_dir), result.model_dir, records).item()
    assert after == pytest.approx(result.eval_loss, rel=1e-5) and after < want


def test_frozen_tensors_are_saved_unchanged_from_a_continued_run(tmp_path):
    model, records, config = run_on(tmp_path, "qwen3_vl", save_steps=1, weight_decay=0.5)
    config["model"]["freeze"] = ["visual.blocks.[01].*", "patch_embed", r"language_model\.layers\.0\.mlp"]

    result = train(config)
    again = train(
        config, f"output_dir={tmp_path}/again", f"train.resume_from_checkpoint={result.output_dir}/checkpoint-1"
    )

    assert_same_steps(logged(again.output_dir), logged(result.output_dir))
    exported = export(again.output_dir, tmp_path / "exported")
    before, after = (load_file(folder / "model.safetensors") for folder in (model, exported))
    frozen = {
        name for name in before if any(x in name for x in ("blocks.0.", "blocks.1.", "patch_embed", "layers.0.mlp"))
    }
    assert {name for name in before if np.array_equal(before[name], after[name])} == frozen
    assert reference_image_loss(load_seeing_model(exported), model, records).item() == pytest.approx(again.eval_loss)
    with pytest.raises(UserError, match=r"model\.freeze was"):
        train(config, "model.freeze=[visual]", "train.max_steps=3")


def test_a_frozen_vision_encoder_has_no_gradients_and_a_pattern_must_name_something():
    fields = {"config": {"model_type": "qwen3_vl"} | MODELS["qwen3_vl"]}

    frozen, text = (engine_for(image_tokens=room, model=fields | {"freeze": ["visual"]}) for room in (8, 0))

    assert frozen.bytes_per_device["optimizer"] == text.bytes_per_device["optimizer"] == 8 * text.parameters
    assert frozen.parameters > text.parameters
    with pytest.raises(UserError, match="Did you mean visual"):
        engine_for(model=fields | {"freeze": ["visaul"]})
    with pytest.raises(UserError, match=r"modules_to_save names model\.visual.*frozen"):
        engine_for(image_tokens=8, model=fields | {"freeze": ["visual"], "lora": {"modules_to_save": ["norm"]}})


def test_freezing_a_tied_head_freezes_the_embedding():
    whole, part = (
        engine_for(model={"config": TINY | {"tie_word_embeddings": True}, "freeze": names})
        for names in ([], ["lm_head"])
    )

    saved = whole.bytes_per_device["optimizer"] - part.bytes_per_device["optimizer"]
    assert saved == 8 * TINY["vocab_size"] * TINY["hidden_size"]


@pytest.mark.parametrize(("family", "freeze"), [("idefics3", []), ("qwen3_5", ["visual"])])
def test_peft_puts_the_adapter_on_the_model_that_sees(family, freeze, tmp_path):
    peft = pytest.importorskip("peft")
    model, records, config = run_on(tmp_path, family)
    config["model"] |= {"lora": {"target_modules": "all-linear", "dropout": 0.1}, "freeze": freeze}

    result = train(config)

    adapted, saved = (
        peft.AutoPeftModel.from_pretrained(result.model_dir),
        load_file(result.model_dir / "adapter_model.safetensors"),
    )
    assert sum(".lora_" in name for name in adapted.state_dict()) == sum(".lora_" in name for name in saved)
    assert any("vis" in name for name in saved) != bool(freeze)
    for each in (adapted, load_seeing_model(export(result.output_dir, tmp_path / "merged", merge=True))):
        assert reference_image_loss(each, model, records).item() == pytest.approx(result.eval_loss, rel=1e-5)
    if not freeze:  # on text alone, the adapter is still the run's
        on_text = predict(config, f"data.eval={write_jsonl(tmp_path / 'text.jsonl', records[1:2])}").metrics
        assert on_text["eval_loss"] == pytest.approx(
            reference_image_loss(adapted, model, records[1:2]).item(), rel=1e-5
        )


def test_completions_share_a_prompts_images_in_an_online_run(tmp_path):
    model, records, config = run_on(tmp_path, "qwen3_vl")
    config["data"] = {"seq_len": 160, "image_tokens": 70}
    groups = [
        {
            "prompt": record["messages"][:1],
            "images": record["images"],
            "completions": [" Yes.", " No"],
            "rewards": [1, 0],
        }
        for record in records
    ]

    with Trainer(config, "objective.type=grpo", "mesh.cp=2").online() as run:
        found = run.logprobs(groups)
        assert run.step(groups)["grad_norm"] > 0
        with pytest.raises(UserError, match=r"data\.image_tokens"):
            run.step(
                [
                    groups[0]
                    | {"images": records[2]["images"] * 3, "prompt": [{"role": "user", "content": "<image>" * 3}]}
                ]
            )

    reference = load_seeing_model(model)
    for record, its_logprobs in zip(records, found, strict=True):
        for reply, got in zip(("Yes.", "No"), its_logprobs, strict=True):
            messages = [record["messages"][0], {"role": "assistant", "content": [{"type": "text", "text": reply}]}]
            want = reference_logprobs(reference, model, record | {"messages": messages})
            np.testing.assert_allclose(got, want.detach(), atol=2e-5)


def test_plan_reads_the_images_and_counts_the_vision_encoders_flops(tmp_path):
    _, records, config = run_on(tmp_path, "idefics3", global_batch_size=1)
    write_jsonl(tmp_path / "train.jsonl", records[2:])
    del config["data"]["eval"]

    vision = plan(config, quiet=True).tower

    per_patch = 4 * 12 * 12 + 2 * 12 * 21 + 12 * 3 * 2 * 2
    assert vision["image_tokens"] == 5 * 4  # four tiles and the whole
    assert vision["flops_per_device"] == 6 * (5 * 36 * per_patch + 20 * 9 * 12 * 24) + 12 * 5 * 36**2 * 12
