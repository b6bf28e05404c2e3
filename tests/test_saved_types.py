"""A bfloat16 source, and updates too small for bfloat16 to hold: what is saved must still be what was evaluated."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxcp import UserError
from jaxcp.export import export
from jaxcp.predict import predict
from jaxcp.train import train
from tests.support import TINY, random_documents, reference_libraries, reference_loss, save_reference_model, tiny_config

DOCUMENTS = random_documents([32, 30])


@pytest.fixture
def config(tmp_path):
    source = save_reference_model(tmp_path / "source", TINY, "bfloat16")
    config = tiny_config(tmp_path, DOCUMENTS, model=source, max_steps=2, learning_rate=1e-4)
    config["data"]["eval"] = config["data"]["train"]
    return config


def types(folder):
    return {name: x.dtype.name for name, x in load_file(folder / "model.safetensors").items()}


def test_a_run_in_bfloat16_rounds_only_the_matrices_and_its_frozen_part_must_not_change(config, tmp_path):
    config["model"] |= {"dtype": "bfloat16", "freeze": ["lm_head"]}

    result = train(config)

    saved = load_file(result.model_dir / "model.safetensors")
    assert all(x.dtype == (ml_dtypes.bfloat16 if x.ndim == 2 else np.float32) for x in saved.values())
    assert json.loads((result.model_dir / "config.json").read_text())["dtype"] == "float32"
    assert types(export(result.output_dir, tmp_path / "exported")) == types(result.model_dir)
    again = predict(config, f"model.path={result.model_dir}", f"output_dir={tmp_path}/scores")
    assert again.metrics["eval_loss"] == result.eval_loss
    save_reference_model(tmp_path / "source", TINY)
    with pytest.raises(UserError, match="other frozen weights"):
        predict(config)


def test_a_merged_adapter_keeps_its_updates_unless_one_type_is_asked_for(config, tmp_path):
    config["model"]["lora"] = {"target_modules": ["v_proj"]}

    result = train(config)
    merged, rounded = (export(result.output_dir, tmp_path / x, merge=True, dtype=x) for x in ("auto", "bfloat16"))

    assert all(kind == ("float32" if "v_proj" in name else "bfloat16") for name, kind in types(merged).items())
    loaded = reference_libraries()[1].AutoModelForCausalLM.from_pretrained(merged)
    assert reference_loss(loaded, DOCUMENTS).item() == pytest.approx(result.eval_loss, rel=1e-6)
    assert {json.loads((rounded / "config.json").read_text())["dtype"], *types(rounded).values()} == {"bfloat16"}
