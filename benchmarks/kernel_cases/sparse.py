"""What one GPU's sparse attention is asked in the recipes."""

from jaxcp.kernels.sparse.triton import TritonSparse
from jaxcp.kernels.sparse.workload import SparseSizes, sparse_workload

KERNEL = TritonSparse
CASES = {
    "GLM-5": sparse_workload(2**17 // 24, 2**17, SparseSizes(64, 576, 512, 32, 128, 2048), "bfloat16"),
    "GLM-5, LoRA": sparse_workload(2**17 // 24, 2**17, SparseSizes(64, 592, 528, 32, 128, 2048), "bfloat16"),
    "DeepSeek-V4-Flash": sparse_workload(2**18 // 12, 2**16, SparseSizes(64, 512, 512, 64, 128, 512), "bfloat16"),
}
