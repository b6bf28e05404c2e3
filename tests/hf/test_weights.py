import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from jaxcp import UserError
from jaxcp.hf.families import Llama
from jaxcp.hf.weights.reading import Pretrained
from tests.support import TINY, engine_for, save_model, save_reference_model, unpadded

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_reference_model(tmp_path_factory.mktemp("tied"), TINY | {"tie_word_embeddings": True}, "bfloat16")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def open_edited(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    shapes = engine_for(model={"path": folder}).abstract_model
    return Pretrained(str(folder), shapes, Llama).load(shapes)


def test_weights_come_back_bit_for_bit_from_padded_shards(original, tmp_path):
    engine = engine_for("mesh.dp=1 mesh.cp=7 mesh.fsdp=true", model={"path": original})  # the last shard is all padding
    pretrained = Pretrained(str(original), engine.abstract_model, Llama)

    save_model(tmp_path, pretrained.load(engine.abstract_model), engine.source, pretrained.dtypes)

    saved, source = (load_file(path / "model.safetensors") for path in (tmp_path, original))
    assert {name: x.tobytes() for name, x in saved.items()} == {name: x.tobytes() for name, x in source.items()}
    assert safe_open(tmp_path / "model.safetensors", "numpy").metadata() == {"format": "pt"}
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].copy()}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2, np.float32)}),
    ],
    ids=["tied and stored twice", "tied and stored as the head", "stored frequencies"],
)
def test_other_ways_of_storing_the_same_model_load_alike(folder, original, edit):
    loaded = unpadded(open_edited(folder, edit))
    np.testing.assert_array_equal(loaded["embedding"], np.float32(load_file(original / "model.safetensors")[EMBEDDING]))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors.update({"score.weight": tensors[NORM].copy()}), "no place for: score.weight"),
        (lambda tensors: tensors.pop(NORM), f"lacks tensors: {NORM}"),
        (lambda tensors: tensors.update({NORM: np.ones(5, np.float32)}), r"\(5,\).*\(24,\)"),
        (lambda tensors: tensors.update({NORM: np.ones(24, np.int8)}), f"{NORM} is I8"),
        (lambda tensors: tensors.update({HEAD: -tensors[EMBEDDING]}), "tie_word_embeddings=false"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(folder, edit, words):
    with pytest.raises(UserError, match=words):
        open_edited(folder, edit)


def test_damaged_and_pickled_weights_are_refused(folder):
    weights, shapes = folder / "model.safetensors", engine_for(model={"path": folder}).abstract_model
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"Can't read.*model\.safetensors"):
        Pretrained(str(folder), shapes, Llama)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="no pickle"):
        Pretrained(str(folder), shapes, Llama)
