"""Nemotron-H: each layer is one of Mamba-2 (M), attention (*), a feed-forward (-) and experts (E), in any pattern."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxcp.config.fields import Count
from jaxcp.errors import brief
from jaxcp.hf.config.rope import Ropes
from jaxcp.hf.families.base import MOST_LAYERS, GroupedExpertsFamily, Layers, Positive, Zero
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.kernels.experts.interface import Activation
from jaxcp.models.spec import AttentionSpec, ExpertsSpec, FeedForwardSpec, LayerSpec, MambaSpec, ModelSpec, NormSpec

_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_SQUARED_RELU = Activation("relu_squared", inputs=1)
Limit = Annotated[float, Field(ge=0, allow_inf_nan=True)] | dict[Literal["__float__"], Literal["Infinity"]]


class NemotronH(GroupedExpertsFamily):
    architecture = "NemotronHForCausalLM"
    aliases: ClassVar[dict[str, str]] = {
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_min": "time_step_min",
        "mamba_dt_max": "time_step_max",
        "mamba_dt_limit": "time_step_limit",
        "mamba_dt_init_floor": "time_step_floor",
        "mamba_conv_bias": "use_conv_bias",
    }
    inert = (  # transformers reads none of these in a training step
        *("expand", "mamba_expand", "chunk_size", "mamba_chunk_size", "use_mamba_kernels", "mamba_proj_bias"),
        *("mamba_ssm_cache_dtype", "residual_in_fp32", "norm_eps", "time_step_rank", "attention_head_dim"),
        *("attention_bias", "sliding_window", "rope_theta", "partial_rotary_factor", "num_logits_to_keep"),
        *("moe_shared_expert_overlap", "num_nextn_predict_layers", "mtp_layers_block_type"),
        *("mtp_hybrid_override_pattern", "mamba_num_groups", "mamba_state_dim", "num_query_groups"),
    )
    dropped = ("auto_map",)  # the code that it names is neither run nor copied
    rope = None
    names: ClassVar[dict[str, str]] = {
        "embedding": "model.embeddings.weight",
        "final_norm": "model.norm_f",
        "shared": "shared_experts",
        "ups": "up_proj",
        **dict.fromkeys(("mixer_norm", "feed_forward_norm"), "norm"),
        **dict.fromkeys(("Attention", "Mamba", "FeedForward", "Experts"), "mixer"),
    }
    checkpoint_layout = CheckpointLayout("backbone.", pass_through=("mtp.",))
    lora_targets = ("q_proj", "k_proj", "v_proj", "o_proj")
    lora_has_default = True
    lora_refused = ("out_proj",)

    vocab_size: Count = 131072
    intermediate_size: Count = 21504
    hybrid_override_pattern: str = Field("ME*-", pattern=r"^[ME*-]+$", max_length=MOST_LAYERS)
    num_hidden_layers: Layers = 4
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 4096
    layer_norm_epsilon: Positive = 1e-5
    hidden_dropout: Zero = 0.0
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: Count = 128
    conv_kernel: Count = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_min: Positive = 0.001
    time_step_max: Positive = 0.1
    time_step_floor: float = Field(1e-4, ge=0)
    time_step_limit: list[Limit] = Field([0.0, math.inf], min_length=2, max_length=2)
    rescale_prenorm_residual: bool = True
    n_routed_experts: Count = 8
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None

    @classmethod
    def resolve_aliases(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The layers become a pattern, which every reader of these configs takes."""
        fields = super().resolve_aliases(fields)
        if (types := fields.pop("layers_block_type", None)) is not None:
            if not isinstance(types, list) or not all(str(kind) in _LETTERS for kind in types):
                raise ValueError(f"layers_block_type is {brief(types)}. It must be a list of {', '.join(_LETTERS)}")
            fields["hybrid_override_pattern"] = "".join(_LETTERS[kind] for kind in types)
        if isinstance(pattern := fields.get("hybrid_override_pattern"), str):
            fields["num_hidden_layers"] = len(pattern)
        return fields

    def spec(self, ropes: Ropes) -> ModelSpec:
        if self.num_hidden_layers != len(self.hybrid_override_pattern):
            raise ValueError(
                f"num_hidden_layers is {self.num_hidden_layers}, but hybrid_override_pattern is "
                f"{brief(self.hybrid_override_pattern)}. Give the pattern alone, with a letter for each layer"
            )
        # In transformers this family's embedding is never tied and knows no padding.
        return replace(super().spec(ropes), tied=False, pad_id=None)

    def norm(self) -> NormSpec:
        return NormSpec(self.layer_norm_epsilon)

    def layer(self, number: int, attention: AttentionSpec) -> LayerSpec:
        letter = self.hybrid_override_pattern[number]
        if letter in "M*":
            return LayerSpec(self._mamba() if letter == "M" else attention, None)
        return LayerSpec(None, self._experts() if letter == "E" else self._dense(self.intermediate_size))

    def _dense(self, width: int) -> FeedForwardSpec:
        return FeedForwardSpec(width, self.mlp_bias, _SQUARED_RELU)

    def _mamba(self) -> MambaSpec:
        self.require_divides("n_groups", "mamba_num_heads")
        least, most = (math.inf if isinstance(limit, dict) else limit for limit in self.time_step_limit)
        return MambaSpec(
            heads=self.mamba_num_heads,
            groups=self.n_groups,
            key_dim=self.ssm_state_size,
            value_dim=self.mamba_head_dim,
            kernel_size=self.conv_kernel,
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
            step_limits=(least, most),
            first_steps=(self.time_step_min, self.time_step_max, self.time_step_floor),
            first_out_scale=self.num_hidden_layers**-0.5 if self.rescale_prenorm_residual else None,
        )

    def _experts(self) -> ExpertsSpec:
        expert = FeedForwardSpec(self.moe_intermediate_size, activation=_SQUARED_RELU)
        shared = self._dense(self.moe_shared_expert_intermediate_size)
        return ExpertsSpec(
            self.grouped_router(), expert, shared, latent=self.moe_latent_size, latent_bias=self.mlp_bias
        )
