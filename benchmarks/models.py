"""The small models that the benchmarks share: SmolLM2-135M's width and vocabulary, with a few layers of each family."""

LLAMA = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rope_theta": 100000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_SHARED = {key: value for key, value in LLAMA.items() if key not in ("rope_theta", "rms_norm_eps")} | {"head_dim": 64}
_EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 4}
FAMILIES = {
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 384, "norm_topk_prob": True},
    "gpt_oss": _EXPERTS | {"intermediate_size": 384},
    "qwen3_5_text": {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "nemotron_h": _EXPERTS
    | {"hybrid_override_pattern": "MEM-M*", "num_hidden_layers": 6, "tie_word_embeddings": False}
    | {"mamba_num_heads": 16, "n_groups": 2, "moe_intermediate_size": 384, "moe_shared_expert_intermediate_size": 768},
}
_INDEXED = _EXPERTS | {"moe_intermediate_size": 384, "q_lora_rank": 192, "qk_rope_head_dim": 32}
_INDEXED |= {"index_topk": 512, "index_n_heads": 4, "index_head_dim": 64}
SPARSE = {
    "glm_moe_dsa": _INDEXED
    | {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 32, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 128, "qk_nope_head_dim": 96, "v_head_dim": 128},
    "deepseek_v4": _INDEXED
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128, "intermediate_size": 384}
    | {"o_groups": 2, "o_lora_rank": 192, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1},
}
MODELS = {"llama": LLAMA} | {kind: _SHARED | {"model_type": kind} | own for kind, own in (FAMILIES | SPARSE).items()}
SEEING = {  # Qwen3-VL's proportions
    "model_type": "qwen3_vl",
    "text_config": {key: value for key, value in _SHARED.items() if key != "model_type"},
    "vision_config": {"depth": 4, "hidden_size": 256, "intermediate_size": 1024, "num_heads": 4, "out_hidden_size": 576}
    | {"deepstack_visual_indexes": [1]},
    "tie_word_embeddings": True,
    "image_token_id": 0,
}
IMAGE_SIZES = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 1024, "longest_edge": 2**24}}
TOKEN_SIDE = 32  # pixels

# For the check on a GPU: one of each family, with as little to compile as will reach each of its kernels.
_TINY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1, "head_dim": 64}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
_FEW_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTANET = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 256}
_DELTANET |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_LATENT = _FEW_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "n_group": 1,
    "topk_group": 1,
}
# Every key is chosen here. Otherwise rounding would change the choices, and with them the gradient.
_ALL_KEYS = {"index_topk": 1024, "index_n_heads": 4}
_DELTANET_EXPERTS = _DELTANET | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTANET_EXPERTS |= {"shared_expert_intermediate_size": 64}
_QWEN4 = {"layer_types": ["linear_attention", "indexed_attention"], "indexer_n_heads": 4, "hc_lowrank": 64}
_TINY_FAMILIES = {
    "qwen4_moe_text": _DELTANET_EXPERTS | _QWEN4,
    "qwen4_text": _DELTANET | _QWEN4,
    "qwen3_next": _DELTANET_EXPERTS,
    "gemma4_text": {"num_hidden_layers": 2, "sliding_window": 200, "hidden_size_per_layer_input": 64}
    | {"vocab_size_per_layer_input": 256, "final_logit_softcapping": 30.0},
    "glm4_moe_lite": _LATENT,
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "bos_token_id": 1, "eos_token_id": 2},
    "ministral3": {},
    "deepseek_v4": _FEW_EXPERTS
    | _ALL_KEYS
    | {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_key_value_heads": 1}
    | {"q_lora_rank": 64, "o_groups": 2, "o_lora_rank": 64},
    "glm_moe_dsa": _LATENT | _ALL_KEYS,
    "deepseek_v32": _LATENT | _ALL_KEYS,
    "deepseek_v3": _LATENT,
    "nemotron_h": _FEW_EXPERTS
    | {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3, "moe_shared_expert_intermediate_size": 64}
    | {"mamba_num_heads": 4, "n_groups": 2},
    "qwen3_5_moe_text": _DELTANET_EXPERTS,
    "qwen3_5_text": _DELTANET,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2},
    "qwen3_moe": _FEW_EXPERTS,
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    | {"first_k_dense_replace": 0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": {"sliding_window": 200, "layer_types": ["sliding_attention"]},
    "olmo3": {"layer_types": ["full_attention"], "eos_token_id": 2},
    "smollm3": {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2},
    "phi3": {"pad_token_id": 3, "eos_token_id": 2},
    "qwen3": {"head_dim": 128},
    "qwen2": {},
    "mistral": {"sliding_window": 200},
    "llama": {},
}
TINY_FOR_GPUS = {kind: _TINY | {"model_type": kind} | fields for kind, fields in _TINY_FAMILIES.items()}
TINY_FOR_GPUS["qwen3_vl"] = SEEING | {  # the published vision encoders' heads have 72 features
    "text_config": _TINY,
    "vision_config": {"depth": 1, "hidden_size": 144, "intermediate_size": 192, "num_heads": 2, "out_hidden_size": 128}
    | {"deepstack_visual_indexes": [0]},
}
