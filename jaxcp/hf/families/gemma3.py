"""Gemma 3's language model: windows with a RoPE of their own in most layers, and norms on both sides of each half."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults, Ropes
from jaxcp.hf.families.base import Layers, Positive, WindowedFamily, Wrapper
from jaxcp.hf.weights.layout import LLAVA_VISION, CheckpointLayout
from jaxcp.kernels.experts.interface import Activation
from jaxcp.models.spec import FeedForwardSpec, ModelSpec


class Gemma3(WindowedFamily):
    architecture = "Gemma3ForCausalLM"
    layer_traits = {"norm_outputs": True}
    norm_plus_one = True
    wrapper = Wrapper(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        "language_model.model.",
        loads_whole=True,
        ignores=("final_logit_softcapping",),
    )
    rope = RopeDefaults(1000000.0, sliding_theta=10000.0, sliding_key="rope_local_base_freq")
    names: ClassVar[dict[str, str]] = {"feed_forward_norm": "pre_feedforward_layernorm"}
    checkpoint_layout = CheckpointLayout(pass_through=LLAVA_VISION)

    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    pad_token_id: Whole | None = 0
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_act: Any = None  # transformers doesn't read it
    attention_bias: bool = False
    query_pre_attn_scalar: Count = 256
    sliding_window_pattern: Count = 6
    attn_logit_softcapping: None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal[False] | None = False

    def attention_options(self) -> dict[str, Any]:
        self.require_divides("num_attention_heads", "hidden_size")  # or transformers would not load the result
        return super().attention_options() | {"qk_norm": True, "scale": self.query_pre_attn_scalar**-0.5}

    def feed_forward(self, layer: int) -> FeedForwardSpec:
        return FeedForwardSpec(self.intermediate_size, activation=Activation("gelu_tanh"))

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def spec(self, ropes: Ropes) -> ModelSpec:
        return replace(
            super().spec(ropes), embedding_scale=self.hidden_size**0.5, logit_cap=self.final_logit_softcapping
        )
