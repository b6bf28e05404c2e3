"""The model families: what each one's `config.json` may say, and the `ModelSpec` that it means."""

from jaxcp.hf.families.base import Family
from jaxcp.hf.families.deepseek_v3 import DeepseekV3, DeepseekV32, Glm4MoeLite, GlmMoeDsa, KimiK2
from jaxcp.hf.families.deepseek_v4 import DeepseekV4
from jaxcp.hf.families.gemma3 import Gemma3
from jaxcp.hf.families.gemma4 import Gemma4
from jaxcp.hf.families.glm4_moe import Glm4Moe
from jaxcp.hf.families.gpt_oss import GptOss
from jaxcp.hf.families.llama import Idefics3, Llama, SmolLM3
from jaxcp.hf.families.minimax_m2 import MiniMaxM2
from jaxcp.hf.families.mistral import Ministral3, Mistral, Mistral3, Mixtral
from jaxcp.hf.families.nemotron_h import NemotronH
from jaxcp.hf.families.olmo3 import Olmo3
from jaxcp.hf.families.phi3 import Phi3
from jaxcp.hf.families.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3VL, Qwen3VLMoe
from jaxcp.hf.families.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from jaxcp.hf.families.qwen4 import Qwen4, Qwen4Moe

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gpt_oss": GptOss,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "nemotron_h": NemotronH,
    "gemma3_text": Gemma3,
    "phi3": Phi3,
    "smollm3": SmolLM3,
    "olmo3": Olmo3,
    "mixtral": Mixtral,
    "glm4_moe": Glm4Moe,
    "deepseek_v3": DeepseekV3,
    "kimi_k2": KimiK2,
    "deepseek_v32": DeepseekV32,
    "glm_moe_dsa": GlmMoeDsa,
    "deepseek_v4": DeepseekV4,
    "gemma4_text": Gemma4,
    "qwen3_next": Qwen3Next,
    "qwen4_text": Qwen4,
    "qwen4_moe_text": Qwen4Moe,
    "minimax_m2": MiniMaxM2,
    "glm4_moe_lite": Glm4MoeLite,
    "ministral3": Ministral3,
}

_INSEPARABLE: list[type[Family]] = [Qwen3VL, Qwen3VLMoe, Idefics3, Mistral3]
# By the `model_type` of the whole model, with its vision encoder.
WRAPPED_FAMILIES: dict[str, type[Family]] = {
    family.wrapper.model_type: family for family in (*FAMILIES.values(), *_INSEPARABLE) if family.wrapper
}
