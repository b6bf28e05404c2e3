"""GLM-4.5 and its successors of that class: partial RoPE, and routed and shared experts after some dense layers."""

from jaxcp.config.fields import Count
from jaxcp.hf.config.rope import RopeDefaults
from jaxcp.hf.families.base import Layers, Positive, SharedExpertsFamily


class Glm4Moe(SharedExpertsFamily):
    architecture = "Glm4MoeForCausalLM"
    inert = ("num_nextn_predict_layers", "num_mtp_layers")
    rope = RopeDefaults(rotated=0.5)

    vocab_size: Count = 151552
    intermediate_size: Count = 10944
    num_hidden_layers: Layers = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    n_routed_experts: Count = 128
    moe_intermediate_size: Count = 1408

    def attention_options(self) -> dict[str, bool]:
        return {"qkv_bias": self.attention_bias, "qk_norm": self.use_qk_norm}
