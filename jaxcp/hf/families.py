"""The model families: what each one's `config.json` may say, and the `ModelSpec` that it means.

Field names and defaults are those of the family's config class in `transformers`.
"""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from jaxcp.config.fields import Count, Whole
from jaxcp.models.rope import Rope
from jaxcp.models.spec import AttentionSpec, FeedForwardSpec, ModelSpec

LayerType = Literal["full_attention", "sliding_attention"]


class Family(BaseModel):
    """What the families have in common."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)
    architecture: ClassVar[str]
    lora_targets: ClassVar[tuple[str, ...]] = ("q_proj", "v_proj")  # PEFT's default

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count
    num_hidden_layers: Annotated[Count, Field(le=4096)] = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    initializer_range: float = Field(0.02, ge=0, le=1)
    rms_norm_eps: float = Field(1e-6, gt=0)
    tie_word_embeddings: bool = False
    pad_token_id: Whole | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_dropout: float | None = Field(0.0, ge=0, le=0)

    def attention_options(self) -> dict[str, bool]:
        return {}

    def feed_forward(self) -> FeedForwardSpec:
        return FeedForwardSpec(self.intermediate_size)

    def windows(self) -> tuple[int | None, ...]:
        return (None,) * self.num_hidden_layers

    def spec(self, rope: Rope) -> ModelSpec:
        return ModelSpec(
            vocab=self.vocab_size,
            width=self.hidden_size,
            mixer=AttentionSpec(self.num_attention_heads, self._kv_heads, self._dim, rope, **self.attention_options()),
            feed_forward=self.feed_forward(),
            windows=self.windows(),
            norm_eps=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            max_positions=self.max_position_embeddings,
            init_std=self.initializer_range,
            pad_id=None if self.pad_token_id is None else self.pad_token_id % self.vocab_size,  # -1 is the last token
        )

    @property
    def _kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def _dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.num_attention_heads % self._kv_heads:
            raise ValueError(
                f"num_key_value_heads is {self._kv_heads}. "
                f"It must divide num_attention_heads, {self.num_attention_heads}"
            )
        if self._dim % 2 or not self._dim:
            raise ValueError(f"head_dim (or hidden_size ÷ num_attention_heads) is {self._dim}. RoPE needs 2, 4, 6, …")
        if not -self.vocab_size <= (self.pad_token_id or 0) < self.vocab_size:
            raise ValueError(f"pad_token_id is {self.pad_token_id}. It must be below vocab_size, {self.vocab_size}")
        self.windows()
        return self

    def _windows_by_type(self, types: list[LayerType], window: int | None) -> tuple[int | None, ...]:
        if len(types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(types)} entries. It needs num_hidden_layers, {self.num_hidden_layers}"
            )
        if window is None and "sliding_attention" in types:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is set and in use")
        return tuple(window if kind == "sliding_attention" else None for kind in types)


class Llama(Family):
    architecture = "LlamaForCausalLM"

    intermediate_size: Count = 11008
    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention_options(self) -> dict[str, bool]:
        return {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias}

    def feed_forward(self) -> FeedForwardSpec:
        return FeedForwardSpec(self.intermediate_size, self.mlp_bias)

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.hidden_size % self.num_attention_heads:  # transformers would not load the result
            raise ValueError(
                f"num_attention_heads is {self.num_attention_heads}. It must divide hidden_size, {self.hidden_size}"
            )
        return self


class Mistral(Family):
    architecture = "MistralForCausalLM"

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096
    layer_types: list[LayerType] | None = None

    def windows(self) -> tuple[int | None, ...]:
        if self.layer_types is None:
            return (self.sliding_window,) * self.num_hidden_layers
        return self._windows_by_type(self.layer_types, self.sliding_window)


class Qwen2(Family):
    architecture = "Qwen2ForCausalLM"

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Annotated[Whole, Field(ge=0)] | None = 4096
    max_window_layers: Whole = 28
    layer_types: list[LayerType] | None = None

    def attention_options(self) -> dict[str, bool]:
        return {"qkv_bias": True}

    def windows(self) -> tuple[int | None, ...]:
        window = (self.sliding_window or None) if self.use_sliding_window else None
        if self.layer_types is None:
            return tuple(window if layer >= self.max_window_layers else None for layer in range(self.num_hidden_layers))
        return self._windows_by_type(self.layer_types, window)


class Qwen3(Qwen2):
    architecture = "Qwen3ForCausalLM"

    head_dim: Count | None = 128
    attention_bias: bool = False

    def attention_options(self) -> dict[str, bool]:
        return {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias, "qk_norm": True}


FAMILIES: dict[str, type[Family]] = {"llama": Llama, "mistral": Mistral, "qwen2": Qwen2, "qwen3": Qwen3}
