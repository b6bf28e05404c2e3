"""Run by test_h100.py, in a process that has JAX's CUDA plugin. Prints what it finds as JSON."""

import json
import re
import sys

import jax
import jax.numpy as jnp

from jaxcp import make_context, ring_attention
from jaxcp.commands.plan.estimate import Target
from jaxcp.config.load import load_config
from jaxcp.engine.build import make_engine
from jaxcp.engine.traffic import computations
from jaxcp.hf.source import open_source
from jaxcp.runtime.gpus import GPUS, described_devices
from jaxcp.runtime.mesh import arrange

EVENTS = {"collective-permute-start": "<", "collective-permute-done": ">"}


def event(name, operation, line):
    if operation in ("custom-call", "fusion"):
        return re.search(r"/attention_([fqk])\w+/triton_kernel_call|$", line)[1]
    if operation == "collective-permute" and "ROOT" not in line:  # as a root, it is the body of an asynchronous one
        return "<>"
    return EVENTS.get(name.partition(".")[0])


def recipe(path):
    """The schedule is written with < and > for a transfer's start and end, and a letter for each kernel."""
    config = load_config(path, ["model.path=null", "mesh.cp_style=ring", "train.gradient_checkpointing=true"])
    program = make_engine(
        config, open_source(config.model), Target(GPUS["h100"], 8, None).mesh(config.mesh)
    ).compile_step()
    schedules = []
    for instructions in computations(program.as_text()).values():
        kernels = (event(name, operation, line) for name, _, operation, _, line in instructions)
        schedules.append("".join(filter(None, kernels)))
    return list(filter(None, schedules))


def kernel_calls(gpu, head_dim, dtype, style):
    cp = make_context(arrange(described_devices(GPUS[gpu], 2), 1, 2, 1), 1001, attention="triton", style=style)
    q, k = (
        jax.ShapeDtypeStruct((1, 1001, heads, head_dim), dtype, sharding=jax.NamedSharding(cp.mesh, jax.P()))
        for heads in (6, 2)
    )
    both = jax.jit(jax.grad(lambda *qkv: jnp.square(ring_attention(*qkv, cp)).sum().astype(jnp.float32), (0, 1, 2)))
    return sorted(set(re.findall(r"attention_(?:forward|\w+_gradients?)", both.lower(q, k, k).compile().as_text())))


def kernels():
    cases = [
        ("h100", 64, "bfloat16", "ulysses"),
        ("h100", 256, "bfloat16", "allgather"),
        ("h100", 80, "float32", "allgather"),
        ("a100", 128, "bfloat16", "allgather"),
    ]
    return [kernel_calls(*case) for case in cases]


if __name__ == "__main__":
    print(json.dumps(recipe(sys.argv[1]) if sys.argv[1:] else kernels()))
