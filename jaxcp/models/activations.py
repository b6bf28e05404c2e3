"""What lies between a feed-forward's projections. Each takes float32, and gives 0 for 0: weights are padded with 0."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.kernels.experts.interface import Formula


@dataclass(frozen=True)
class SwiGLU:
    inputs: ClassVar[int] = 2
    formula: ClassVar[Formula] = Formula("swish")

    def __call__(self, gate: Array, up: Array) -> Array:
        return jax.nn.silu(gate) * up


@dataclass(frozen=True)
class GeGLU:
    inputs: ClassVar[int] = 2
    formula: ClassVar[Formula] = Formula("gelu_tanh")

    def __call__(self, gate: Array, up: Array) -> Array:
        return jax.nn.gelu(gate, approximate=True) * up


@dataclass(frozen=True)
class ClampedSwiGLU:
    inputs: ClassVar[int] = 2
    sharpness: float
    limit: float

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.sharpness * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)

    @property
    def formula(self) -> Formula:
        return Formula("swish", self.sharpness, self.limit, offset=1.0)


@dataclass(frozen=True)
class LimitedSwiGLU:
    inputs: ClassVar[int] = 2
    limit: float

    def __call__(self, gate: Array, up: Array) -> Array:
        return jax.nn.silu(jnp.minimum(gate, self.limit)) * jnp.clip(up, -self.limit, self.limit)

    @property
    def formula(self) -> Formula:
        return Formula("swish", limit=self.limit)


@dataclass(frozen=True)
class GELU:
    inputs: ClassVar[int] = 1
    approximate: bool

    def __call__(self, up: Array) -> Array:
        return jax.nn.gelu(up, approximate=self.approximate)

    @property
    def formula(self) -> Formula:
        return Formula("gelu_tanh" if self.approximate else "gelu")


@dataclass(frozen=True)
class SquaredReLU:
    inputs: ClassVar[int] = 1
    formula: ClassVar[Formula] = Formula("relu_squared")

    def __call__(self, up: Array) -> Array:
        return jnp.square(jax.nn.relu(up))


Activation = SwiGLU | GeGLU | ClampedSwiGLU | LimitedSwiGLU | GELU | SquaredReLU
