"""DeepSeek-V4: windows and pooled keys, hyper-connections, and experts that a table chooses in the first layers."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults, Ropes
from jaxcp.hf.config.rope_of_pooled_keys import COMPRESS_THETA, resolve_pooled_rope
from jaxcp.hf.families.base import ExpertsFamily, Layers, Positive, Zero
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.hf.weights.names import CORRECTION_BIAS
from jaxcp.kernels.experts.interface import Activation
from jaxcp.models.spec import (
    CompressedAttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    IndexerSpec,
    LayerSpec,
    ModelSpec,
    StreamsSpec,
)

_WINDOW, _INDEXED, _POOLED = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_BY_RATIO = {0: _WINDOW, 4: _INDEXED, 128: _POOLED}
Compressed = Literal["compressed_sparse_attention", "heavily_compressed_attention"]

_PUBLISHED = (
    ("compressor.indexer.scorer.weights_proj", "indexer.weights_proj"),
    ("compressor.indexer.q_b_proj", "indexer.wq_b"),
    ("compressor.indexer", "indexer.compressor"),
    ("compressor.kv_norm", "compressor.norm"),
    ("compressor.gate_proj", "compressor.wgate"),
    *((f"{part}_proj", f"w{part}") for part in ("q_a", "q_b", "kv", "o_a", "o_b")),
    *((f"{half}_hc.{part}", f"hc_{half}_{part}") for half in ("attn", "ffn") for part in ("fn", "base", "scale")),
    *((f"hc_head.hc_{part}", f"hc_head_{part}") for part in ("fn", "base", "scale")),
    *(("self_attn", "attn"), ("q_a_norm", "q_norm"), ("sinks", "attn_sink"), ("position_bias", "ape")),
    *(("mlp", "ffn"), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")),
    *(("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm")),
    *(("embed_tokens", "embed"), ("lm_head", "head"), (f"gate.{CORRECTION_BIAS}", "gate.bias")),
)


class DeepseekV4(ExpertsFamily):
    architecture = "DeepseekV4ForCausalLM"
    aliases: ClassVar[dict[str, str]] = {
        "num_local_experts": "n_routed_experts",
        "intermediate_size": "moe_intermediate_size",
    }
    inert = ("num_nextn_predict_layers",)
    dropped = ("expert_dtype", "auto_map")
    rope = RopeDefaults(rotated=0.125, sliding_key=COMPRESS_THETA)
    names: ClassVar[dict[str, str]] = {
        "shared": "shared_experts",
        "q_a_norm": "q_a_norm",
        "indexer": "compressor.indexer",
        "index_q": "q_b_proj",
        "head_weights": "scorer.weights_proj",
    }
    checkpoint_layout = CheckpointLayout(
        prefix="", pass_through=("mtp.", "model.mtp."), modules=_PUBLISHED, variants=(("attn.kv_norm", "attn.norm"),)
    )
    lora_targets = ("self_attn.q_a_proj", "self_attn.q_b_proj", "self_attn.kv_proj", "self_attn.o_b_proj")

    vocab_size: Count = 129280
    intermediate_size: Count = 2048
    num_hidden_layers: Layers = 43
    num_attention_heads: Count = 64
    num_key_value_heads: Literal[1] = 1
    head_dim: Count = 512
    qk_rope_head_dim: Count | None = None
    max_position_embeddings: Count = 1048576
    q_lora_rank: Count = 1024
    o_groups: Count = 8
    o_lora_rank: Count = 1024
    sliding_window: Count = 128
    layer_types: list[Literal["sliding_attention"] | Compressed] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    compress_rates: dict[Compressed, Count] | None = None
    compress_rate_csa: Count | None = None
    compress_rate_hca: Count | None = None
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    index_topk: Count = 512
    hc_mult: Count = 4
    hc_sinkhorn_iters: Count = 20
    hc_eps: Positive = 1e-6
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: Annotated[Whole, Field(ge=0)] = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Count = 6
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10.0
    router_jitter_noise: Zero = 0.0
    output_router_logits: Literal[False] = False

    def resolve_rope(self, own: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], Ropes]:
        assert self.rope
        return resolve_pooled_rope(own, overrides, self.rope, self.max_position_embeddings, self.head_dim)

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | ({"compress_rates": self._group_sizes()} if self.compress_rates is not None else {})

    def spec(self, ropes: Ropes) -> ModelSpec:
        return replace(super().spec(ropes), streams=StreamsSpec(self.hc_mult, self.hc_eps, self.hc_sinkhorn_iters))

    def layers(self, ropes: Ropes) -> list[LayerSpec]:
        self.require_divides("o_groups", "num_attention_heads")
        kinds = enumerate(self._layer_types())
        return [
            LayerSpec(self._compressed(kind, ropes), self.feed_forward(n), self.sliding_window) for n, kind in kinds
        ]

    def feed_forward(self, layer: int) -> ExpertsSpec:
        if self.mlp_layer_types is None:
            hashed = layer < self.num_hash_layers
        else:
            hashed = self._first(self.mlp_layer_types, "mlp_layer_types")[layer] == "hash_moe"
        options = {"scores": self.scoring_func, "scale": self.routed_scaling_factor, "hashed": hashed * self.vocab_size}
        expert = FeedForwardSpec(self.moe_intermediate_size, activation=Activation(limit=self.swiglu_limit))
        return ExpertsSpec(self.router(self.n_routed_experts, **options), expert, expert)

    def _compressed(self, kind: str, ropes: Ropes) -> CompressedAttentionSpec:
        rotated = int(self.head_dim * ropes.rotated)
        rope = self.checked_rope(ropes.sliding if kind == _WINDOW else ropes.full, rotated, "qk_rope_head_dim")
        sizes = self.num_attention_heads, self.head_dim, self.q_lora_rank
        spec = CompressedAttentionSpec(
            *sizes, rope, rotated, self.o_groups, self.o_lora_rank, self._group_sizes().get(kind)
        )
        if kind != _INDEXED:
            return spec
        self.require_indexer_rope(self.index_head_dim, rotated)
        return replace(spec, indexer=IndexerSpec(self.index_n_heads, self.index_head_dim), top_k=self.index_topk)

    def _group_sizes(self) -> dict[str, int]:
        given: dict[Any, int] = self.compress_rates or {}
        return {
            _INDEXED: self.compress_rate_csa or given.get(_INDEXED, 4),
            _POOLED: self.compress_rate_hca or given.get(_POOLED, 128),
        }

    def _layer_types(self) -> list[str]:
        if self.layer_types is not None:
            return self._first(self.layer_types, "layer_types")
        if self.compress_ratios is not None:
            return [_BY_RATIO[ratio] for ratio in self._first(self.compress_ratios, "compress_ratios")]
        return [_INDEXED if layer > 1 and layer % 2 else _POOLED for layer in range(self.num_hidden_layers)]

    def _first(self, entries: list[Any], key: str) -> list[Any]:
        """Those of the model's layers. Any after them are for the extra prediction layers."""
        self.type_of(0, entries[: self.num_hidden_layers], key)
        return entries[: self.num_hidden_layers]
