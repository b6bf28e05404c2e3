"""Every expert on every token in float32, and how far a kernel for experts is from that."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxcp.kernels.base import contract, relative_error
from jaxcp.kernels.experts.interface import Choices, ExpertKernel, ExpertWeights, RoutingWeights, Tokens

TOKENS, EXPERTS, TOP_K = 421, 4, 2


def dense_experts(
    activation: Callable[..., Array], choices: Choices, x: Tokens, routing: RoutingWeights, weights: ExpertWeights
) -> Tokens:
    wide = contract("tw,egiw->gtei", x, weights.up)
    if weights.up_bias is not None:
        wide += weights.up_bias.swapaxes(0, 1)[:, None]
    chosen = (choices[:, :, None] == jnp.arange(len(weights.up))[None, None]).any(1)
    return contract("tei,ewi->tw", activation(*wide) * jnp.where(chosen, routing, 0)[:, :, None], weights.down)


def expert_errors(
    kernel: ExpertKernel, activation: Any, *, width: int, inner: int, bias: bool, dtype: DTypeLike
) -> dict[str, float]:
    """The relative error of the kernel's output and of each gradient. `inner` is the part that one `tp` rank holds.

    One expert has several tiles of tokens, one has a few tokens and one has none. Some tokens are padding.
    """
    products = kernel.products(activation, TOKENS * TOP_K // EXPERTS)

    @jax.jit
    def errors(
        choices: Choices, x: Tokens, routing: RoutingWeights, weights: ExpertWeights, dy: Tokens
    ) -> dict[str, Array]:
        backward = partial(products.backward, x, routing, choices, weights, dy)
        got = products.forward(x, routing, choices, weights), backward(False), backward(True)[:2]
        x, weights, dy = jax.tree.map(lambda array: array.astype(jnp.float32), (x, weights, dy))
        y, pullback = jax.vjp(partial(dense_experts, activation, choices), x, routing, weights)
        want = y, pullback(dy), pullback(dy)[:2]
        of_weights = ExpertWeights("dup", "dup_bias" if bias else None, "ddown")
        names = "y", ("dx", "drouting", of_weights), ("frozen dx", "frozen drouting")
        return {
            name: relative_error(a, b) for name, a, b in zip(*map(jax.tree.leaves, (names, got, want)), strict=True)
        }

    inputs = _inputs(activation.inputs, width, inner, bias, dtype)
    return {name: float(error) for name, error in errors(_skewed_choices(), *inputs).items()}


def _skewed_choices() -> np.ndarray:
    token = np.arange(TOKENS)
    choices = np.stack([np.full(TOKENS, 3), np.where(token % 29 == 0, 2, 0)], axis=1)
    choices = np.where(token[:, None] % 3 == 0, choices[:, ::-1], choices)
    return np.where(token[:, None] % 100 < 88, choices, EXPERTS).astype(np.int32)


def _inputs(inputs: int, width: int, inner: int, bias: bool, dtype: DTypeLike) -> tuple[Any, ...]:
    """(x, routing, weights, dy)

    The activation's inputs are sums of small multiples of powers of 2, which float32 adds exactly in any order.
    Otherwise rounding could put one on the other side of a clamp, where the gradient is another altogether.
    """
    random = np.random.default_rng(0)

    def values(*shape: int, step: float) -> np.ndarray:
        return (random.integers(-8, 9, shape, np.int8) * np.float32(step)).astype(dtype)

    up = values(EXPERTS, inputs, inner, width, step=2.0 ** -round(np.log2(width) / 2))
    up_bias = values(EXPERTS, inputs, inner, step=1 / 8) if bias else None
    down = values(EXPERTS, width, inner, step=0.1 / np.sqrt(inner))
    x, dy = values(TOKENS, width, step=1 / 8), values(TOKENS, width, step=0.21)
    routing = random.uniform(0.5, 1, (TOKENS, EXPERTS)).astype(np.float32)  # large, so that any lost token shows
    return x, routing, ExpertWeights(up, up_bias, down), dy
