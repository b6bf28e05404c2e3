"""MiniMax-M2: Mixtral's layout, with sigmoid routing, norms over all queries and all keys, and partial RoPE."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxcp.config.fields import Count
from jaxcp.hf.config.rope import RopeDefaults, Ropes
from jaxcp.hf.families.base import Layers, Positive
from jaxcp.hf.families.mistral import Mixtral
from jaxcp.hf.weights.names import CORRECTION_BIAS
from jaxcp.models.spec import ExpertsSpec, FeedForwardSpec

One = Annotated[float, Field(ge=1, le=1)]


class MiniMaxM2(Mixtral):
    architecture = "MiniMaxM2ForCausalLM"
    attention_traits = {"wide_qk_norm": True}
    inert = ("mlp_intermediate_size", "mtp_transformer_layers", "num_mtp_modules", "use_mtp", "shared_moe_mode")
    lora_has_default = False
    dropped = ("auto_map",)
    rope = RopeDefaults(5000000.0, rotated=1.0)
    names: ClassVar[dict[str, str]] = {"router.correction_bias": CORRECTION_BIAS}

    vocab_size: Count = 200064
    hidden_size: Count = 3072
    intermediate_size: Count = 1536
    num_hidden_layers: Layers = 62
    num_attention_heads: Count = 48
    head_dim: Count | None = 128
    rotary_dim: Count | None = None
    max_position_embeddings: Count = 196608
    rms_norm_eps: Positive = 1e-6
    sliding_window: None = None
    num_local_experts: Count = 256
    num_experts_per_tok: Count = 8
    output_router_logits: Literal[False] = False  # `transformers` would balance by a softmax that no router computes
    # The published config states these.
    attn_type_list: list[Literal[1]] | None = None
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    shared_intermediate_size: Literal[0] = 0
    layernorm_full_attention_beta: One = 1.0
    layernorm_linear_attention_beta: One = 1.0
    layernorm_mlp_beta: One = 1.0

    def resolve_rope(self, own: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], Ropes]:
        part = {"partial_rotary_factor": self.rotary_dim / self.resolved()["head_dim"]} if self.rotary_dim else {}
        return super().resolve_rope(part | own, (part if "rotary_dim" in overrides else {}) | overrides)

    def feed_forward(self, layer: int) -> ExpertsSpec:
        router = self.router(self.num_local_experts, scores="sigmoid")
        return ExpertsSpec(router, FeedForwardSpec(self.intermediate_size))
