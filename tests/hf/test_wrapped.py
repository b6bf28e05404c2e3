"""Checkpoints that wrap the language model with an encoder which jaxcp never runs."""

import pytest
from safetensors.numpy import load_file

from jaxcp import UserError
from jaxcp.predict import predict
from jaxcp.train import train
from tests.support import random_documents, reference_libraries, reference_loss, tiny, tiny_config

ENCODER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
PARTS = {
    "mistral3": (tiny("ministral3", num_hidden_layers=1), {"model_type": "pixtral", "image_size": 8, "patch_size": 4}),
    "gemma4": (tiny("gemma4_text"), {"num_key_value_heads": 2, "position_embedding_size": 8, "patch_size": 2}),
}
DOCUMENTS = random_documents([30, 17])


def load(folder):
    torch, transformers = reference_libraries()
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def config_for(kind, folder):
    (torch, transformers), (text, vision) = reference_libraries(), PARTS[kind]
    torch.manual_seed(0)
    fields = transformers.AutoConfig.for_model(kind, text_config=dict(text), vision_config=ENCODER | vision)
    transformers.AutoModelForImageTextToText.from_config(fields).save_pretrained(folder / "base")
    config = tiny_config(folder, DOCUMENTS, model=folder / "base", max_steps=1, learning_rate=1e-2)
    config["data"]["eval"] = config["data"]["train"]
    return config


@pytest.mark.parametrize("kind", PARTS)
def test_the_text_trains_and_the_rest_is_saved_unchanged(kind, tmp_path):
    result = train(config_for(kind, tmp_path))

    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path / "base", result.model_dir))
    changed = {name for name in before if before[name].tobytes() != after[name].tobytes()}
    assert changed and all("language_model" in name for name in changed)
    assert reference_loss(load(result.model_dir), DOCUMENTS).item() == pytest.approx(result.eval_loss, rel=1e-5)


def test_pefts_adapter_loads_unless_its_part_in_the_encoder_has_trained(tmp_path):
    peft, config = pytest.importorskip("peft"), config_for("mistral3", tmp_path)
    model = peft.get_peft_model(load(tmp_path / "base"), peft.LoraConfig(r=2, target_modules="all-linear"))

    def scored_with_changes_in(part):
        for name, parameter in model.named_parameters():
            if "lora_B" in name and part in name:
                parameter.data.normal_(std=0.1)
        model.save_pretrained(tmp_path / part)
        return predict(config, f"model.lora.path={tmp_path / part}").metrics["eval_loss"]

    assert scored_with_changes_in("language_model") == pytest.approx(reference_loss(model, DOCUMENTS).item(), rel=1e-5)
    with pytest.raises(UserError, match=r"has trained .*vision_tower"):
        scored_with_changes_in("vision_tower")
