"""What every kernel for experts offers."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Tokens = Float[Array, "tokens width"]
RoutingWeights = Float[Array, "*tokens experts"]  # 0 for the experts that a token did not choose
Choices = Int[Array, "*tokens top_k"]  # a number past the last expert chooses none


class ExpertWeights(NamedTuple):
    """The experts' weights, or their gradients or specs. An activation has 1 or 2 inputs.

    With an adapter, a matrix stands for `W + B A`. That sum is never formed: tokens go through A and then through B.
    """

    up: Any  # [experts, inputs, inner, width]
    up_bias: Any  # [experts, inputs, inner], or None
    down: Any  # [experts, width, inner]
    up_a: Any = None  # [experts, rank, width]
    up_b: Any = None  # [experts, inputs, inner, rank]
    down_a: Any = None  # [experts, rank, inner]
    down_b: Any = None  # [experts, width, rank]

    def trained(self, frozen: bool) -> "ExpertWeights | None":
        """Those that have a gradient. Only an adapter does, if the experts are `frozen`."""
        own = self._replace(up=None, up_bias=None, down=None) if frozen else self
        return own if any(each is not None for each in own) else None


Gradients = tuple[Tokens, RoutingWeights, ExpertWeights | None]


@dataclass(frozen=True)
class Activation:
    """`curve(min(gate, limit))`, times `clip(up, -limit, limit) + offset` if there is a second input.

    It takes float32, and gives 0 for 0: weights are padded with 0. A kernel that can't trace JAX reads the fields.
    """

    curve: Literal["swish", "gelu", "gelu_tanh", "relu_squared"] = "swish"
    inputs: int = 2
    sharpness: float = 1.0  # of swish
    limit: float | None = None
    offset: float = 0.0

    def __call__(self, gate: Array, up: Array | None = None) -> Array:
        curved = self._curve(gate if self.limit is None else jnp.minimum(gate, self.limit))
        if up is None:
            return curved
        up = up if self.limit is None else jnp.clip(up, -self.limit, self.limit)
        return curved * (up + self.offset if self.offset else up)

    def _curve(self, x: Array) -> Array:
        if self.curve == "swish":
            return jax.nn.silu(x) if self.sharpness == 1 else x * jax.nn.sigmoid(self.sharpness * x)
        if self.curve == "relu_squared":
            return jnp.square(jax.nn.relu(x))
        return jax.nn.gelu(x, approximate=self.curve == "gelu_tanh")


class Products(Protocol):
    """Results that have a row for each token are summed in float32, and may then be rounded to the type of `x`."""

    def forward(self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights) -> Tokens:
        """Each token's sum of its experts' outputs times their routing weights."""

    def backward(
        self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights, dy: Tokens, frozen: bool,
        into: ExpertWeights | None = None,
    ) -> Gradients:  # fmt: skip
        """The gradients of `x`, of `routing`, and of `weights.trained(frozen)`, which are added to `into`."""


class ExpertKernel(Protocol):
    name: ClassVar[str]

    def products(self, activation: Activation, tokens_per_expert: int) -> Products: ...
