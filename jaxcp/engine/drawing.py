"""From a slot's logits to its next token."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


class Drawn(NamedTuple):
    tokens: Int[Array, "*slots"]
    logprobs: Float[Array, "*slots"]  # under the temperature, and before `top_k` and `top_p`
    entropies: Float[Array, "*slots"]  # of that distribution


@dataclass(frozen=True)
class Drawing:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0

    def draw(self, logits: Float[Array, " vocab"], seeds: UInt32[Array, " numbers"]) -> Drawn:
        """The token whose log-probability is highest once Gumbel noise is added, which is a fair draw.

        Each id's noise follows from `seeds` and the id alone. So the mesh and the other slots change no draw, and
        rounding changes one only in a near tie.
        """
        logprobs = jax.nn.log_softmax(logits / (self.temperature or 1))
        scores = logprobs
        if self.temperature:
            key = jax.random.key(0, impl="threefry2x32")
            for seed in seeds:
                key = jax.random.fold_in(key, seed)
            scores = self._allowed(logprobs) + jax.random.gumbel(key, logprobs.shape)
        token = scores.argmax()
        return Drawn(token, logprobs[token], -jnp.where(logprobs > -jnp.inf, jnp.exp(logprobs) * logprobs, 0).sum())

    def _allowed(self, logprobs: Array) -> Array:
        """As in `transformers`, `top_p` is a share of what `top_k` has left."""
        count = min(self.top_k or len(logprobs), len(logprobs))
        if count == len(logprobs) and self.top_p == 1:
            return logprobs
        best = jax.lax.top_k(logprobs, count)[0]
        if self.top_p < 1:
            shares = jax.nn.softmax(best)
            best = jnp.where(jnp.cumsum(shares) - shares < self.top_p, best, jnp.inf)
        return jnp.where(logprobs < best.min(), -jnp.inf, logprobs)
