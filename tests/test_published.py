"""Whole runs from the newer families' files, spelled as they are published."""

import json
import re
from functools import reduce

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxcp import UserError
from jaxcp.export import export
from jaxcp.hf.weights.quantized import index
from jaxcp.predict import predict
from jaxcp.train import train
from tests.support import (
    assert_same_steps,
    load_reference_model,
    logged,
    random_documents,
    reference_libraries,
    reference_loss,
    save_reference_model,
    tiny,
    tiny_config,
    write_jsonl,
)

HELD_OUT = random_documents([30, 4, 17], seed=1)


def config_for(folder, model):
    config = tiny_config(folder, random_documents([32, 5, 30, 17]), model=model, max_steps=2, learning_rate=1e-2)
    config["data"]["eval"] = write_jsonl(folder / "eval.jsonl", HELD_OUT)
    config["train"] |= {"logging_steps": 1, "weight_decay": 0.5}
    return config


def assert_gives(model, eval_loss):
    assert reference_loss(model, HELD_OUT).item() == pytest.approx(eval_loss, rel=1e-5)


def edit_files(folder, tensors, **fields):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


@pytest.fixture(scope="module")
def with_vision(tmp_path_factory):
    """Its experts are fused, and it has a head for predicting further tokens."""
    torch, transformers = reference_libraries()
    folder = tmp_path_factory.mktemp("vision")
    text = tiny("qwen3_5_moe_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [1, 1, 0], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 24}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    tensors = {name: values.numpy() for name, values in model.state_dict().items()}
    edit_files(folder, tensors | {"mtp.fc.weight": np.ones((24, 48), np.float16)})
    return folder


def test_a_vision_encoder_is_carried_through_checkpoints_to_the_export(with_vision, tmp_path, capsys):
    _, transformers = reference_libraries()
    config = config_for(tmp_path, with_vision)

    result = train(config, "model.config={max_position_embeddings: 64, output_router_logits: true}")
    exported = export(result.output_dir / "checkpoint-2", tmp_path / "exported")

    assert "model.visual and mtp, unchanged" in capsys.readouterr().out
    source, saved, again = (load_file(path / "model.safetensors") for path in (with_vision, result.model_dir, exported))
    np.testing.assert_equal(again, saved)
    assert {name: x.shape for name, x in saved.items()} == {name: x.shape for name, x in source.items()}
    unchanged = {name for name in source if source[name].tobytes() == saved[name].tobytes()}
    assert unchanged == {name for name in source if name.startswith(("model.visual.", "mtp."))}
    assert_gives(load_reference_model(exported), result.eval_loss)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(exported, experts_implementation="eager")
    assert_gives(whole, result.eval_loss)
    assert whole.config.text_config.max_position_embeddings == 64
    assert not whole.config.text_config.output_router_logits


def test_mxfp4_is_read_as_transformers_reads_it_and_an_adapter_merges_into_it(tmp_path):
    torch, _ = reference_libraries()
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, random = save_reference_model(tmp_path / "source", tiny("gpt_oss")), np.random.default_rng(0)
    tensors, want = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype="u1")
        scales = tensors[f"{name}_scales"] = random.integers(120, 125, size=blocks.shape[:3], dtype="u1")
        want[name] = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
    edit_files(source, tensors, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})

    result = train(config_for(tmp_path, source), "model.lora.target_modules=all-linear", "mesh.tp=2")
    merged = export(result.output_dir, tmp_path / "merged", merge=True)

    for name, values in want.items():
        np.testing.assert_array_equal(np.float32(index(merged)[name].read()), values)
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
    assert_gives(load_reference_model(merged), result.eval_loss)
    del tensors["model.layers.0.mlp.experts.down_proj_scales"]
    edit_files(source, tensors)
    with pytest.raises(UserError, match=r"down_proj_blocks .* is not MXFP4"):
        index(source)


def test_a_hybrid_continues_on_another_mesh_and_its_routers_bias_never_moves(tmp_path):
    source = save_reference_model(tmp_path / "source", tiny("nemotron_h", hybrid_override_pattern="MEME"))
    config = config_for(tmp_path, source)

    result = train(config, "train.save_steps=1")
    elsewhere = f"output_dir={tmp_path}/again", "mesh={cp: 2, tp: 2, fsdp: true, expert_parallel: true}"
    again = train(config, *elsewhere, f"train.resume_from_checkpoint={result.output_dir}/checkpoint-1")

    assert_same_steps(logged(again.output_dir), logged(result.output_dir))
    assert_gives(load_reference_model(export(again.output_dir, tmp_path / "exported")), again.eval_loss)
    assert predict(config).metrics["eval_loss"] == pytest.approx(result.eval_loss)
    rounded, correction_bias = (
        export(result.output_dir, tmp_path / "rounded", dtype="bfloat16"),
        "e_score_correction_bias",
    )
    before, after = (
        index(path)[f"backbone.layers.1.mixer.gate.{correction_bias}"].read() for path in (source, rounded)
    )
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize(
    "fields",
    [
        tiny("qwen3_moe", mlp_only_layers=[0]),
        tiny("nemotron_h", hybrid_override_pattern="ME-", moe_latent_size=8),
        None,
        tiny("deepseek_v32", num_hidden_layers=1),
    ],
    ids=["qwen3_moe", "nemotron_h", "qwen3_5_moe", "deepseek_v32"],
)
def test_peft_loads_an_adapter_of_every_dense_projection(fields, with_vision, tmp_path):
    peft = pytest.importorskip("peft")
    source = save_reference_model(tmp_path / "source", fields) if fields else with_vision

    result = train(config_for(tmp_path, source), "model.lora.target_modules=all-linear")

    model = peft.PeftModel.from_pretrained(load_reference_model(source), result.model_dir)
    classes = 1 if fields else 2
    assert classes * sum(".lora_" in name for name in model.state_dict()) == len(
        index(result.model_dir, "adapter_model")
    )
    if not fields:
        auto = reference_libraries()[1].AutoModelForImageTextToText
        whole = auto.from_pretrained(source, experts_implementation="eager")
        assert_gives(peft.PeftModel.from_pretrained(whole, result.model_dir), result.eval_loss)
        again = predict(config_for(tmp_path, source), f"model.lora.path={result.model_dir}", f"output_dir={tmp_path}/p")
        assert again.metrics["eval_loss"] == pytest.approx(result.eval_loss)
    assert_gives(model, result.eval_loss)
    assert_gives(load_reference_model(export(result.output_dir, tmp_path / "merged", merge=True)), result.eval_loss)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_trains_from_a_checkpoint_with_a_vision_encoder_and_is_saved_with_it(prefix, tmp_path):
    torch, transformers = reference_libraries()
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    torch.manual_seed(0)
    config = transformers.Gemma3Config(text_config=tiny("gemma3_text"), vision_config=vision, mm_tokens_per_image=1)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(source := tmp_path / "source")
    stored = load_file(source / "model.safetensors")
    edit_files(source, {name.replace("language_model.model.", prefix): values for name, values in stored.items()})

    result = train(config_for(tmp_path, source))

    assert_gives(load_reference_model(result.model_dir), result.eval_loss)
    saved = load_file(result.model_dir / "model.safetensors")
    np.testing.assert_equal(*({k: x for k, x in each.items() if "language_model" not in k} for each in (saved, stored)))


def test_block_scaled_fp8_is_saved_as_it_was_computed_with_whether_trained_or_frozen(tmp_path):
    source = save_reference_model(tmp_path / "source", tiny("glm4_moe"))
    tensors, random = load_file(source / "model.safetensors"), np.random.default_rng(0)
    want = {"model.layers.2.eh_proj.weight": np.ones((24, 48), np.float32)}  # of the layer for further tokens
    tensors |= want
    for name in [name for name in tensors if name.endswith("_proj.weight") and "eh_proj" not in name]:
        (rows, columns), tensors[name] = tensors[name].shape, tensors[name].astype(ml_dtypes.float8_e4m3fn)
        scales = tensors[f"{name}_scale_inv"] = np.float32(random.uniform(0.2, 1, (-(-rows // 8), -(-columns // 16))))
        want[name] = np.float32(tensors[name]) * np.kron(scales, np.ones((8, 16), np.float32))[:rows, :columns]
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}
    edit_files(source, tensors, quantization_config=fp8, num_nextn_predict_layers=1)

    result = train(config_for(tmp_path, source), "train.learning_rate=0", "mesh.tp=2", "model.freeze=[q_proj]")

    saved = index(result.model_dir)
    for name, values in want.items():
        np.testing.assert_array_equal(np.float32(saved[name].read()), values)
    assert not [name for name in saved if "scale_inv" in name]
    assert "quantization_config" not in json.loads((result.model_dir / "config.json").read_text())


def quantize_as_deepseek_v4(tensors, random):
    """Replaces experts by FP4 and attention's matrices by FP8. Returns what the new tensors stand for."""
    e2m1, values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32), {}
    for name in [name for name in tensors if re.search(r"(\.experts\.\d+\.w\d|attn\.w\w+)\.weight", name)]:
        (rows, columns), block = tensors[name].shape, (1, 32) if ".experts." in name else (8, 16)
        if ".experts." in name:
            codes = random.integers(16, size=(rows, columns), dtype="u1")
            tensors[name], unscaled = (codes[:, ::2] | codes[:, 1::2] << 4).view("i1"), e2m1[codes]
        else:
            tensors[name] = (16 * tensors[name]).astype(ml_dtypes.float8_e4m3fn)
            unscaled = np.float32(tensors[name])
        powers = random.integers(-5, -3, (-(-rows // block[0]), -(-columns // block[1])))
        tensors[name.replace(".weight", ".scale")] = (2.0**powers).astype(ml_dtypes.float8_e8m0fnu)
        values[name] = unscaled * np.kron(2.0**powers, np.ones(block))[:rows, :columns]
    return values


def test_deepseek_v4_is_read_as_published_and_an_adapter_merges_into_it(tmp_path):
    peft = pytest.importorskip("peft")
    fields = tiny("deepseek_v4", num_hidden_layers=1, hidden_size=32, intermediate_size=64)
    source = save_reference_model(tmp_path / "source", fields)
    published = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
    tensors = {
        reduce(lambda name, pair: name.replace(*pair), published.items(), name): values
        for name, values in load_file(source / "model.safetensors").items()
    }
    tensors["mtp.0.attn.wq_a.weight"] = tensors["layers.0.attn.wq_a.weight"]
    names, values = set(tensors), quantize_as_deepseek_v4(tensors, np.random.default_rng(0))
    fp8 = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [8, 16]}
    edit_files(source, tensors, quantization_config=fp8, expert_dtype="fp4")

    result = train(config_for(tmp_path, source), "model.lora.target_modules=[q_a_proj, kv_proj]")
    merged = export(result.output_dir, tmp_path / "merged", merge=True, dtype="float32")

    saved = load_file(merged / "model.safetensors")
    assert saved.keys() == names and saved["layers.0.ffn.gate.tid2eid"].dtype == np.int64
    changed = {name for name in values if not np.array_equal(saved[name], values[name])}
    assert changed == {"layers.0.attn.wq_a.weight", "layers.0.attn.wkv.weight"}
    edit_files(merged, {name: x for name, x in saved.items() if not name.startswith("mtp.")})
    assert_gives(load_reference_model(merged), result.eval_loss)
    plain = {
        name: np.float32(values[name]) if name in values else tensors[name] for name in names if "mtp." not in name
    }
    edit_files(merged, plain)
    assert_gives(peft.PeftModel.from_pretrained(load_reference_model(merged), result.model_dir), result.eval_loss)
    tensors["layers.0.ffn.gate.tid2eid"][3] = 5
    edit_files(source, tensors)
    with pytest.raises(UserError, match="tid2eid names experts other than 0 to 4"):
        train(config_for(tmp_path, source), f"output_dir={tmp_path}/again")
