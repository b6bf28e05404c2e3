"""What one GPU's dense attention is asked in the recipes, and by the widest heads."""

from jaxcp.kernels.attention.interface import Problem
from jaxcp.kernels.attention.triton import TritonKernel
from jaxcp.kernels.attention.workload import attention_workload

KERNEL = TritonKernel
_PROBLEMS = {
    "Llama-3.1-8B": Problem(1, 2**17, 2**17, 4, 1, 128, 128, "bfloat16"),
    "Qwen3-30B, in a ring": Problem(1, 2**17, 2**17, 4, 1, 128, 128, "bfloat16", ring=2),
    "gpt-oss": Problem(1, 2**17, 2**17, 8, 1, 64, 64, "bfloat16"),
    "Qwen3.5": Problem(1, 2**18, 2**18, 2, 1, 256, 256, "bfloat16"),
    "DeepSeek-V3": Problem(1, 2**17, 2**17, 16, 16, 192, 128, "bfloat16"),
    "heads of 512": Problem(1, 2**17, 2**17, 4, 1, 512, 512, "bfloat16"),
}
CASES = {name: attention_workload(problem) for name, problem in _PROBLEMS.items()}
