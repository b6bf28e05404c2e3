"""Phi-3, Phi-3.5 and Phi-4: fused projections, and RoPE that may be partial or LongRoPE."""

from typing import Literal

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults
from jaxcp.hf.families.base import Family, Positive, Zero
from jaxcp.models.spec import FeedForwardSpec


class Phi3(Family):
    architecture = "Phi3ForCausalLM"
    attention_traits = {"fused": True}
    inert = ("full_attn_mod", "interpolate_factor")  # transformers reads neither
    dropped = ("auto_map",)  # the code that it names is neither run nor copied
    rope = RopeDefaults(rotated=1.0, longrope_from=4096)
    lora_targets = ("qkv_proj",)

    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = 1e-5
    pad_token_id: Whole | None = 32000
    sliding_window: Count | None = None
    resid_pdrop: Zero = 0.0
    embd_pdrop: Zero = 0.0
    lm_head_bias: Literal[False] = False

    def feed_forward(self, layer: int) -> FeedForwardSpec:
        return FeedForwardSpec(self.intermediate_size, fused=True)

    def window(self, layer: int) -> int | None:
        return self.sliding_window
