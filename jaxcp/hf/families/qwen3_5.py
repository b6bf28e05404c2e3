"""Qwen3.5's language model: Gated DeltaNet in most layers, and gated attention with partial RoPE in the rest.

Qwen3-Next came before it, and differs in having fused projections.
"""

from dataclasses import replace
from typing import Literal

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults
from jaxcp.hf.families.base import EXPERT_NAMES, ExpertsFamily, Family, Layers, Wrapper
from jaxcp.hf.vision.encoders import Qwen35Vision
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.models.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, FeedForwardSpec, LayerSpec


class Qwen35(Family):
    architecture = "Qwen3_5ForCausalLM"
    attention_traits = {"qk_norm": True, "gated": True}
    norm_plus_one = True
    wrapper = Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", vision=Qwen35Vision)
    inert = (  # transformers reads none of these
        *("mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
        *("mlp_only_layers", "norm_topk_prob", "decoder_sparse_step"),
    )
    # Text has the same position along all of M-RoPE's axes, so only the vision encoder reads its sections.
    rope = RopeDefaults(rotated=0.25, inert=("mrope_section", "mrope_interleaved"))
    checkpoint_layout = CheckpointLayout(experts="fused", pass_through=("model.visual.", "mtp."))

    vocab_size: Count = 248320
    intermediate_size: Count = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32

    def layer(self, number: int, attention: AttentionSpec) -> LayerSpec:
        if self.layer_types is None:
            attends = (number + 1) % self.full_attention_interval == 0
        else:
            attends = self.type_of(number, self.layer_types) != "linear_attention"
        return LayerSpec(attention if attends else self.delta_net(), self.feed_forward(number), **self.layer_traits)

    def delta_net(self) -> DeltaNetSpec:
        self.require_divides("linear_num_key_heads", "linear_num_value_heads")
        return DeltaNetSpec(
            heads=self.linear_num_value_heads,
            groups=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            kernel_size=self.linear_conv_kernel_dim,
        )


class Qwen35Moe(Qwen35, ExpertsFamily):
    architecture = "Qwen3_5MoeForCausalLM"
    wrapper = Wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", vision=Qwen35Vision)

    hidden_size: Count = 2048
    num_hidden_layers: Layers = 40
    num_key_value_heads: Count | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512

    def feed_forward(self, layer: int) -> FeedForwardSpec | ExpertsSpec:
        expert, shared = map(FeedForwardSpec, (self.moe_intermediate_size, self.shared_expert_intermediate_size))
        return ExpertsSpec(
            self.router(self.num_experts, normalized=self.normalizes()), expert, shared, shared_gate=True
        )

    def normalizes(self) -> bool:
        return True


class Qwen3Next(Qwen35Moe):
    architecture = "Qwen3NextForCausalLM"
    lora_expert_names = EXPERT_NAMES
    wrapper = None  # type: ignore[assignment]
    rope = RopeDefaults(rotated=0.25)
    checkpoint_layout = CheckpointLayout(pass_through=("mtp.",))

    vocab_size: Count = 151936
    intermediate_size: Count = 5632
    num_hidden_layers: Layers = 48
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Whole] | None = None

    def feed_forward(self, layer: int) -> FeedForwardSpec | ExpertsSpec:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return FeedForwardSpec(self.intermediate_size)
        return super().feed_forward(layer)

    def normalizes(self) -> bool:
        return self.norm_topk_prob

    def delta_net(self) -> DeltaNetSpec:
        return replace(super().delta_net(), fused=True)
