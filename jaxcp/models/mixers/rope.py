"""Rotary position embeddings, and the ways of extending them to longer rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

Heads = Float[Array, "batch seq heads dim"]


class Rotation(NamedTuple):
    cos: Float[Array, "batch seq 1 pairs"]
    sin: Float[Array, "batch seq 1 pairs"]

    def apply(self, x: Heads, interleaved: bool = False) -> Heads:
        """Feature `i` pairs with `i + pairs`, or if `interleaved` with its neighbour. Any after those stay."""
        pairs = self.cos.shape[-1]
        if interleaved:
            turned, rest = jnp.split(x, [2 * pairs], axis=-1)
            return jnp.concatenate([self._interleaved(turned), rest], -1)
        a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        return jnp.concatenate([*self._turn(a, b), rest], -1).astype(x.dtype)

    def apply_to_last(self, x: Heads) -> Heads:
        """It turns the last features, and neighbours are pairs."""
        rest, turned = jnp.split(x, [x.shape[-1] - 2 * self.cos.shape[-1]], axis=-1)
        return jnp.concatenate([rest, self._interleaved(turned)], -1)

    def inverse(self) -> "Rotation":
        return Rotation(self.cos, -self.sin)

    def _turn(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a * self.cos - b * self.sin, b * self.cos + a * self.sin

    def _interleaved(self, x: Heads) -> Heads:
        a, b = jnp.unstack(x.astype(jnp.float32).reshape(*x.shape[:-1], -1, 2), axis=-1)
        return jnp.stack(self._turn(a, b), -1).reshape(x.shape).astype(x.dtype)


@dataclass(frozen=True)
class Rope:
    """Unscaled RoPE. Frequencies are rounded to float32 at each stage, since the checkpoints were trained so."""

    theta: float

    def frequencies(self, dim: int) -> Float[np.ndarray, " pairs"]:
        exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
        return 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)

    def magnitude(self) -> float:
        return 1.0

    def rotation(self, positions: Int[Array, "batch seq"], dim: int) -> Rotation:
        return self._by(positions, self.frequencies(dim)[None, None])

    def rotation_by_axes(self, positions: Int[Array, "batch seq 3"], dim: int, sections: tuple[int, ...]) -> Rotation:
        """M-RoPE. The pairs follow time, row and column in turn, and time alone once a section is used up."""
        pair = np.arange(dim // 2)
        axis = np.where(pair // 3 < np.array(sections)[pair % 3], pair % 3, 0)
        return self._by(positions[:, :, axis], self.frequencies(dim)[None, None])

    def _by(self, positions: Int[Array, "batch seq *pairs"], frequencies: ArrayLike) -> Rotation:
        angles = (positions.reshape(*positions.shape[:2], -1).astype(jnp.float32) * frequencies)[:, :, None]
        return Rotation(jnp.cos(angles) * self.magnitude(), jnp.sin(angles) * self.magnitude())


@dataclass(frozen=True)
class LinearRope(Rope):
    """Every frequency is slowed by `factor`."""

    factor: float

    def frequencies(self, dim: int) -> Float[np.ndarray, " pairs"]:
        return super().frequencies(dim) / self.factor


@dataclass(frozen=True)
class ProportionalRope(LinearRope):
    """Only the fastest pairs rotate."""

    part: float

    def frequencies(self, dim: int) -> Float[np.ndarray, " pairs"]:
        return super().frequencies(dim) * (np.arange(dim // 2) < self.part * dim // 2)


@dataclass(frozen=True)
class Llama3Rope(Rope):
    """Pairs that rotated few times in the original context are slowed, those that rotated many times are not."""

    factor: float
    original_positions: int
    low_freq_factor: float
    high_freq_factor: float

    def frequencies(self, dim: int) -> Float[np.ndarray, " pairs"]:
        plain = super().frequencies(dim)
        rotations = self.original_positions / (2 * math.pi / plain)
        kept = np.clip((rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return (1 - kept) * plain / self.factor + kept * plain


@dataclass(frozen=True)
class YarnRope(Rope):
    """Like `Llama3Rope`, but blended by the pair's number, and scaled by `attention_factor`."""

    factor: float
    original_positions: int
    beta_slow: float
    beta_fast: float
    truncate: bool
    attention_factor: float

    def frequencies(self, dim: int) -> Float[np.ndarray, " pairs"]:
        def pair_with(rotations: float) -> float:
            return dim / 2 * math.log(self.original_positions / (2 * math.pi * rotations), self.theta)

        first, last = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        kept = 1 - np.clip((np.arange(dim // 2, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
        plain = super().frequencies(dim)
        return plain / self.factor * (1 - kept) + plain * kept

    def magnitude(self) -> float:
        return self.attention_factor


@dataclass(frozen=True)
class LongRope(Rope):
    """Each pair is slowed by a factor of its own. Documents longer than the original context take the long factors."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_positions: int
    attention_factor: float

    def rotation_by_length(
        self, positions: Int[Array, "batch seq"], dim: int, document_lengths: Int[Array, "batch seq"]
    ) -> Rotation:
        powers = (self.theta ** (np.arange(0, dim, 2, dtype=np.float32) / dim).astype(np.float64)).astype(np.float32)
        factors = np.array([self.short_factors, self.long_factors], np.float32)
        short, long = 1 / (factors * powers)[:, None, None]
        return self._by(positions, jnp.where(document_lengths[..., None] > self.original_positions, long, short))

    def magnitude(self) -> float:
        return self.attention_factor
