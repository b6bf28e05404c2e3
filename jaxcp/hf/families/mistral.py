"""Mistral, which has a sliding window, and Mixtral, which adds experts."""

from typing import ClassVar

from jaxcp.config.fields import Count
from jaxcp.hf.config.rope import RopeDefaults
from jaxcp.hf.families.base import ExpertsFamily, Positive, WindowedFamily, Zero
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.models.spec import ExpertsSpec, FeedForwardSpec

_PUBLISHED = (("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3"))


class Mistral(WindowedFamily):
    architecture = "MistralForCausalLM"

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072


class Mixtral(ExpertsFamily):
    architecture = "MixtralForCausalLM"
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    rope = RopeDefaults(1000000.0)
    checkpoint_layout = CheckpointLayout(modules=_PUBLISHED)

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    router_jitter_noise: Zero = 0.0

    def feed_forward(self, layer: int) -> ExpertsSpec:
        return ExpertsSpec(self.router(self.num_local_experts), FeedForwardSpec(self.intermediate_size))

    def window(self, layer: int) -> int | None:
        return self.sliding_window
