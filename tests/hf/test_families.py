"""Each family against transformers: loss, every gradient, and the saved folder."""

import json

import jax
import numpy as np
import pytest

from jaxcp.hf.names import tensor_names
from jaxcp.hf.weights_in import Pretrained
from jaxcp.models.weights import named_weights
from tests.support import (
    TINY,
    batch_of,
    load_reference_model,
    random_documents,
    reference_loss,
    relative_error,
    save_model,
    save_reference_model,
    setup_for,
    unpadded,
)

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}}
WINDOW_IN_LAYER_1 = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True, "pad_token_id": 3}, "mesh.cp=2 mesh.tp=2 mesh.fsdp=true"),
    "qwen2": (
        {"tie_word_embeddings": True, "pad_token_id": 3} | WINDOW_IN_LAYER_1,
        "mesh.dp=2 mesh.tp=3 mesh.fsdp=true",
    ),
    "qwen3": ({"head_dim": 16, "attention_bias": True} | YARN, "mesh.cp=2 mesh.tp=2"),
    "mistral": ({"sliding_window": 17, "head_dim": 6}, "mesh.cp=5 mesh.fsdp=true"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_gradients_and_saved_model_are_those_of_transformers(family, tmp_path):
    options, mesh = FAMILIES[family]
    fields = TINY | {"model_type": family} | options
    folder = str(save_reference_model(tmp_path / "source", fields, max_shard_size="20KB"))
    documents = random_documents([90, 41, 1, 120])
    documents[0]["input_ids"][40:44] = [3] * 4  # the pad id, as a real token
    setup = setup_for(mesh, model={"path": folder}, seq_len=133)
    pretrained, step = Pretrained(folder, setup.shapes), setup.step
    model, batch = pretrained.load(setup.shapes), step.place_microbatches(batch_of([documents[:3], documents[3:]], 133))

    loss, grads = jax.jit(lambda model, batch: step.gradients(model, batch, step.count(batch).scale))(model, batch)
    save_model(tmp_path / "saved", model, setup.source, pretrained.dtypes, shard_bytes=20_000)

    reference = load_reference_model(folder)
    want = reference_loss(reference, documents)
    want.backward()
    assert float(loss) == pytest.approx(want.item(), rel=2e-6)
    assert setup.non_embedding_parameters == reference.num_parameters(exclude_embeddings=True)
    parameters = dict(reference.named_parameters())
    for path, values in unpadded(grads).items():
        names = tensor_names(path, named_weights(grads)[path].slot)
        stacked = np.stack([parameters.pop(name).grad for name in names]).reshape(values.shape)
        assert relative_error(values, stacked) < 2e-5, path
    assert not parameters

    assert reference_loss(load_reference_model(tmp_path / "saved"), documents).item() == want.item()
    index = json.loads((tmp_path / "saved/model.safetensors.index.json").read_text())
    assert set(index["weight_map"]) == set(dict(reference.named_parameters()))  # a tied head stands once
