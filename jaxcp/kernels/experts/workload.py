"""The work on which the experts' kernel is tuned and checked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp.kernels.experts.interface import Activation, ExpertKernel, ExpertWeights
from jaxcp.kernels.workload import Results, Sample, Workload, random_array

_MOST_EXPERTS = 32  # more would take gigabytes, and their tiles are no different
_TOKENS, _EXPERTS = 421, 4  # in the check


def expert_workload(
    activation: Activation, tokens: int, experts: int, top_k: int, *, width: int, inner: int, bias: bool, dtype: str,
    rank: int = 0,
) -> Workload:  # fmt: skip
    """It is timed with as many tokens for each expert as an even routing gives it. `inner` is one `tp` rank's part.

    With a `rank`, the experts are frozen and have adapters.
    """
    per_expert, experts = -(-tokens * top_k // experts), max(min(experts, _MOST_EXPERTS), top_k)
    tokens = min(-(-per_expert * experts // top_k), 2**14)

    def inputs() -> tuple[Any, ...]:
        def random(*shape: int) -> jax.Array:
            return random_array(len(shape), dtype, *shape) * shape[-1] ** -0.5

        wide, routing = (experts, activation.inputs, inner), jax.random.uniform(jax.random.key(0), (tokens, experts))
        weights = ExpertWeights(random(*wide, width), random(*wide) if bias else None, random(experts, width, inner))
        if rank:
            shapes = _adapter_shapes(experts, activation.inputs, inner, width, rank)
            weights = weights._replace(**{name: random(*shape) for name, shape in shapes.items()})
        return random(tokens, width), routing, jnp.argsort(routing)[:, -top_k:], weights, random(tokens, width)

    def run(kernel: Any, *given: Any) -> Results:
        products = kernel.products(activation, per_expert)
        y, (dx, drouting, dweights) = products.forward(*given[:4]), products.backward(*given, frozen=rank > 0)
        return {"y": y, "dx": dx, "drouting": drouting} | {f"d{name}": x for name, x in dweights._asdict().items()}

    def run_frozen(kernel: Any, *given: Any) -> Results:
        dx, drouting, _ = kernel.products(activation, per_expert).backward(*given, frozen=True)
        return {"frozen dx": dx, "frozen drouting": drouting}

    def samples(_: ExpertKernel) -> list[Sample]:
        given = _skewed_inputs(activation.inputs, width, inner, bias, dtype)
        if not rank:
            return [(run, given), (run_frozen, given)]
        # Each of A's rows picks one feature, so that the activation's inputs stay exact.
        random, shapes = np.random.default_rng(1), _adapter_shapes(_EXPERTS, activation.inputs, inner, width, rank)
        halves = {name: (random.integers(-4, 5, shape) / 16).astype(dtype) for name, shape in shapes.items()}
        halves["up_a"] = (random.integers(width, size=(_EXPERTS, rank, 1)) == np.arange(width)).astype(dtype)
        return [(run, (*given[:3], given[3]._replace(**halves), given[4]))]

    return Workload("experts", dtype, run, inputs, samples)


def _adapter_shapes(experts: int, inputs: int, inner: int, width: int, rank: int) -> dict[str, tuple[int, ...]]:
    up = {"up_a": (experts, rank, width), "up_b": (experts, inputs, inner, rank)}
    return up | {"down_a": (experts, rank, inner), "down_b": (experts, width, rank)}


def _skewed_inputs(inputs: int, width: int, inner: int, bias: bool, dtype: str) -> tuple[Any, ...]:
    """One expert has several tiles of tokens, one has a few tokens and one has none. Some tokens are padding.

    The activation's inputs are sums of small multiples of powers of 2, which float32 adds exactly in any order.
    Otherwise rounding could put one on the other side of a clamp, where the gradient is another altogether.
    """
    random, token = np.random.default_rng(0), np.arange(_TOKENS)

    def values(*shape: int, step: float) -> np.ndarray:
        return (random.integers(-8, 9, shape, np.int8) * np.float32(step)).astype(dtype)

    choices = np.stack([np.full(_TOKENS, 3), np.where(token % 29 == 0, 2, 0)], axis=1)
    choices = np.where(token[:, None] % 3 == 0, choices[:, ::-1], choices)
    choices = np.where(token[:, None] % 100 < 88, choices, _EXPERTS).astype(np.int32)
    up = values(_EXPERTS, inputs, inner, width, step=2.0 ** -round(np.log2(width) / 2))
    up_bias = values(_EXPERTS, inputs, inner, step=1 / 8) if bias else None
    down = values(_EXPERTS, width, inner, step=0.1 / np.sqrt(inner))
    x, dy = values(_TOKENS, width, step=1 / 8), values(_TOKENS, width, step=0.21)
    routing = random.uniform(0.5, 1, (_TOKENS, _EXPERTS)).astype(np.float32)  # large, so that any lost token shows
    return x, routing, choices, ExpertWeights(up, up_bias, down), dy
