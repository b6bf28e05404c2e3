"""Llama, the models that use its class, such as SmolLM2, and those that differ little from it."""

from dataclasses import replace
from typing import Literal

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults
from jaxcp.hf.families.base import Family, Layers, WindowedFamily, Wrapper, Zero
from jaxcp.hf.vision.encoders import Idefics3Vision
from jaxcp.hf.weights.layout import TEXT_MODEL, CheckpointLayout
from jaxcp.models.spec import AttentionSpec, FeedForwardSpec, LayerSpec


class Llama(Family):
    architecture = "LlamaForCausalLM"

    intermediate_size: Count = 11008
    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention_options(self) -> dict[str, bool]:
        self.require_divides("num_attention_heads", "hidden_size")  # or transformers would not load the result
        return super().attention_options()

    def feed_forward(self, layer: int) -> FeedForwardSpec:
        return FeedForwardSpec(self.intermediate_size, self.mlp_bias)


class SmolLM3(Llama, WindowedFamily):
    """Llama, with no RoPE in some layers."""

    architecture = "SmolLM3ForCausalLM"
    inert = ("max_window_layers",)
    rope = RopeDefaults(2000000.0)

    vocab_size: Count = 128256
    hidden_size: Count = 2048
    num_hidden_layers: Layers = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    pad_token_id: Whole | None = 128004
    no_rope_layers: list[Literal[0, 1]] | None = None  # 1 means that the layer has RoPE
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Count | None = None

    def slides(self, layer: int) -> bool:
        return not self._rotates(layer)

    def layer(self, number: int, attention: AttentionSpec) -> LayerSpec:
        return super().layer(number, attention if self._rotates(number) else replace(attention, rope=None))

    def _rotates(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"no_rope_layers needs an entry for each of the {self.num_hidden_layers} layers")
        return bool(self.no_rope_layers[layer])


class Idefics3(Llama):
    """Llama with a SigLIP vision encoder, as SmolVLM is."""

    wrapper = Wrapper(
        "idefics3", "Idefics3ForConditionalGeneration", TEXT_MODEL, vision=Idefics3Vision, inseparable="llama"
    )
    inert = ("perceiver_config", "pixel_shuffle_factor")  # left over from the code that trained it, as the next are
    checkpoint_layout = CheckpointLayout(pass_through=("model.vision_model.", "model.connector."))

    neftune_noise_alpha: Zero = 0.0
    qk_layer_norms: Literal[False] = False
    use_resampler: Literal[False] = False
