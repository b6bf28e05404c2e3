"""Mistral: a sliding window."""

from jaxcp.config.fields import Count
from jaxcp.hf.families.base import Family, WindowTypes


class Mistral(Family):
    architecture = "MistralForCausalLM"

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096
    layer_types: WindowTypes = None

    def window(self, layer: int) -> int | None:
        if self.layer_types is None:
            return self.sliding_window
        return self.window_by_type(layer, self.layer_types, self.sliding_window)
