"""One expert layer's forward and backward time on the CPU, against the number of experts: python benchmarks/experts.py

The layer is that of the race's Qwen3-MoE, on 8,192 random tokens. The sizes take turns.
"""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from models import MODELS

from jaxcp import make_mesh
from jaxcp.hf.config.description import describe
from jaxcp.kernels.experts.xla import XlaExperts
from jaxcp.models.moe.experts import Experts
from jaxcp.models.weights import ParameterFactory, map_weights, trainable, with_weights
from jaxcp.runtime.sharding import Placement

TOKENS, COUNTS, TURNS = 8192, (8, 32, 128), 7


def both_passes(count: int) -> Callable[[], object]:
    spec, random = describe(MODELS["qwen3_moe"], {"num_experts": count})[1], np.random.default_rng(0)
    shapes = Experts(ParameterFactory(Placement(make_mesh())), spec.width, spec.layers[0].feed_forward)
    layer = with_weights(
        shapes,
        map_weights(
            lambda _, spec: jnp.asarray(0.02 * random.standard_normal(spec.shape, np.float32)), trainable(shapes)
        ),
    )
    x = jnp.asarray(random.standard_normal((1, TOKENS, spec.width), np.float32))

    def loss(layer: Experts, x: jax.Array) -> jax.Array:
        return jnp.square(layer(x, jnp.ones((1, TOKENS), bool), XlaExperts())[0]).sum()

    program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(layer, x).compile()
    return lambda: jax.block_until_ready(program(layer, x))


def seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    runs = [both_passes(count) for count in COUNTS]
    times = np.median([[seconds(run) for run in runs] for _ in range(TURNS)], axis=0)
    print("| Experts | Seconds | Against 8 |\n|---|---|---|")
    for count, taken in zip(COUNTS, times, strict=True):
        print(f"| {count} | {taken:.2f} | {taken / times[0] - 1:+.0%} |")
