"""Gemma 4's language model: wider heads where there is no window, and last layers that may reuse earlier keys.

The small ones have per-layer embeddings, and one has experts beside each feed-forward.
"""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults, Ropes
from jaxcp.hf.families.base import Layers, Positive, WindowedFamily, Wrapper
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.kernels.experts.interface import Activation
from jaxcp.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerEmbeddingSpec,
    LayerSpec,
    ModelSpec,
    RouterSpec,
)

_ENCODERS = ("model.vision_tower.", "model.audio_tower.", "model.embed_vision.", "model.embed_audio.")
_GELU = Activation("gelu_tanh")
Heads = dict[Literal["head_dim", "num_key_value_heads"], Count]
ZeroOrMore = Annotated[Whole, Field(ge=0)]


class Gemma4(WindowedFamily):
    architecture = "Gemma4ForCausalLM"
    wrapper = Wrapper("gemma4", "Gemma4ForConditionalGeneration", loads_whole=True)
    lora_has_default = True
    inert = ("expert_intermediate_size",)
    rope = RopeDefaults(1000000.0, {"rope_type": "proportional", "partial_rotary_factor": 0.25}, sliding_theta=10000.0)
    names: ClassVar[dict[str, str]] = {"feed_forward_norm": "pre_feedforward_layernorm", "Experts": "", "shared": "mlp"}
    names |= {"router": "router", "router.weight": "router.proj.weight"}
    checkpoint_layout = CheckpointLayout(experts="fused", pass_through=_ENCODERS)
    attention_traits = {"qk_norm": True, "value_norm": True}

    vocab_size: Count = 262144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Layers = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str | int, Heads] | None = None  # in place of those two
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    pad_token_id: Whole | None = 0
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    sliding_window: Count | None = 512
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: ZeroOrMore | None = 256
    attention_k_eq_v: bool = False
    num_kv_shared_layers: ZeroOrMore = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def resolve_rope(self, own: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], Ropes]:
        """No release of `transformers` reads the old spelling here."""
        fields, ropes = super().resolve_rope(own, overrides)
        return {"rope_parameters": fields["rope_parameters"]}, ropes

    def resolved(self) -> dict[str, Any]:
        heads = {str(layer): own for layer in range(self.num_hidden_layers) if (own := self._own_heads(layer))}
        return super().resolved() | {"per_layer_config": heads}

    def slides(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def window(self, layer: int) -> int | None:
        """The last layer has none, whatever the config says."""
        window = super().window(layer)
        return None if layer == self.num_hidden_layers - 1 else window

    def feed_forward(self, layer: int) -> FeedForwardSpec | ExpertsSpec:
        is_wide = self.use_double_wide_mlp and layer >= self.num_hidden_layers - self.num_kv_shared_layers
        dense = FeedForwardSpec(self.intermediate_size * (1 + is_wide), activation=_GELU)
        if not self.enable_moe_block:
            return dense
        if not (self.moe_intermediate_size and self.top_k_experts and self.top_k_experts <= (self.num_experts or 0)):
            raise ValueError("enable_moe_block needs moe_intermediate_size, num_experts, and no more top_k_experts")
        router = RouterSpec(self.num_experts or 0, self.top_k_experts, norm_eps=self.rms_norm_eps)
        return ExpertsSpec(
            router, FeedForwardSpec(self.moe_intermediate_size, activation=_GELU), dense, norm=self.norm()
        )

    def layers(self, ropes: Ropes) -> list[LayerSpec]:
        layers, first = super().layers(ropes), self.num_hidden_layers - self.num_kv_shared_layers
        attentions = [self._attention_of(number, layer) for number, layer in enumerate(layers)]
        for kind, slides in enumerate((False, True)):
            numbers = [number for number, layer in enumerate(layers) if (layer.window is not None) == slides]
            if len({attentions[number] for number in numbers}) > 1:
                raise ValueError("per_layer_config must give all layers of one type the same heads")
            earlier, later = [n for n in numbers if n < first], [n for n in numbers if n >= first]
            if later and not earlier:
                raise ValueError(f"num_kv_shared_layers leaves layer {later[0]} no earlier layer of its type")
            for number in (earlier[-1], *later) if later else ():
                attentions[number] = replace(attentions[number], shared_keys=kind, reuses_keys=number >= first)
        traits: dict[str, Any] = {
            "norm_outputs": True,
            "scaled": True,
            "embedding_dim": self.hidden_size_per_layer_input or 0,
        }
        return [replace(layer, mixer=each, **traits) for layer, each in zip(layers, attentions, strict=True)]

    def spec(self, ropes: Ropes) -> ModelSpec:
        dim, vocab = self.hidden_size_per_layer_input, self.vocab_size_per_layer_input
        if dim and vocab < self.vocab_size:
            raise ValueError(
                f"vocab_size_per_layer_input is {vocab}. It must be vocab_size, {self.vocab_size}, or more"
            )
        return replace(
            super().spec(ropes),
            embedding_scale=self.hidden_size**0.5,
            layer_embedding=LayerEmbeddingSpec(vocab, dim, self.num_hidden_layers) if dim else None,
            logit_cap=self.final_logit_softcapping,
        )

    def _attention_of(self, number: int, layer: LayerSpec) -> AttentionSpec:
        usual, own = layer.mixer, self._own_heads(number)
        assert isinstance(usual, AttentionSpec)
        dim, kv_heads = own.get("head_dim", usual.head_dim), own.get("num_key_value_heads", usual.kv_heads)
        if dim % 2 or usual.heads % kv_heads:
            raise ValueError(f"layer {number} needs an even head_dim, and key/value heads that divide {usual.heads}")
        are_equal = self.attention_k_eq_v and layer.window is None
        return replace(usual, head_dim=dim, kv_heads=kv_heads, scale=1.0, keys_as_values=are_equal)

    def _own_heads(self, layer: int) -> Heads:
        if "per_layer_config" in self.model_fields_set:
            return next((own for key, own in (self.per_layer_config or {}).items() if int(key) == layer), {})
        heads: Heads = {"head_dim": self.global_head_dim}
        if self.attention_k_eq_v and self.num_global_key_value_heads:
            heads["num_key_value_heads"] = self.num_global_key_value_heads
        return heads if self.window(layer) is None else {}
