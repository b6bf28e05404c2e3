"""DeepSeek-V3 and Kimi K2, with latent attention. DeepSeek-V3.2 and GLM-5 add an indexer that makes it sparse."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import Ropes
from jaxcp.hf.families.base import Layers, Positive, SharedExpertsFamily
from jaxcp.models.spec import IndexerSpec, LatentAttentionSpec, LayerSpec

IndexerTypes = list[Literal["full", "shared"]]


class DeepseekV3(SharedExpertsFamily):
    architecture = "DeepseekV3ForCausalLM"
    inert = ("num_nextn_predict_layers", "num_mtp_layers", "ep_size", "qk_head_dim", "aux_loss_alpha", "seq_aux")
    dropped = ("auto_map",)
    lora_targets = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")

    vocab_size: Count = 129280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: Layers = 61
    num_attention_heads: Count = 128
    num_key_value_heads: Count | None = 128
    max_position_embeddings: Count = 4096
    attention_bias: bool = False
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    first_k_dense_replace: Annotated[Whole, Field(ge=0)] = 3
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_group: Count = 8
    topk_group: Count = 4
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def resolved(self) -> dict[str, Any]:
        """To `transformers`, `head_dim` is the width of RoPE."""
        widths = {"head_dim": self.qk_rope_head_dim, "qk_head_dim": self.qk_nope_head_dim + self.qk_rope_head_dim}
        return super().resolved() | widths

    def layers(self, ropes: Ropes) -> list[LayerSpec]:
        heads = self.num_attention_heads
        if self.num_key_value_heads not in (None, heads):
            raise ValueError(
                f"num_key_value_heads is {self.num_key_value_heads}. It must be num_attention_heads, {heads}"
            )
        attention = LatentAttentionSpec(
            heads=heads,
            query_rank=self.q_lora_rank,
            latent_rank=self.kv_lora_rank,
            unrotated_dim=self.qk_nope_head_dim,
            rotated_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            rope=self.checked_rope(ropes.full, self.qk_rope_head_dim, "qk_rope_head_dim"),
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * ropes.latent_scale,
            interleaved=self.rope_interleave,
            bias=self.attention_bias,
        )
        numbers = range(self.num_hidden_layers)
        return [LayerSpec(self.attention(number, attention), self.feed_forward(number)) for number in numbers]

    def attention(self, layer: int, dense: LatentAttentionSpec) -> LatentAttentionSpec:
        return dense


class KimiK2(DeepseekV3):
    """It is saved under DeepSeek's name, which `transformers` loads without code from the folder."""

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | {"model_type": "deepseek_v3"}


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash."""

    architecture = "Glm4MoeLiteForCausalLM"

    vocab_size: Count = 154880
    hidden_size: Count = 2048
    intermediate_size: Count = 10240
    num_hidden_layers: Layers = 47
    num_attention_heads: Count = 20
    num_key_value_heads: Count | None = 20
    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    first_k_dense_replace: Literal[1] = 1
    moe_intermediate_size: Count = 1536
    n_routed_experts: Count = 64
    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.8


class DeepseekV32(DeepseekV3):
    architecture = "DeepseekV32ForCausalLM"
    aliases: ClassVar[dict[str, str]] = DeepseekV3.aliases | {"num_experts": "n_routed_experts"}

    max_position_embeddings: Count = 163840
    q_lora_rank: Count = 1536
    rope_interleave: Literal[True] = True
    indexer_rope_interleave: Literal[False] = False
    index_topk: Count = 2048
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    layer_types: list[Literal["indexed_attention", "deepseek_sparse_attention"]] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def attention(self, layer: int, dense: LatentAttentionSpec) -> LatentAttentionSpec:
        if self.layer_types is not None:
            self.type_of(layer, self.layer_types)
        self.require_indexer_rope(self.index_head_dim, dense.rotated_dim)
        indexer = IndexerSpec(self.index_n_heads, self.index_head_dim, self.indexer_rope_interleave)
        return replace(dense, top_k=self.index_topk, indexer=indexer if self.has_indexer(layer) else None)

    def has_indexer(self, layer: int) -> bool:
        return True


class GlmMoeDsa(DeepseekV32):
    architecture = "GlmMoeDsaForCausalLM"
    inert = (*DeepseekV32.inert, "index_share_for_mtp_iteration")  # type: ignore[assignment]

    vocab_size: Count = 154880
    hidden_size: Count = 6144
    intermediate_size: Count = 12288
    num_hidden_layers: Layers = 78
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 64
    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count = 2048
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    n_group: Count = 1
    topk_group: Count = 1
    moe_router_dtype: Literal["float32"] = "float32"
    index_n_heads: Count = 32
    indexer_rope_interleave: Literal[True] = True  # type: ignore[assignment]
    indexer_types: IndexerTypes | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]+$")] | IndexerTypes | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: Whole = 2

    def has_indexer(self, layer: int) -> bool:
        key = "indexer_types" if self.indexer_types is not None else "index_topk_pattern"
        if (types := getattr(self, key)) is None:
            key, found = (
                "index_skip_topk_offset",
                max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0,
            )
        else:
            found = self.type_of(layer, types, key) in ("full", "F")
        if layer == 0 and not found:
            raise ValueError(f"By {key}, the first layer shares the indexer of the one before. It needs its own")
        return found
