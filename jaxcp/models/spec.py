"""A model as a description, with no weights and no names from any library."""

from dataclasses import dataclass, replace

from jaxcp.models.rope import Rope


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False


@dataclass(frozen=True)
class FeedForwardSpec:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class ModelSpec:
    vocab: int
    width: int
    mixer: AttentionSpec
    feed_forward: FeedForwardSpec
    windows: tuple[int | None, ...]  # one for each layer; None sees the whole document
    norm_eps: float
    tied: bool
    max_positions: int
    init_std: float
    pad_id: int | None  # looking this token up sends no gradient to its embedding

    @property
    def layers(self) -> int:
        return len(self.windows)

    def first_layers(self, count: int) -> "ModelSpec":
        return replace(self, windows=self.windows[:count])
