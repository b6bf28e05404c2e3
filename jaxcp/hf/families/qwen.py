"""Qwen2 and Qwen2.5, which have biases on queries, keys and values, and Qwen3, which norms queries and keys."""

from typing import Annotated

from pydantic import Field

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.families.base import Family, WindowTypes


class Qwen2(Family):
    architecture = "Qwen2ForCausalLM"

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Annotated[Whole, Field(ge=0)] | None = 4096
    max_window_layers: Whole = 28
    layer_types: WindowTypes = None

    def attention_options(self) -> dict[str, bool]:
        return {"qkv_bias": True}

    def window(self, layer: int) -> int | None:
        window = (self.sliding_window or None) if self.use_sliding_window else None
        if self.layer_types is None:
            return window if layer >= self.max_window_layers else None
        return self.window_by_type(layer, self.layer_types, window)


class Qwen3(Qwen2):
    architecture = "Qwen3ForCausalLM"

    head_dim: Count | None = 128
    attention_bias: bool = False

    def attention_options(self) -> dict[str, bool]:
        return {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias, "qk_norm": True}
