"""Vision encoders: what a `vision_config` may say, the `VisionSpec` that it means, and the names of their tensors."""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from jaxcp.config.fields import Count, Whole
from jaxcp.kernels.experts.interface import Activation
from jaxcp.models.mixers.rope import Rope
from jaxcp.models.spec import AttentionSpec, FeedForwardSpec, LayerSpec, NormSpec, VisionSpec

Depth = Annotated[Count, Field(le=4096)]


class VisionFamily(BaseModel):
    """It is given `vision_config`, with the fields named in `outer` from the config round that."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    outer: ClassVar[tuple[str, ...]]
    inert: ClassVar[tuple[str, ...]] = ("initializer_range",)
    aliases: ClassVar[dict[str, str]] = {}
    names: ClassVar[dict[str, str]]  # for the beginnings of weights' paths, and for their other parts
    processor: ClassVar[str]  # the class in `transformers` that prepares its images with Pillow

    hidden_size: Count = 1152
    hidden_act: Literal["gelu_pytorch_tanh", "gelu"] = "gelu_pytorch_tanh"
    image_token_id: Whole

    def spec(self, rope_settings: dict[str, Any]) -> VisionSpec:
        """`rope_settings` are the language model's."""
        raise NotImplementedError

    def processor_defaults(self) -> dict[str, Any]:
        """The image processor's settings that must suit the vision encoder."""
        raise NotImplementedError

    def layers(self, count: int, heads: int, inner: int, rope: Rope | None) -> tuple[LayerSpec, ...]:
        if self.hidden_size % (heads * (4 if rope else 1)):
            raise ValueError(f"hidden_size is {self.hidden_size}, which can't be split into {heads} heads")
        options: dict[str, Any] = {"qkv_bias": True, "out_bias": True, "fused": rope is not None}
        attention = AttentionSpec(heads, heads, self.hidden_size // heads, rope, 1.0, **options)
        activation = Activation("gelu" if self.hidden_act == "gelu" else "gelu_tanh", inputs=1)
        return (LayerSpec(attention, FeedForwardSpec(inner, True, activation)),) * count


class Qwen3VLVision(VisionFamily):
    outer = ("image_token_id", "video_token_id")
    aliases: ClassVar[dict[str, str]] = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}
    processor = "Qwen2VLImageProcessorPil"
    names: ClassVar[dict[str, str]] = {
        "patches": "model.visual.patch_embed.proj",
        "positions": "model.visual.pos_embed.weight",
        "layers": "model.visual.blocks.{}",
        "merger": "model.visual.merger",
        "taps": "model.visual.deepstack_merger_list",
        **{"mixer_norm": "norm1", "mixer": "attn", "q_k_v": "qkv", "o": "proj"},
        **{"feed_forward_norm": "norm2", "feed_forward": "mlp", "up": "linear_fc1", "down": "linear_fc2"},
    }
    sections: ClassVar[list[int]] = [24, 20, 20]

    image_token_id: Whole = 151655
    video_token_id: Whole | None = 151656
    depth: Depth = 27
    intermediate_size: Count = 4304
    num_heads: Count = 16
    in_channels: Literal[3] = 3
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    out_hidden_size: Count = 3584
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: list[Whole] = [8, 16, 24]
    rope_parameters: dict[Literal["rope_type", "rope_theta"], Any] | None = None

    def spec(self, rope_settings: dict[str, Any]) -> VisionSpec:
        own, sections = self.rope_parameters or {}, rope_settings.get("mrope_section", self.sections)
        theta, side, taps = own.get("rope_theta", 10000.0), math.isqrt(self.num_position_embeddings), self.taps()
        if own.get("rope_type", "axial") not in ("axial", "default") or not isinstance(theta, int | float):
            raise ValueError(f"rope_parameters is {own}. It must have the type axial, and a number as rope_theta")
        if not isinstance(sections, list) or list(map(type, sections)) != [int] * 3:
            raise ValueError(f"the language model's mrope_section is {sections}. It must be three whole numbers")
        if rope_settings.get("mrope_interleaved", True) is not True:
            raise ValueError("the language model's mrope_interleaved is not true, and this family has no other M-RoPE")
        if side**2 != self.num_position_embeddings:
            raise ValueError(f"num_position_embeddings is {self.num_position_embeddings}. It must be a square")
        if taps != sorted(set(taps) & set(range(self.depth))):
            raise ValueError(f"deepstack_visual_indexes is {taps}. It must be rising numbers below depth, {self.depth}")
        return VisionSpec(
            width=self.hidden_size,
            layers=self.layers(self.depth, self.num_heads, self.intermediate_size, Rope(float(theta))),
            norm=NormSpec(1e-6, centered=True),
            patch_size=self.patch_size,
            merge_size=self.spatial_merge_size,
            table_side=side,
            frames=self.temporal_patch_size,
            merger_is_mlp=True,
            taps=tuple(taps),
            sections=tuple(sections),
        )

    def taps(self) -> list[int]:
        return self.deepstack_visual_indexes

    def processor_defaults(self) -> dict[str, Any]:
        return {
            "patch_size": self.patch_size,
            "merge_size": self.spatial_merge_size,
            "temporal_patch_size": self.temporal_patch_size,
        }


class Qwen35Vision(Qwen3VLVision):
    sections: ClassVar[list[int]] = [11, 11, 10]

    image_token_id: Whole = 248056
    video_token_id: Whole | None = 248057

    def taps(self) -> list[int]:
        """Its config may list some, which `transformers` doesn't read."""
        return []


class Idefics3Vision(VisionFamily):
    outer = ("image_token_id", "scale_factor")
    inert = ("initializer_range", "use_base_siglip", "size", "max_image_size", "tie_word_embeddings")
    processor = "Idefics3ImageProcessorPil"
    names: ClassVar[dict[str, str]] = {
        "patches": "model.vision_model.embeddings.patch_embedding",
        "positions": "model.vision_model.embeddings.position_embedding.weight",
        "layers": "model.vision_model.encoder.layers.{}",
        "merger.norm": "model.vision_model.post_layernorm",
        "merger.down": "model.connector.modality_projection.proj",
        **{"mixer_norm": "layer_norm1", "mixer": "self_attn", "o": "out_proj", **{x: f"{x}_proj" for x in "qkv"}},
        **{"feed_forward_norm": "layer_norm2", "feed_forward": "mlp", "up": "fc1", "down": "fc2"},
    }

    image_token_id: Whole = 128257
    scale_factor: Count = 2
    intermediate_size: Count = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Count = 16
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 32
    layer_norm_eps: float = Field(1e-6, gt=0)
    attention_dropout: float = Field(0.0, ge=0, le=0)

    def spec(self, rope_settings: dict[str, Any]) -> VisionSpec:
        if (side := self.image_size // self.patch_size) % self.scale_factor or not side:
            raise ValueError(f"image_size ÷ patch_size is {side}. It must be a multiple of scale_factor")
        layers = self.layers(self.num_hidden_layers, self.num_attention_heads, self.intermediate_size, None)
        norm = NormSpec(self.layer_norm_eps, centered=True)
        return VisionSpec(self.hidden_size, layers, norm, self.patch_size, self.scale_factor, side)

    def processor_defaults(self) -> dict[str, Any]:
        return {"max_image_size": {"longest_edge": self.image_size}}
