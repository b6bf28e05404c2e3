"""A model as a description, with no weights and no names from any library."""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from jaxcp.kernels.experts.interface import Activation
from jaxcp.models.mixers.rope import Rope


@dataclass(frozen=True)
class NormSpec:
    eps: float
    plus_one: bool = False  # it multiplies by 1 + its weight, which starts at 0
    centered: bool = False  # LayerNorm, in place of RMSNorm


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    head_dim: int
    interleaved: bool = True  # its RoPE pairs neighbouring features


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    rotated: float = 1.0  # the part of each head that RoPE rotates
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # on each head
    wide_qk_norm: bool = False  # on all heads together
    fused: bool = False  # one matrix gives the queries, the keys and the values
    gated: bool = False  # the query's projection also gives a gate for the output
    sinks: bool = False  # each head has a learned score that takes part in the softmax, and has no value
    scale: float | None = None  # of the scores; by default head_dim ** -0.5
    growth: tuple[float, int] | None = None  # (β, n): a query is scaled by 1 + β · log(1 + its position // n)
    value_norm: bool = False  # on each head, with no weight
    keys_as_values: bool = False  # the keys' projection gives the values too
    shared_keys: int | None = None  # under this number, later layers find its keys and values
    reuses_keys: bool = False  # it has none of its own, and takes those of that number
    indexer: IndexerSpec | None = None  # it chooses `top_k` groups of `group_size` tokens for each query
    group_size: int | None = None
    top_k: int | None = None

    @property
    def rotated_dim(self) -> int:
        return int(self.head_dim * self.rotated)


@dataclass(frozen=True)
class LatentAttentionSpec:
    heads: int
    query_rank: int | None  # of a low-rank projection to the queries
    latent_rank: int
    unrotated_dim: int  # of each head's queries and keys
    rotated_dim: int
    value_dim: int
    rope: Rope
    scale: float
    interleaved: bool = True
    bias: bool = False
    top_k: int | None = None  # the keys that each query attends to; None is all
    indexer: IndexerSpec | None = None  # with `top_k` and none, the layer takes the choice of the one before

    @property
    def head_dim(self) -> int:
        return self.unrotated_dim + self.rotated_dim


@dataclass(frozen=True)
class CompressedAttentionSpec:
    heads: int
    head_dim: int
    query_rank: int
    rope: Rope
    rotated_dim: int
    out_groups: int  # of heads, each with its own projection to `out_rank`
    out_rank: int
    group_size: int | None = None  # the tokens that are pooled into a key; None has only the window
    indexer: IndexerSpec | None = None  # it chooses `top_k` pooled keys; without one, a query attends to all
    top_k: int | None = None


DenseAttention = AttentionSpec | LatentAttentionSpec
AnyAttention = DenseAttention | CompressedAttentionSpec


def is_sparse(attention: AnyAttention) -> bool:
    return isinstance(attention, CompressedAttentionSpec) or attention.top_k is not None


@dataclass(frozen=True)
class StreamsSpec:
    """Hyper-connections."""

    count: int
    eps: float
    iterations: int  # of Sinkhorn's normalization


@dataclass(frozen=True)
class GatedStreamsSpec:
    """Residual streams that are never mixed. Gates decide what a layer reads of each, and adds to it."""

    count: int
    rank: int  # of the projection that gives the gates for reading


@dataclass(frozen=True)
class LayerEmbeddingSpec:
    """A small embedding of each token for each layer."""

    vocab: int
    dim: int
    layers: int


@dataclass(frozen=True)
class RecurrentSpec:
    heads: int
    groups: int  # of heads that share their queries and keys
    key_dim: int
    value_dim: int
    kernel_size: int  # of the short convolution

    @property
    def keys(self) -> int:
        return self.groups * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim


@dataclass(frozen=True)
class DeltaNetSpec(RecurrentSpec):
    fused: bool = False  # two matrices give all its inputs, one group of heads after another
    sigmoid_gate: bool = False  # on the output, in place of SiLU


@dataclass(frozen=True)
class MambaSpec(RecurrentSpec):
    bias: bool
    conv_bias: bool
    step_limits: tuple[float, float]
    first_steps: tuple[float, float, float]  # from scratch: the least, the most, and a floor
    first_out_scale: float | None  # from scratch: of the output projection; None draws it like any other


@dataclass(frozen=True)
class FeedForwardSpec:
    width: int
    bias: bool = False
    activation: Activation = field(default_factory=Activation)
    fused: bool = False  # one matrix gives all of the activation's inputs


@dataclass(frozen=True)
class RouterSpec:
    experts: int
    top_k: int
    normalized: bool = True  # the chosen experts' routing weights add up to `scale`
    bias: bool = False
    scores: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    hashed: int = 0  # the size of the vocabulary, if each token's id decides its experts
    groups: tuple[int, int] = (1, 1)  # (the groups of experts, how many of the best groups a token may choose from)
    scale: float = 1.0
    norm_eps: float | None = None  # set if it norms its input, and has a learned scale for each expert

    @property
    def has_correction_bias(self) -> bool:
        """It affects only the choice."""
        return self.scores != "softmax" and not self.hashed


@dataclass(frozen=True)
class ExpertsSpec:
    router: RouterSpec
    expert: FeedForwardSpec
    shared: FeedForwardSpec | None = None  # every token meets it
    shared_gate: bool = False
    latent: int | None = None  # the experts work in this width, between two projections
    latent_bias: bool = False
    norm: NormSpec | None = None  # each of the two kinds has norms of its own round it, in place of the layer's first


@dataclass(frozen=True)
class LayerSpec:
    """Each half has a residual path round it, and a norm before it, after it, or both."""

    mixer: AnyAttention | DeltaNetSpec | MambaSpec | None
    feed_forward: FeedForwardSpec | ExpertsSpec | None
    window: int | None = None  # of attention; None sees the whole document
    norm_inputs: bool = True
    norm_outputs: bool = False
    embedding_dim: int = 0  # of the tokens' embeddings for this layer, which a third part adds through a gate
    scaled: bool = False  # its output is multiplied by a stored number
    marks: frozenset[object] = frozenset()  # on tensors that are frozen or adapted unlike others, so as to part stacks

    def without_window(self) -> "LayerSpec":
        """Layers that differ only in their window have the same weights, and so share a stack."""
        return replace(self, window=None)


@dataclass(frozen=True)
class VisionSpec:
    """A vision encoder."""

    width: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    patch_size: int  # in pixels
    merge_size: int  # a square of patches with this side becomes one token
    table_side: int  # of the square table of learned positions
    frames: int = 0  # of a video that the patch embedding takes at once; 0 if it is made for still images
    merger_is_mlp: bool = False
    taps: tuple[int, ...] = ()  # layers whose outputs are added after the decoder's first layers, one after each
    sections: tuple[int, ...] | None = None  # the decoder's M-RoPE: its pairs for time, rows and columns
    normalization: tuple[tuple[float, ...], tuple[float, ...]] = ((2 / 255,) * 3, (-1.0,) * 3)  # scales and shifts
    streams: ClassVar[None] = None

    @property
    def merged(self) -> int:
        """The patches of one token."""
        return self.merge_size**2

    @property
    def token_bytes(self) -> int:
        return self.merged * 3 * self.patch_size**2

    @property
    def attention(self) -> AttentionSpec:
        assert isinstance(self.layers[0].mixer, AttentionSpec)
        return self.layers[0].mixer

    @property
    def rope(self) -> Rope | None:
        return self.attention.rope


@dataclass(frozen=True)
class ModelSpec:
    vocab: int
    width: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    tied: bool
    max_positions: int
    init_std: float
    pad_id: int | None  # looking this token up sends no gradient to its embedding
    balance: float = 0.0  # the weight of the experts' load-balancing loss
    embedding_scale: float = 1.0
    streams: StreamsSpec | GatedStreamsSpec | None = None  # in place of one residual path
    layer_embedding: LayerEmbeddingSpec | None = None
    logit_cap: float | None = None  # logits become cap · tanh(logits / cap)
    vision: VisionSpec | None = None  # None in a run that doesn't use it

    @property
    def attention_layers(self) -> list[tuple[AnyAttention, int | None]]:
        """For each layer that attends, its attention and its window."""
        return [(layer.mixer, layer.window) for layer in self.layers if isinstance(layer.mixer, AnyAttention)]

    @property
    def dense_attention_layers(self) -> list[tuple[DenseAttention, int | None]]:
        """Those that run under a style of context parallelism."""
        layers = self.attention_layers
        return [(each, window) for each, window in layers if isinstance(each, DenseAttention) and not is_sparse(each)]

    @property
    def attentions(self) -> list[AnyAttention]:
        """Each kind once."""
        return list(dict.fromkeys(attention for attention, _ in self.attention_layers))

    @property
    def common_heads(self) -> int:
        """The most that divide every layer's query heads; 0 without attention."""
        return math.gcd(*(attention.heads for attention in self.attentions))

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.mixer, RecurrentSpec) for layer in self.layers)

    @property
    def routers(self) -> list[RouterSpec]:
        return [layer.feed_forward.router for layer in self.layers if isinstance(layer.feed_forward, ExpertsSpec)]

    def first_layers(self, count: int) -> "ModelSpec":
        return replace(self, layers=self.layers[:count])
