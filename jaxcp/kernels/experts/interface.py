"""What every kernel for experts offers."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from jaxtyping import Array, Float, Int

Tokens = Float[Array, "tokens width"]
RoutingWeights = Float[Array, "*tokens experts"]  # 0 for the experts that a token did not choose
Choices = Int[Array, "*tokens top_k"]  # a number past the last expert chooses none


class ExpertWeights(NamedTuple):
    """The experts' weights, or their gradients or specs. An activation has 1 or 2 inputs."""

    up: Any  # [experts, inputs, inner, width]
    up_bias: Any  # [experts, inputs, inner], or None
    down: Any  # [experts, width, inner]


Gradients = tuple[Tokens, RoutingWeights, ExpertWeights | None]


@dataclass(frozen=True)
class Formula:
    """`curve(min(gate, limit))`, times `clip(up, -limit, limit) + offset` if there is a second input."""

    curve: Literal["swish", "gelu", "gelu_tanh", "relu_squared"]
    sharpness: float = 1.0  # of swish
    limit: float | None = None
    offset: float = 0.0


class Activation(Protocol):
    @property
    def formula(self) -> Formula:
        """The same function, for a kernel that can't trace JAX."""

    @property
    def __call__(self) -> Any: ...


class Products(Protocol):
    """Results that have a row for each token are summed in float32, and may then be rounded to the type of `x`."""

    def forward(self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights) -> Tokens:
        """Each token's sum of its experts' outputs times their routing weights."""

    def backward(
        self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights, dy: Tokens, frozen: bool,
        into: ExpertWeights | None = None,
    ) -> Gradients:  # fmt: skip
        """The gradients of `x`, of `routing` and, unless they are frozen, of the weights, which are added to `into`."""


class ExpertKernel(Protocol):
    @property
    def name(self) -> str: ...

    def products(self, activation: Activation, tokens_per_expert: int) -> Products: ...
