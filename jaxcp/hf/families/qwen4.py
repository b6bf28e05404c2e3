"""Qwen4's language model: Qwen3.5's layers between gated residual streams, with an indexer for its attention."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults, Ropes
from jaxcp.hf.families.base import Layers, Wrapper
from jaxcp.hf.families.qwen3_5 import Qwen35, Qwen35Moe
from jaxcp.models.spec import AttentionSpec, DeltaNetSpec, GatedStreamsSpec, IndexerSpec, LayerSpec, ModelSpec


class Qwen4(Qwen35):
    architecture = "Qwen4ForCausalLM"
    wrapper = Wrapper("qwen4", "Qwen4ForConditionalGeneration")
    inert = (*Qwen35.inert, "num_mtp_layers", "mtp_layer_types", "mtp")  # type: ignore[assignment]
    rope = RopeDefaults(rotated=1.0, inert=("mrope_section", "mrope_interleaved"))
    layer_traits: ClassVar[dict[str, Any]] = {"norm_inputs": False}
    names: ClassVar[dict[str, str]] = {
        "mixer_streams": "attn_hyper_connection",
        "feed_forward_streams": "mlp_hyper_connection",
        "collapse": "model.hyper_connection_mixer",
    }

    hidden_size: Count = 2048
    num_hidden_layers: Layers = 40
    num_key_value_heads: Count | None = 2
    layer_types: list[Literal["indexed_attention", "full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    output_gate_type: Literal["silu", "sigmoid"] | None = None  # type: ignore[assignment]
    hc_count: Annotated[Whole, Field(ge=2)] = 4
    hc_lowrank: Count = 320
    indexer_n_heads: Count = 16
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Count = 256
    indexer_budget: Count = 2048
    indexer_compress_ratio: Count = 4

    def layer(self, number: int, attention: AttentionSpec) -> LayerSpec:
        self.require_divides("indexer_compress_ratio", "indexer_budget")
        self.checked_rope(attention.rope, attention.rotated_dim, "head_dim")
        if self.indexer_head_dim < attention.rotated_dim:
            raise ValueError(f"indexer_head_dim must be {attention.rotated_dim}, the width of RoPE, or more")
        indexer, size = IndexerSpec(self.indexer_n_heads, self.indexer_head_dim, False), self.indexer_compress_ratio
        return super().layer(
            number, replace(attention, indexer=indexer, group_size=size, top_k=self.indexer_budget // size)
        )

    def delta_net(self) -> DeltaNetSpec:
        return replace(super().delta_net(), sigmoid_gate=self.output_gate_type == "sigmoid")

    def spec(self, ropes: Ropes) -> ModelSpec:
        return replace(super().spec(ropes), streams=GatedStreamsSpec(self.hc_count, self.hc_lowrank))


class Qwen4Moe(Qwen4, Qwen35Moe):
    architecture = "Qwen4MoeForCausalLM"
    wrapper = Wrapper("qwen4_moe", "Qwen4MoeForConditionalGeneration")
    inert = (  # type: ignore[assignment]
        *Qwen4.inert,
        *("ple_embed_dim", "ple_conv_kernel_size", "ngram_size", "heads_per_ngram", "ngram_vocab_size_base"),
        *("make_ngram_vocab_size_divisible_by", "split_ngram_parts", "seed", "number_of_conv_states"),
    )

    indexer_n_heads: Count = 4
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    ple_layer_ids: list[Whole] | None = None

    @field_validator("ple_layer_ids")
    @classmethod
    def _has_no_n_grams(cls, layers: list[int] | None) -> list[int] | None:
        if layers:
            raise ValueError("It must be empty, since jaxcp has no n-gram embeddings")
        return layers

    def normalizes(self) -> bool:
        return self.norm_topk_prob
