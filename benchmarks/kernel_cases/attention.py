"""What one GPU's dense attention is asked in the recipes, and by the widest heads."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.kernels.attention.interface import Gradients, Problem
from jaxcp.kernels.attention.mask import Ranges, TreeRanges
from jaxcp.kernels.attention.triton import TritonKernel
from jaxcp.kernels.attention.workload import attention_workload, decoding
from jaxcp.kernels.workload import Workload

KERNEL = TritonKernel
_PROBLEMS = {
    "Llama-3.1-8B": Problem(1, 2**17, 2**17, 4, 1, 128, 128, "bfloat16"),
    "Qwen3-30B, in a ring": Problem(1, 2**17, 2**17, 4, 1, 128, 128, "bfloat16", ring=2),
    "gpt-oss": Problem(1, 2**17, 2**17, 8, 1, 64, 64, "bfloat16"),
    "Qwen3.5": Problem(1, 2**18, 2**18, 2, 1, 256, 256, "bfloat16"),
    "DeepSeek-V3": Problem(1, 2**17, 2**17, 16, 16, 192, 128, "bfloat16"),
    "heads of 512": Problem(1, 2**17, 2**17, 4, 1, 512, 512, "bfloat16"),
}


def _beside_cudnn(kernel: TritonKernel, q: Array, k: Array, v: Array, dout: Array, ranges: Ranges) -> Gradients:
    """It adds to all of cuDNN's results, of which `out` and `dq` are rounded. The mask is a tree's."""
    tree, keys = TreeRanges(ranges, (ranges,) * 3), jnp.zeros(k.shape)
    _, lse = kernel.forward(q, k, v, tree, 0.1, into=(q, jnp.zeros(q.shape[:3])))
    return kernel.backward(q, k, v, tree, 0.1, dout, lse, lse, into=(q, keys, keys))


CASES = {name: attention_workload(problem) for name, problem in _PROBLEMS.items()}
CASES["a tree, beside cuDNN"] = CASES["Llama-3.1-8B"]._replace(run=_beside_cudnn)


def _decoding(heads: int, queries: int, dim: int) -> Workload:
    def inputs() -> tuple[Array, Array, Array, Ranges]:
        keys, bound = jnp.zeros((heads, 2**17, dim), jnp.bfloat16), jnp.zeros((heads, queries), jnp.int32)
        return keys[:, :queries], keys, keys, Ranges(bound, bound)

    return CASES["Llama-3.1-8B"]._replace(run=decoding, inputs=inputs)


CASES["decoding Qwen3-8B"], CASES["decoding DeepSeek-V3"] = _decoding(8, 32, 128), _decoding(1, 1024, 576)
