"""Qwen3-MoE: Qwen3's attention, with experts."""

from typing import ClassVar, Literal

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.families.base import ExpertsFamily, Layers
from jaxcp.hf.families.qwen import Qwen3
from jaxcp.models.spec import ExpertsSpec, FeedForwardSpec


class Qwen3Moe(ExpertsFamily, Qwen3):
    architecture = "Qwen3MoeForCausalLM"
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
        return (self.sliding_window or None) if self.use_sliding_window else None
