"""The distributions of first values that are neither constant nor normal."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array


@dataclass(frozen=True)
class Uniform:
    """With a scale of 1, torch's default for a linear layer."""

    scale: float = 1.0

    def __call__(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, shape, minval=-1) * self.scale * shape[-1] ** -0.5


@dataclass(frozen=True)
class LogRates:
    """Logarithms of the heads' rates of decay: uniform within bounds, or else 1, 2, 3, …"""

    bounds: tuple[float, float] | None = None

    def __call__(self, key: Array, shape: tuple[int, ...]) -> Array:
        if self.bounds is None:
            return jnp.broadcast_to(jnp.log(jnp.arange(shape[-1]) + 1.0), shape)
        return jnp.log(jax.random.uniform(key, shape, jnp.float32, *self.bounds))


@dataclass(frozen=True)
class TimeSteps:
    """Biases whose softplus is log-uniform."""

    least: float
    most: float
    floor: float

    def __call__(self, key: Array, shape: tuple[int, ...]) -> Array:
        steps = jnp.exp(jax.random.uniform(key, shape, jnp.float32, math.log(self.least), math.log(self.most)))
        return jnp.log(jnp.expm1(jnp.maximum(steps, self.floor)))


@dataclass(frozen=True)
class DistinctExperts:
    """For each token, the numbers of its experts."""

    experts: int

    def __call__(self, key: Array, shape: tuple[int, ...]) -> Array:
        order = jnp.argsort(jax.random.uniform(key, (*shape[:-1], self.experts)))
        return order[..., : shape[-1]].astype(jnp.float32)
