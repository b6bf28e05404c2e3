"""Run by test_experts_h100.py, in a process that has JAX's CUDA plugin. Prints what it finds as JSON."""

import json
import re
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxcp.kernels.experts.interface import ExpertWeights
from jaxcp.kernels.experts.pallas import PallasExperts
from jaxcp.models.activations import ClampedSwiGLU, SquaredReLU, SwiGLU
from jaxcp.runtime.gpus import GPUS, described_devices

# experts, top_k, width, inner, bias, activation
MODELS = {
    "qwen3-30b-a3b": (128, 8, 2048, 768, False, SwiGLU()),
    "gpt-oss-20b": (32, 4, 2880, 2880, True, ClampedSwiGLU(1.702, 7.0)),
    "nemotron-3-nano": (128, 6, 2688, 1856, False, SquaredReLU()),
    "tiny": (5, 2, 24, 11, True, SwiGLU()),
}
# XLA refuses a kernel that needs more shared memory than the GPU gives a block.
TARGETS = {"h100": GPUS["h100"], "a100": GPUS["a100"], "lean": replace(GPUS["a100"], shared_kib=100)}


def both_passes(model, gpu, dtype, tokens):
    (experts, top_k, width, inner, bias, activation), tokens = MODELS[model], int(tokens)
    mesh = Mesh(described_devices(TARGETS[gpu], 1), "one")
    products = PallasExperts(lean=gpu == "lean").products(activation, tokens * top_k // experts)

    def array(*shape, dtype=dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    def run(dy, *inputs):
        return products.forward(*inputs), products.backward(*inputs, dy, False)

    wide, x = (experts, activation.inputs, inner), array(tokens, width)
    weights = ExpertWeights(array(*wide, width), array(*wide) if bias else None, array(experts, width, inner))
    routing = array(tokens, experts, dtype=jnp.float32), array(tokens, top_k, dtype=jnp.int32)
    return compiled_facts("experts", run, mesh, x, x, *routing, weights)


def compiled_facts(prefix, run, mesh, *inputs):
    on_mesh = jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    program = jax.jit(on_mesh).lower(*inputs).compile()
    lines = program.as_text().splitlines()
    return {
        "kernels": sorted({name for line in lines for name in re.findall(rf"{prefix}_(\w+)/pallas_call", line)}),
        "waits": sum(" conditional(" in x or (" while(" in x and "known_trip_count" not in x) for x in lines),
        "temporary": program.memory_analysis().temp_size_in_bytes,
    }


if __name__ == "__main__":
    print(json.dumps(both_passes(*sys.argv[1:])))
