"""Run by test_recurrence_h100.py, in a process that has JAX's CUDA plugin. Prints what it finds as JSON."""

import json
import re
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxcp import make_context
from jaxcp.cp.recurrence import recur
from jaxcp.kernels.recurrence.interface import Steps
from jaxcp.kernels.recurrence.pallas import PallasRecurrence
from jaxcp.models.decoder_layer import ExecutionConfig
from jaxcp.runtime.gpus import GPUS, described_devices
from jaxcp.runtime.mesh import arrange

HEADS = {"qwen3.5-9b": (16, 32, 128, 128), "nemotron-3-nano": (8, 64, 128, 64)}  # groups, heads, key and value features
TOKENS = 65536


def compile_layer(model, gpu, dtype, checkpointing):
    """One recurrence on two GPUs, forward and backward. XLA refuses a kernel that needs too much shared memory."""
    described = GPUS["h100"] if gpu == "h100" else replace(GPUS["a100"], shared_kib=100)
    cp = make_context(arrange(described_devices(described, 2), 1, 2, 1), TOKENS, attention="xla")
    groups, heads, keys, values = HEADS[model]

    def array(*shape, dtype):
        return jax.ShapeDtypeStruct((1, TOKENS, *shape), dtype, sharding=jax.NamedSharding(cp.mesh, jax.P(None, "cp")))

    @partial(jax.checkpoint, policy=ExecutionConfig(dtype, checkpointing).remat_policy())
    def loss(inputs, starts):
        out = recur(cp, PallasRecurrence(lean=gpu == "lean"), Steps(*inputs, starts))
        return jnp.square(out.astype(jnp.float32)).sum()

    q, v, per_head = array(groups, keys, dtype=dtype), array(heads, values, dtype=dtype), array(heads, dtype="float32")
    inputs = q, q, v, per_head, per_head if model == "qwen3.5-9b" else None
    program = jax.jit(jax.value_and_grad(loss)).lower(inputs, array(dtype=bool)).compile()
    calls = [line for line in program.as_text().splitlines() if " custom-call(" in line]
    return {
        "launches": Counter(
            found[1] for line in calls if (found := re.search(r"recurrence_([a-z_]+)/pallas_call", line))
        ),
        "bytes_per_token": program.memory_analysis().temp_size_in_bytes / (TOKENS / 2),
    }


if __name__ == "__main__":
    print(json.dumps([compile_layer(*case) for case in json.loads(sys.argv[1])]))
