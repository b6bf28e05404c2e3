"""What one GPU's experts are asked in the recipes, and with biases or with an activation of one input."""

from jaxcp.kernels.experts.interface import Activation
from jaxcp.kernels.experts.triton import TritonExperts
from jaxcp.kernels.experts.workload import expert_workload

KERNEL = TritonExperts
_LAYERS = {  # the activation, tokens, experts, choices of a token, width, inner width, and whether it has biases
    "Qwen3-30B": (Activation(), 2**14, 128, 8, 2048, 768, False),
    "GLM-5": (Activation(), 2**17 // 24, 256, 8, 6144, 2048, False),
    "gpt-oss": (Activation(sharpness=1.702, limit=7.0, offset=1.0), 2**14, 32, 4, 2880, 2880, True),
    "Nemotron-3": (Activation("relu_squared", inputs=1), 2**14, 128, 6, 2688, 1856, False),
}
CASES = {
    name: expert_workload(*routing, width=width, inner=inner, bias=bias, dtype="bfloat16")
    for name, (*routing, width, inner, bias) in _LAYERS.items()
}
CASES["Qwen3-30B with adapters"] = expert_workload(
    Activation(), 2**14, 128, 8, width=2048, inner=768, bias=False, dtype="bfloat16", rank=32
)
