"""The one table of tensor names, for loading, saving, weight decay and LoRA.

They are the names of a model's parameters in `transformers`. `CheckpointLayout` knows how files differ from them.
"""

from collections.abc import Mapping

from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import named_weights

HEAD, CORRECTION_BIAS, EXPERT_TABLE = "lm_head.weight", "e_score_correction_bias", "tid2eid"
PEFT_PREFIX = "base_model.model."

# For each part of a weight's path, or two. A layer's mixer and feed-forward go by their class. Others stay as they are.
_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "untied_head": HEAD,
    "final_norm": "model.norm",
    "mixer_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    "mixer_out_norm": "post_attention_layernorm",
    "feed_forward_out_norm": "post_feedforward_layernorm",
    "Attention": "self_attn",
    "LatentAttention": "self_attn",
    "CompressedAttention": "self_attn",
    "DeltaNet": "linear_attn",
    "FeedForward": "mlp",
    "Experts": "mlp",
    **{part: f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "gate_up", "down", "out")},
    "q_k_v": "qkv_proj",
    # Latent and sparse attention
    **{part: f"{part}_proj" for part in ("q_a", "q_b", "kv", "kv_b", "o_a", "o_b")},
    "kv_a": "kv_a_proj_with_mqa",
    "q_a_norm": "q_a_layernorm",
    "kv_a_norm": "kv_a_layernorm",
    "index_q": "wq_b",
    "index_k": "wk",
    "head_weights": "weights_proj",
    "keys": "",  # an indexer's compressor is no module of its own there
    "index_qk": "index_qk_proj",
    "index_q_norm": "q_layernorm",
    "index_k_norm": "k_layernorm",
    # Per-layer embeddings
    "per_layer.table": "model.embed_tokens_per_layer.weight",
    "per_layer.projection": "model.per_layer_model_projection",
    "per_layer.norm": "model.per_layer_projection_norm",
    "embedding_gate.narrow": "per_layer_input_gate",
    "embedding_gate.widen": "per_layer_projection",
    "embedding_gate.widened_norm": "post_per_layer_input_norm",
    # Hyper-connections
    "read_down": "input_mix_weight_down",
    "read_up": "input_mix_weight_up",
    "spread": "block_inject_weight",
    "mixer_streams": "attn_hc",
    "feed_forward_streams": "ffn_hc",
    **{f"collapse.{part}": f"model.hc_head.hc_{part}" for part in ("fn", "base", "scale")},
    # Recurrent mixers
    "qkv": "in_proj_qkv",
    "out_gate": "in_proj_z",
    "step": "in_proj_a",
    "beta": "in_proj_b",
    "qkv_gate": "in_proj_qkvz",
    "beta_step": "in_proj_ba",
    "fused": "in_proj",
    "conv": "conv1d",
    "log_rate": "A_log",
    "step_bias": "dt_bias",
    "skip": "D",
    # Experts
    "router": "gate",
    "correction_bias": CORRECTION_BIAS,
    "expert_table": EXPERT_TABLE,
    "routed": "experts",
    "ups": "gate_up_proj",
    "ups_bias": "gate_up_proj_bias",
    "downs": "down_proj",
    "downs_bias": "down_proj_bias",
    "to_latent": "fc1_latent_proj",
    "from_latent": "fc2_latent_proj",
    "shared": "shared_expert",
    "shared_gate": "shared_expert_gate",
    "shared_norm": "pre_feedforward_layernorm",
    "shared_out_norm": "post_feedforward_layernorm_1",
    "routed_norm": "pre_feedforward_layernorm_2",
    "routed_out_norm": "post_feedforward_layernorm_2",
}


def name_weights(
    model: Decoder, family_names: Mapping[str, str], vision_names: Mapping[str, str] | None = None
) -> None:
    """For a model that has only shapes yet."""
    table = _NAMES | dict(family_names)
    for path, weight in named_weights(model).items():
        if path.startswith("vision."):
            weight.redescribe(name=_in_vision(path.split(".")[1:], vision_names or {}))
            continue
        parts = path.split(".")
        if parts[0] == "layers":
            _, stack, half, *rest = parts
            if half in ("mixer", "feed_forward"):
                half = type(getattr(model.layers[int(stack)], half)).__name__
            parts = ["model.layers.{}", half, *rest]
        for at in range(len(parts) - 1):
            if (pair := ".".join(parts[at : at + 2])) in table:
                parts[at : at + 2] = pair, ""
        weight.redescribe(name=".".join(filter(None, (table.get(part, part) for part in parts))))


def _in_vision(parts: list[str], names: Mapping[str, str]) -> str:
    if parts[0] == "layers":
        del parts[1]  # the number of the stack
    elif (module := ".".join(parts[:2])) in names:
        parts[:2] = [module]
    return ".".join(names.get(part, part) for part in parts)


def adapter_name(projection: str, half: str) -> str:
    """PEFT's name for the half "A" or "B" of the adapter of this weight."""
    return f"{PEFT_PREFIX}{projection.removesuffix('weight')}lora_{half}.weight"


def token_rows_name(table: str) -> str:
    """PEFT's name for the trained rows of this embedding or head."""
    return f"{PEFT_PREFIX}{table.removesuffix('weight')}token_adapter.trainable_tokens_delta"


def embedding_name(family_names: Mapping[str, str]) -> str:
    return family_names.get("embedding", _NAMES["embedding"])
