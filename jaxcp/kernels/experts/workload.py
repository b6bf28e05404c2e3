"""The work on which the experts' kernel is tuned."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxcp.kernels.experts.interface import ExpertKernel, ExpertWeights
from jaxcp.kernels.gpu.tuning import Workload

_MOST_EXPERTS = 32  # more would take gigabytes, and their tiles are no different


def expert_workload(
    activation: Any, tokens: int, experts: int, top_k: int, *, width: int, inner: int, bias: bool, dtype: str
) -> Workload:
    """Forward and backward, with as many tokens for each expert as an even routing gives it."""
    per_expert, experts = -(-tokens * top_k // experts), max(min(experts, _MOST_EXPERTS), top_k)
    tokens = min(-(-per_expert * experts // top_k), 2**14)

    def inputs() -> tuple[Any, ...]:
        def random(*shape: int) -> jax.Array:
            return jax.random.normal(jax.random.key(len(shape)), shape, dtype) * shape[-1] ** -0.5

        wide, routing = (experts, activation.inputs, inner), jax.random.uniform(jax.random.key(0), (tokens, experts))
        weights = ExpertWeights(random(*wide, width), random(*wide) if bias else None, random(experts, width, inner))
        return random(tokens, width), routing, jnp.argsort(routing)[:, -top_k:], weights

    def run(kernel: ExpertKernel, *given: Any) -> Any:
        products = kernel.products(activation, per_expert)
        return products.backward(*given, products.forward(*given).astype(dtype), False)  # type: ignore[call-arg]

    return Workload(run, inputs)
