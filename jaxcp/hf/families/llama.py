"""Llama, and the models that use its class, such as SmolLM2."""

from jaxcp.config.fields import Count
from jaxcp.hf.families.base import Family
from jaxcp.models.spec import FeedForwardSpec


class Llama(Family):
    architecture = "LlamaForCausalLM"

    intermediate_size: Count = 11008
    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention_options(self) -> dict[str, bool]:
        self.require_divides("num_attention_heads", "hidden_size")  # or transformers would not load the result
        return {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias}

    def feed_forward(self, layer: int) -> FeedForwardSpec:
        return FeedForwardSpec(self.intermediate_size, self.mlp_bias)
