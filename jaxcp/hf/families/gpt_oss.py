"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped activation."""

from typing import ClassVar

from jaxcp.config.fields import Count
from jaxcp.hf.config.rope import RopeDefaults
from jaxcp.hf.families.base import ExpertsFamily, Layers, Positive, WindowedFamily
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.kernels.experts.interface import Activation
from jaxcp.models.spec import ExpertsSpec, FeedForwardSpec

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(ExpertsFamily, WindowedFamily):
    architecture = "GptOssForCausalLM"
    attention_traits = {"sinks": True}
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    inert = ("experts_per_token", "initial_context_length")
    quantizations = ("mxfp4",)
    rope = RopeDefaults(150000.0, _YARN)
    names: ClassVar[dict[str, str]] = {"router": "router"}
    checkpoint_layout = CheckpointLayout(experts="interleaved")

    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: Layers = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Count | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def feed_forward(self, layer: int) -> ExpertsSpec:
        activation = Activation(sharpness=self.swiglu_alpha, limit=self.swiglu_limit, offset=1.0)
        expert = FeedForwardSpec(self.intermediate_size, True, activation)
        return ExpertsSpec(self.router(self.num_local_experts, bias=True), expert)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0
