"""Frozen weights in 8 and 4 bits, against the same weights unpacked beforehand, and against bitsandbytes."""

import json
import re
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxcp
from jaxcp.export import export
from jaxcp.hf.weights.nf4 import packed_as_nf4, rounded_to_nf4
from jaxcp.models.packing import Packing
from jaxcp.train import train
from tests.support import (
    TINY,
    assert_same_steps,
    engine_for,
    load_reference_model,
    logged,
    random_documents,
    reference_libraries,
    run_trainer,
    save_reference_model,
    tiny,
    tiny_config,
)
from tests.test_published import assert_gives, config_for, edit_files

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
E4M3 = ml_dtypes.float8_e4m3fn


def fp8(name, values, random, block=(8, 16)):
    codes, (rows, columns) = (4 * values).astype(E4M3), values.shape
    scales = np.float32(random.uniform(0.1, 0.4, (-(-rows // block[0]), -(-columns // block[1]))))
    plain = np.float32(codes) * np.kron(scales, np.ones(block, np.float32))[:rows, :columns]
    return {name: codes, f"{name}_scale_inv": scales}, plain


def fp8_whole(name, values, random):
    tensors, plain = fp8(name, values, random, values.shape)
    scalars = {f"{name}_scale_inv": tensors[f"{name}_scale_inv"].reshape(())}
    return tensors | scalars | {name.replace("weight", "activation_scale"): np.ones((), np.float32)}, plain


def nvfp4(name, values, random, packed="", overall="scale_2", stored=0.013):
    codes = random.integers(16, size=values.shape, dtype="u1")
    scales = random.uniform(2, 8, (len(codes), codes.shape[1] // 16)).astype(E4M3)
    tensors = {name + packed: codes[:, ::2] | codes[:, 1::2] << 4, f"{name}_scale": scales}
    plain = E2M1[codes] * np.float32(scales).repeat(16, 1) * np.float32(0.013)
    return tensors | {f"{name}_{overall}": np.array([stored], np.float32)}, plain


def nvfp4_compressed(*given):
    return nvfp4(*given, "_packed", "global_scale", 1 / 0.013)


@pytest.mark.parametrize(
    ("quantize", "settings", "mesh"),
    [
        (fp8, {"quant_method": "fp8", "weight_block_size": [8, 16]}, "mesh.cp=3 mesh.tp=2 mesh.fsdp=true"),
        (fp8_whole, {"quant_method": "fp8", "weight_block_size": None}, ""),
        (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "mesh.cp=2 mesh.expert_parallel=true"),
        (nvfp4_compressed, {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, ""),
    ],
    ids=["fp8", "fp8 by matrix", "nvfp4", "compressed-tensors"],
)
def test_packed_weights_train_as_if_they_were_unpacked_first(quantize, settings, mesh, tmp_path, capsys):
    fields = tiny("qwen3_moe", hidden_size=32, moe_intermediate_size=48)
    plain, random = save_reference_model(tmp_path / "plain", fields), np.random.default_rng(0)
    packed, values, tensors = shutil.copytree(plain, tmp_path / "packed"), load_file(plain / "model.safetensors"), {}
    for name in values:
        own, values[name] = (
            quantize(name, values[name], random) if "_proj" in name else ({name: values[name]}, values[name])
        )
        tensors |= own
    edit_files(plain, values)
    edit_files(packed, tensors, quantization_config=settings)

    got = train(config_for(tmp_path, packed), "model.lora.r=2", *mesh.split())

    assert re.search("55,296 frozen parameters are held in (FP8|NVFP4)", capsys.readouterr().out)
    want = train(config_for(tmp_path, plain), "model.lora.r=2", f"output_dir={tmp_path}/unpacked")
    assert_same_steps(logged(got.output_dir), logged(want.output_dir))
    assert_gives(load_reference_model(export(got.output_dir, tmp_path / "merged", merge=True)), got.eval_loss)


@pytest.mark.parametrize("shape", [(5, 128), (37, 24), (24, 37), (3, 2, 7, 48)])
def test_nf4_has_the_values_of_bitsandbytes(shape):
    torch, functional = reference_libraries()[0], pytest.importorskip("bitsandbytes.functional")
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    values.reshape(-1)[:64] = 0
    each = (functional.quantize_4bit(x, quant_type="nf4") for x in torch.tensor(values).reshape(-1, *shape[-2:]))
    want = np.stack([functional.dequantize_4bit(*x) for x in each]).reshape(shape)

    np.testing.assert_array_equal(rounded_to_nf4(values), want)
    np.testing.assert_array_equal(jax.jit(Packing.nf4(shape[-1]).unpack)(packed_as_nf4(values)), want)


def test_qlora_logs_the_losses_of_peft_with_bitsandbytes_and_merges_into_the_rounded_base(tmp_path):
    peft, (torch, transformers) = pytest.importorskip("peft"), reference_libraries()
    pytest.importorskip("bitsandbytes")
    base, recipe = (
        save_reference_model(tmp_path / "base", TINY),
        {"max_steps": 3, "learning_rate": 1e-2, "logging_steps": 1},
    )
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=four_bits, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "adapter")
    documents = random_documents([48, 5, 30, 17, 2, 44])
    config = tiny_config(tmp_path, documents, 48, base, **recipe) | {"load_in_4bit": True}
    config["data"] |= {"packing": False, "eval": config_for(tmp_path / "adapter", base)["data"]["eval"]}
    trainer = jaxcp.Trainer(config, f"model.lora.path={tmp_path}/adapter", "mesh.cp=2", "mesh.tp=3", "mesh.fsdp=true")

    result = trainer.train()

    *history, _ = run_trainer(model, documents, tmp_path / "trainer", **recipe).state.log_history
    for ours, theirs in zip(logged(result.output_dir), history, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)
    merged = export(result.output_dir, tmp_path / "merged", merge=True)
    assert_gives(load_reference_model(merged), result.eval_loss)
    assert "rounded to NF4" in json.loads((merged / "merged_into.json").read_text())["base"]
    elsewhere = config | {"load_in_4bit": False, "output_dir": tmp_path / "elsewhere"}
    scored = jaxcp.Trainer(elsewhere, f"model.lora.path={result.model_dir}")
    assert scored.evaluate()["eval_loss"] == pytest.approx(result.eval_loss, rel=1e-5), "the adapter asks for NF4"
    (line,) = trainer.generate([{"prompt_ids": [5, 6, 7]}])
    ids = torch.tensor([[5, 6, 7, *line["completion_ids"][0]]])
    want = load_reference_model(merged)(ids).logits[0, 2:-1].log_softmax(-1).gather(1, ids.T[3:])[:, 0]
    np.testing.assert_allclose(line["logprobs"][0], want.detach(), atol=1e-4, rtol=0)


def test_experts_in_nf4_merge_with_their_adapters(tmp_path):
    config = config_for(tmp_path, save_reference_model(tmp_path / "base", tiny("gpt_oss")))
    config["model"]["lora"] = {"frozen_dtype": "nf4", "target_parameters": ["down_proj"]}

    result = train(config, "mesh.tp=2")

    assert_gives(load_reference_model(export(result.output_dir, tmp_path / "merged", merge=True)), result.eval_loss)


def test_fsdp_gathers_the_bytes_and_no_unpacked_matrix():
    fields = TINY | {"hidden_size": 192, "intermediate_size": 320}
    engine = engine_for("mesh.cp=2 mesh.fsdp=true model.lora.frozen_dtype=nf4", model={"config": fields})

    gathered = re.findall(r"= (\w+)\[[\d,]*320[\d,]*\]\S* all-gather", engine.compile_step().as_text())

    assert set(gathered) == {"u8"}
