"""Qwen2 and Qwen2.5, which have biases on queries, keys and values, and Qwen3, which norms queries and keys.

Qwen3-MoE adds experts. Qwen3-VL's language models are those two with M-RoPE.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults
from jaxcp.hf.families.base import EXPERT_NAMES, ExpertsFamily, Layers, WindowedFamily, Wrapper
from jaxcp.hf.vision.encoders import Qwen3VLVision
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.models.spec import ExpertsSpec, FeedForwardSpec

_M_ROPE = RopeDefaults(500000.0, inert=("mrope_section", "mrope_interleaved"))  # the vision encoder reads those


class Qwen2(WindowedFamily):
    architecture = "Qwen2ForCausalLM"
    attention_traits = {"qkv_bias": True}

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Annotated[Whole, Field(ge=0)] | None = 4096
    max_window_layers: Whole = 28

    def slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen3(Qwen2):
    architecture = "Qwen3ForCausalLM"
    attention_traits = {"qk_norm": True}

    head_dim: Count | None = 128
    attention_bias: bool = False


class Qwen3Moe(ExpertsFamily, Qwen3):
    architecture = "Qwen3MoeForCausalLM"
    lora_expert_names: ClassVar[tuple[str, ...]] = EXPERT_NAMES
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}

    vocab_size: Count = 151936
    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: Layers = 24
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    max_position_embeddings: Count = 32768
    num_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Whole] | None = None
    use_qk_norm: Literal[True] = True  # Qwen3-Coder states these two
    shared_expert_intermediate_size: Literal[0] = 0

    def feed_forward(self, layer: int) -> FeedForwardSpec | ExpertsSpec:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super().feed_forward(layer)
        router = self.router(self.num_experts, normalized=self.norm_topk_prob)
        return ExpertsSpec(router, FeedForwardSpec(self.moe_intermediate_size))

    def window(self, layer: int) -> int | None:
        """Unlike Qwen3's, it holds in every layer."""
        return self.window_in_use()


class Qwen3VL(Qwen3):
    wrapper = Wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration", vision=Qwen3VLVision, inseparable="qwen3_vl_text")
    rope = _M_ROPE
    checkpoint_layout = CheckpointLayout(pass_through=("model.visual.",))

    max_position_embeddings: Count = 128000
    use_sliding_window: Literal[False] = False
    layer_types: list[Literal["full_attention"]] | None = None  # type: ignore[assignment]


class Qwen3VLMoe(Qwen3Moe):
    wrapper = Wrapper(
        "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", vision=Qwen3VLVision, inseparable="qwen3_vl_moe_text"
    )
    rope = _M_ROPE
    checkpoint_layout = CheckpointLayout(experts="transposed", pass_through=("model.visual.",))
    lora_expert_names = ()

    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    max_position_embeddings: Count = 128000
    use_sliding_window: Literal[False] = False
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    norm_topk_prob: Literal[True] = True
