"""Mistral, which has a sliding window; Mixtral, which adds experts; and Ministral 3, whose queries grow far out."""

from typing import Any, ClassVar

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults, Ropes
from jaxcp.hf.families.base import ExpertsFamily, Family, Layers, Positive, WindowedFamily, Wrapper, Zero
from jaxcp.hf.weights.layout import LLAVA_VISION, CheckpointLayout
from jaxcp.models.spec import ExpertsSpec, FeedForwardSpec

_PUBLISHED = (("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3"))
_BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, _ORIGINAL: 16384, "mscale": 1.0, "mscale_all_dim": 1.0}


class Mistral(WindowedFamily):
    architecture = "MistralForCausalLM"

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072


class Mixtral(ExpertsFamily):
    architecture = "MixtralForCausalLM"
    lora_has_default = True
    lora_expert_names = ("w1", "w3", "w2")
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    rope = RopeDefaults(1000000.0)
    checkpoint_layout = CheckpointLayout(modules=_PUBLISHED)

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    router_jitter_noise: Zero = 0.0

    def feed_forward(self, layer: int) -> ExpertsSpec:
        return ExpertsSpec(self.router(self.num_local_experts), FeedForwardSpec(self.intermediate_size))

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Ministral3(Family):
    architecture = "Ministral3ForCausalLM"
    rope = RopeDefaults(scaling=_YARN | {_BETA: 0.1}, inert=(_BETA, "max_position_embeddings"))

    vocab_size: Count = 131072
    intermediate_size: Count = 14336
    num_hidden_layers: Layers = 34
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Positive = 1e-5
    pad_token_id: Whole | None = 11
    sliding_window: Count | None = None

    def resolve_rope(self, own: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], Ropes]:
        fields, ropes = super().resolve_rope(own, overrides)
        beta, positions = map(fields["rope_parameters"].get, (_BETA, _ORIGINAL))
        if type(beta) is not float or positions is None:
            raise ValueError(f"this family's RoPE needs the numbers {_BETA} and {_ORIGINAL}")
        return fields, ropes._replace(growth=(beta, int(positions)))

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Mistral3(Ministral3):
    """Ministral 3 as it is published, with a vision encoder."""

    wrapper = Wrapper(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        "language_model.model.",
        loads_whole=True,
        inseparable="ministral3",
    )
    checkpoint_layout = CheckpointLayout(pass_through=LLAVA_VISION)
