"""Qwen3-VL's language models, which are Qwen3's and Qwen3-MoE's with M-RoPE."""

from typing import Literal

from jaxcp.config.fields import Count
from jaxcp.hf.checkpoint_layout import CheckpointLayout
from jaxcp.hf.families.base import Wrapper
from jaxcp.hf.families.qwen import Qwen3
from jaxcp.hf.families.qwen3_moe import Qwen3Moe
from jaxcp.hf.rope import RopeDefaults
from jaxcp.hf.towers import Qwen3VLTower

_ROPE = RopeDefaults(500000.0, inert=("mrope_section", "mrope_interleaved"))  # the tower reads those


class Qwen3VL(Qwen3):
    wrapper = Wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration", tower=Qwen3VLTower, inseparable="qwen3_vl_text")
    rope = _ROPE
    checkpoint_layout = CheckpointLayout(pass_through=("model.visual.",))

    max_position_embeddings: Count = 128000
    use_sliding_window: Literal[False] = False
    layer_types: list[Literal["full_attention"]] | None = None  # type: ignore[assignment]


class Qwen3VLMoe(Qwen3Moe):
    wrapper = Wrapper(
        "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", tower=Qwen3VLTower, inseparable="qwen3_vl_moe_text"
    )
    rope = _ROPE
    checkpoint_layout = CheckpointLayout(experts="transposed", pass_through=("model.visual.",))

    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    max_position_embeddings: Count = 128000
    use_sliding_window: Literal[False] = False
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    norm_topk_prob: Literal[True] = True
