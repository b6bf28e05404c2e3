"""What the families have in common. Fields and their defaults are those of the config classes in `transformers`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults, Ropes, resolve_rope
from jaxcp.hf.vision.encoders import VisionFamily
from jaxcp.hf.weights.layout import WRAPPED, CheckpointLayout
from jaxcp.models.mixers.rope import LongRope, Rope
from jaxcp.models.spec import AttentionSpec, ExpertsSpec, FeedForwardSpec, LayerSpec, ModelSpec, NormSpec, RouterSpec

MOST_LAYERS = 4096
_TOOLS = ("modelopt", "compressed-tensors")
_FLOAT_FORMATS = ("NVFP4", "FP8", "nvfp4-pack-quantized", "float-quantized")
EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")
Layers = Annotated[Count, Field(le=MOST_LAYERS)]
Positive = Annotated[float, Field(gt=0)]
Zero = Annotated[float | None, Field(ge=0, le=0)]


class Wrapper(NamedTuple):
    """The model with a vision encoder that has a family as its `text_config`."""

    model_type: str
    architecture: str
    prefix: str = WRAPPED  # of the language model's tensors, as published
    loads_whole: bool = False  # whether `AutoModelForCausalLM` gives this class, and not the language model alone
    vision: type[VisionFamily] | None = None  # None if it can only be copied
    inseparable: str | None = None  # its `text_config`'s `model_type`, if no class of `transformers` has that alone
    ignores: tuple[str, ...] = ()  # fields that only the language model's own class reads


class Family(BaseModel):
    """The methods raise `ValueError` for fields that contradict each other."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    architecture: ClassVar[str]
    wrapper: ClassVar[Wrapper | None] = None
    aliases: ClassVar[dict[str, str]] = {}  # other names of fields
    inert: ClassVar[tuple[str, ...]] = ()  # fields that can't change a training step
    dropped: ClassVar[tuple[str, ...]] = ()  # fields that are not true of the saved model
    quantizations: ClassVar[tuple[str, ...]] = ("fp8", *_TOOLS)
    rope: ClassVar[RopeDefaults | None] = RopeDefaults()
    names: ClassVar[dict[str, str]] = {}  # of modules, where they are not those in `jaxcp.hf.weights.names`
    checkpoint_layout: ClassVar[CheckpointLayout] = CheckpointLayout()
    lora_targets: ClassVar[tuple[str, ...]] = ("q_proj", "v_proj")  # PEFT's default, if any; a model may lack some
    lora_has_default: ClassVar[bool] = False  # whether PEFT takes those beside `target_parameters` too
    # The names of modules that PEFT takes for the experts' gate, up and down, since `transformers` once had them.
    lora_expert_names: ClassVar[tuple[str, ...]] = ()
    lora_refused: ClassVar[tuple[str, ...]] = ()  # by PEFT
    attention_traits: ClassVar[dict[str, bool]] = {}  # options of `AttentionSpec` that no field changes
    layer_traits: ClassVar[dict[str, Any]] = {}  # the same for `LayerSpec`
    norm_plus_one: ClassVar[bool] = False

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count
    num_hidden_layers: Layers = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    initializer_range: float = Field(0.02, ge=0, le=1)
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    pad_token_id: Whole | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_dropout: Zero = 0.0
    is_causal: Literal[True] | None = None
    quantization_config: dict[str, Any] | None = None

    @field_validator("quantization_config")
    @classmethod
    def _can_be_dequantized(cls, settings: dict[str, Any] | None) -> dict[str, Any] | None:
        if settings and settings.get("quant_method") not in cls.quantizations:
            raise ValueError(f"It must have the quant_method {' or '.join(cls.quantizations)}")
        kind = (
            settings and settings["quant_method"] in _TOOLS and (settings.get("quant_algo") or settings.get("format"))
        )
        if kind and kind not in _FLOAT_FORMATS:  # integers, sparsity and smoothed inputs would be misread
            raise ValueError(f"Its format is {kind}, and must be one of {', '.join(_FLOAT_FORMATS)}")
        return settings

    @classmethod
    def resolve_aliases(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Each field under its own name. An alias wins, as in `transformers`."""
        own = {key: value for key, value in fields.items() if key not in cls.aliases}
        return own | {name: fields[alias] for alias, name in cls.aliases.items() if fields.get(alias) is not None}

    def resolve_rope(self, own: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], Ropes]:
        assert self.rope
        return resolve_rope(own, overrides, self.rope, self.max_position_embeddings)

    def attention_options(self) -> dict[str, Any]:
        """In a family that has `attention_bias`, all four projections follow it."""
        return dict.fromkeys(("qkv_bias", "out_bias"), getattr(self, "attention_bias", False)) | self.attention_traits

    def feed_forward(self, layer: int) -> FeedForwardSpec | ExpertsSpec:
        return FeedForwardSpec(self.intermediate_size)

    def window(self, layer: int) -> int | None:
        return None

    def layer(self, number: int, attention: AttentionSpec) -> LayerSpec:
        return LayerSpec(attention, self.feed_forward(number), self.window(number), **self.layer_traits)

    def layers(self, ropes: Ropes) -> list[LayerSpec]:
        attention, layers = self._attention(ropes), []
        for number in range(self.num_hidden_layers):
            local = ropes.sliding is not None and self.window(number) is not None
            layers.append(self.layer(number, replace(attention, rope=ropes.sliding) if local else attention))
        return layers

    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps, self.norm_plus_one)

    def balance(self) -> float:
        return 0.0

    def spec(self, ropes: Ropes) -> ModelSpec:
        if not -self.vocab_size <= (self.pad_token_id or 0) < self.vocab_size:
            raise ValueError(f"pad_token_id is {self.pad_token_id}. It must be below vocab_size, {self.vocab_size}")
        return ModelSpec(
            vocab=self.vocab_size,
            width=self.hidden_size,
            layers=tuple(self.layers(ropes)),
            norm=self.norm(),
            tied=self.tie_word_embeddings,
            max_positions=self.max_position_embeddings,
            init_std=self.initializer_range,
            pad_id=None if self.pad_token_id is None else self.pad_token_id % self.vocab_size,  # -1 is the last token
            balance=self.balance(),
        )

    def resolved(self) -> dict[str, Any]:
        """Fields for which some classes in `transformers` take no null."""
        return {
            "head_dim": self.head_dim or self.hidden_size // self.num_attention_heads,
            "num_key_value_heads": self.num_key_value_heads or self.num_attention_heads,
            "attention_dropout": 0.0,
        }

    def _attention(self, ropes: Ropes) -> AttentionSpec:
        rope, rotated = ropes.full, ropes.rotated
        kv_heads, dim = (self.resolved()[key] for key in ("num_key_value_heads", "head_dim"))
        self.require_divides("num_key_value_heads", "num_attention_heads")
        attention = AttentionSpec(self.num_attention_heads, kv_heads, dim, rope, rotated, **self.attention_options())
        attention = replace(attention, growth=ropes.growth)
        if not attention.rotated_dim or (rope and attention.rotated_dim % 2):
            part = "" if rotated == 1 else " × partial_rotary_factor"
            raise ValueError(
                f"head_dim (or hidden_size ÷ num_attention_heads){part} is {attention.rotated_dim}. "
                "RoPE needs 2, 4, 6, …"
            )
        if isinstance(rope, LongRope) and {len(rope.short_factors), len(rope.long_factors)} != {
            attention.rotated_dim // 2
        }:
            raise ValueError(f"RoPE's short_factor and long_factor must each have {attention.rotated_dim // 2} numbers")
        return attention

    def checked_rope(self, rope: Rope | None, dim: int, key: str) -> Rope:
        """For latent and compressed attention."""
        if rope is None or isinstance(rope, LongRope):
            raise ValueError("the RoPE type is longrope, which this family doesn't have")
        if not dim or dim % 2:
            raise ValueError(f"{key} is {dim}. RoPE needs 2, 4, 6, …")
        return rope

    def require_indexer_rope(self, index_head_dim: int, rotated: int) -> None:
        if index_head_dim < rotated:
            raise ValueError(f"index_head_dim is {index_head_dim}. It must be qk_rope_head_dim, {rotated}, or more")

    def require_divides(self, part: str, whole: str) -> None:
        if getattr(self, whole) % (getattr(self, part) or 1):
            raise ValueError(f"{part} is {getattr(self, part)}. It must divide {whole}, {getattr(self, whole)}")

    def type_of(self, layer: int, types: Sequence[str], key: str = "layer_types") -> str:
        if len(types) != self.num_hidden_layers:
            raise ValueError(f"{key} has {len(types)} entries. It needs num_hidden_layers, {self.num_hidden_layers}")
        return types[layer]


class WindowedFamily(Family):
    """`layer_types` says which layers have the window. Without it, `slides` does."""

    sliding_window: Count | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def slides(self, layer: int) -> bool:
        return True

    def window_in_use(self) -> int | None:
        """Some families have a switch for it, and take a size of 0 too."""
        return (self.sliding_window or None) if getattr(self, "use_sliding_window", True) else None

    def window(self, layer: int) -> int | None:
        if self.layer_types is None:
            return self.window_in_use() if self.slides(layer) else None
        if self.type_of(layer, self.layer_types) != "sliding_attention":
            return None
        if self.window_in_use() is None:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is set and in use")
        return self.window_in_use()


class ExpertsFamily(Family):
    num_experts_per_tok: Count
    output_router_logits: bool = False  # it switches the load-balancing loss on
    router_aux_loss_coef: float = Field(0.001, ge=0)

    def router(self, experts: int, **options: Any) -> RouterSpec:
        if self.num_experts_per_tok > experts:
            raise ValueError(f"num_experts_per_tok is {self.num_experts_per_tok}, and there are {experts} experts")
        return RouterSpec(experts, self.num_experts_per_tok, **options)

    def balance(self) -> float:
        return self.router_aux_loss_coef * self.output_router_logits


class GroupedExpertsFamily(ExpertsFamily):
    """DeepSeek's routing: sigmoid scores, a correction bias, and a choice among the best groups. No balancing loss."""

    n_routed_experts: Count
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def grouped_router(self) -> RouterSpec:
        self.require_divides("n_group", "n_routed_experts")
        in_group = self.n_routed_experts // self.n_group
        if self.topk_group < self.n_group and (in_group < 2 or in_group * self.topk_group < self.num_experts_per_tok):
            raise ValueError(
                f"n_group={self.n_group} leaves {in_group} experts in a group. It needs two or more, and "
                f"topk_group={self.topk_group} groups must hold num_experts_per_tok={self.num_experts_per_tok}"
            )
        return self.router(
            self.n_routed_experts,
            normalized=self.norm_topk_prob,
            scores="sigmoid",
            groups=(self.n_group, self.topk_group),
            scale=self.routed_scaling_factor,
        )

    def balance(self) -> float:
        return 0.0


class SharedExpertsFamily(GroupedExpertsFamily):
    """Routed and shared experts of one width, after some dense layers."""

    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "n_routed_experts"}
    names: ClassVar[dict[str, str]] = {"shared": "shared_experts"}
    lora_expert_names = EXPERT_NAMES

    first_k_dense_replace: Annotated[Whole, Field(ge=0)] = 1
    moe_intermediate_size: Count
    n_shared_experts: Count = 1
    num_experts_per_tok: Count = 8

    def has_experts(self, layer: int) -> bool:
        if (types := getattr(self, "mlp_layer_types", None)) is None:
            return layer >= self.first_k_dense_replace
        return self.type_of(layer, types, "mlp_layer_types") == "sparse"

    def feed_forward(self, layer: int) -> FeedForwardSpec | ExpertsSpec:
        if not self.has_experts(layer):
            return super().feed_forward(layer)
        expert, shared = (FeedForwardSpec(self.moe_intermediate_size * count) for count in (1, self.n_shared_experts))
        return ExpertsSpec(self.grouped_router(), expert, shared)
