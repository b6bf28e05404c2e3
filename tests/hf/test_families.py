"""Each family against transformers: loss, every gradient, and the saved folder."""

import jax
import pytest

from jaxcp.hf.weights.quantized import index
from jaxcp.hf.weights.reading import Pretrained
from jaxcp.models.weights import gathered_tensors
from tests.support import (
    batch_of,
    engine_for,
    load_reference_model,
    placed,
    random_documents,
    reference_libraries,
    reference_loss,
    relative_error,
    save_model,
    save_reference_model,
    tiny,
)

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}}
LONGROPE = {  # some of the documents are longer than the original context, and some are not
    "original_max_position_embeddings": 64,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 9.0]},
}
WINDOW_IN_LAYER_1 = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True, "pad_token_id": 3}, "mesh.cp=2 mesh.tp=2 mesh.fsdp=true"),
    "qwen2": (
        {"tie_word_embeddings": True, "pad_token_id": 3} | WINDOW_IN_LAYER_1,
        "mesh.dp=2 mesh.tp=3 mesh.fsdp=true",
    ),
    "qwen3": ({"head_dim": 16, "attention_bias": True} | YARN, "mesh.cp=2 mesh.tp=2"),
    "mistral": ({"sliding_window": 17, "head_dim": 6}, "mesh.cp=5 mesh.fsdp=true"),
    "qwen3_moe": ({"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 30}, "mesh.cp=2 mesh.tp=2"),
    "gpt_oss": ({}, "mesh.cp=3 mesh.tp=2 mesh.fsdp=true"),
    "qwen3_5_text": (YARN | {"attention_bias": True, "tie_word_embeddings": True}, "mesh.cp=4 mesh.cp_style=allgather"),
    "qwen3_5_moe_text": ({"pad_token_id": 3}, "mesh.dp=2 mesh.cp=2 mesh.tp=2 mesh.fsdp=true"),
    "nemotron_h": (
        {"moe_latent_size": 10, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "pad_token_id": 3}
        | {"mlp_bias": True, "use_bias": True, "time_step_limit": [0.01, 0.2]},
        "mesh.cp=2 mesh.tp=2 mesh.fsdp=true mesh.cp_style=ulysses train.gradient_checkpointing=true",
    ),
    "gemma3_text": (
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "final_logit_softcapping": 2.0},
        "mesh.cp=2 mesh.tp=2",
    ),
    "phi3": (LONGROPE | {"hidden_size": 48, "partial_rotary_factor": 0.5, "sliding_window": 50}, "mesh.cp=2 mesh.tp=2"),
    "smollm3": ({}, "mesh.cp=2"),
    "olmo3": (YARN, "mesh.cp=2 mesh.tp=2"),
    "mixtral": ({"sliding_window": 17}, "mesh.cp=2"),
    "glm4_moe": ({"use_qk_norm": True, "attention_bias": True, "n_group": 3, "topk_group": 2}, "mesh.tp=2"),
    "deepseek_v3": (
        {"q_lora_rank": None, "attention_bias": True, "n_shared_experts": 2, "rope_interleave": False}
        | {"rope_scaling": YARN["rope_scaling"] | {"mscale": 0.7, "mscale_all_dim": 1.3}},
        "mesh.cp=2 mesh.tp=2",
    ),
    "deepseek_v32": ({"num_hidden_layers": 1} | YARN, "mesh.cp=2 mesh.tp=2 mesh.cp_style=ulysses"),
    "glm_moe_dsa": ({}, "mesh.cp=4 mesh.expert_parallel=true mesh.fsdp=true train.gradient_checkpointing=true"),
    "deepseek_v4": (YARN | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0]}, "mesh.cp=2 mesh.tp=2"),
    "gemma4_text": (
        {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 11, "pad_token_id": 3}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        "mesh.cp=2 mesh.tp=2 mesh.fsdp=true train.gradient_checkpointing=true",
    ),
    "qwen3_next": ({"mlp_only_layers": [0], "norm_topk_prob": False}, "mesh.tp=2"),
    "qwen4_moe_text": ({"output_gate_type": "sigmoid"}, "mesh.cp=2 mesh.tp=3"),
    "minimax_m2": ({}, "mesh.tp=2"),
    "glm4_moe_lite": ({}, "mesh.cp=2"),
    "ministral3": ({"sliding_window": 50}, "mesh.cp=2"),
}


def backward_in_float64(model, documents):
    torch, _ = reference_libraries()
    with pytest.MonkeyPatch.context() as patch:  # its layers cast to float32 themselves
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        patch.setattr(torch, "float32", torch.float64)
        reference_loss(model.double(), documents).backward()


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_gradients_and_saved_model_are_those_of_transformers(family, tmp_path):
    options, mesh = FAMILIES[family]
    folder = str(save_reference_model(tmp_path / "source", tiny(family, **options), max_shard_size="20KB"))
    documents = random_documents([90, 41, 1, 120])
    documents[0]["input_ids"][40:44] = [3] * 4  # the pad id, as a real token
    engine = engine_for(mesh, model={"path": folder}, seq_len=133)
    pretrained, step = Pretrained(folder, engine.abstract_model, engine.source.family), engine.functions
    model, batch = (
        pretrained.load(engine.abstract_model),
        placed(engine, batch_of([documents[:3], documents[3:]], 133)),
    )

    losses, grads = jax.jit(step.gradients)(model, batch)
    loss = losses["loss"]
    save_model(tmp_path / "saved", model, engine.source, pretrained.dtypes, shard_bytes=20_000)

    reference = load_reference_model(folder)
    want = reference_loss(reference, documents)
    # In float32, its own gradient of A_log is off by half of the tolerance.
    if family.startswith(("qwen3_5", "qwen3_next", "qwen4")):
        backward_in_float64(reference, documents)
    else:
        want.backward()
    assert float(loss) == pytest.approx(want.item(), rel=2e-6)
    assert engine.non_embedding_parameters == reference.num_parameters(exclude_embeddings=True)
    parameters = dict(reference.named_parameters())
    in_memory = engine.source.family.checkpoint_layout.as_in(parameters)
    for name, values in in_memory.write(gathered_tensors(grads)):
        if name.endswith(("e_score_correction_bias", "tid2eid", "layer_scalar")):
            assert not values.any()
        elif ".indexer." in name:
            assert parameters.pop(name).grad is None and not values.any()
        else:
            assert relative_error(values, parameters.pop(name).grad) < 2e-5, name
    assert not parameters

    assert reference_loss(load_reference_model(tmp_path / "saved"), documents).item() == want.item()
    if family not in (
        "qwen3_5_moe_text",
        "qwen4_moe_text",
        "deepseek_v4",
    ):  # transformers doesn't save these as they are published
        assert index(tmp_path / "saved").keys() == index(tmp_path / "source").keys()  # a tied head stands once
