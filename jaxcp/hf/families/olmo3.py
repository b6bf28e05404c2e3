"""OLMo 3: norms after each half, and across all heads' queries and keys. Only full attention scales its RoPE."""

from jaxcp.config.fields import Count, Whole
from jaxcp.hf.config.rope import RopeDefaults
from jaxcp.hf.families.base import Positive, WindowedFamily


class Olmo3(WindowedFamily):
    architecture = "Olmo3ForCausalLM"
    attention_traits = {"wide_qk_norm": True}
    layer_traits = {"norm_inputs": False, "norm_outputs": True}
    rope = RopeDefaults(500000.0, sliding_theta=500000.0)

    vocab_size: Count = 50304
    intermediate_size: Count = 11008
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-5
    pad_token_id: Whole | None = 1
    attention_bias: bool = False

    def slides(self, layer: int) -> bool:
        return (layer + 1) % 4 != 0
