"""Run by test_sparse_h100.py, in a process that has JAX's CUDA plugin. Prints what it finds as JSON."""

import json
import sys

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from tests.kernels.compile_experts_for_h100 import TARGETS, compiled_facts

from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.sparse.interface import Selection
from jaxcp.kernels.sparse.pallas import PallasSparse
from jaxcp.runtime.gpus import described_devices

# heads, the keys' width, the values' width, the indexer's heads, top_k
MODELS = {
    "glm-5-with-lora": (64, 592, 528, 32, 2048),
    "v4-flash": (64, 512, 512, 64, 512),
    "widest": (128, 704, 640, 4, 9),
}


def all_passes(model, gpu, dtype, tokens=8192, row=131072):
    heads, dim, value_dim, index_heads, top_k = MODELS[model]
    mesh, kernel = (
        Mesh(described_devices(TARGETS[gpu], 1), "one"),
        PallasSparse(lean=gpu == "lean", roomy=gpu == "h100"),
    )

    def array(*shape, dtype=dtype):
        return jax.ShapeDtypeStruct((1, *shape), dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    def run(index, ranges, q, keys):
        selection = Selection((ranges,), kernel.choose(*index, (ranges,), top_k))
        out, lse = kernel.forward(q, keys, selection, 0.1, value_dim)
        return out, kernel.backward(q, keys, selection, 0.1, out, lse, lse)

    index = array(tokens, index_heads, 128), array(tokens, index_heads, dtype=jnp.float32), array(row, 128)
    inputs = index, Ranges(*[array(tokens, dtype=jnp.int32)] * 2), array(tokens, heads, dim), array(row, dim)
    return compiled_facts("sparse", run, mesh, *inputs)


if __name__ == "__main__":
    print(json.dumps(all_passes(*sys.argv[1:])))
