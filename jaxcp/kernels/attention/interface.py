"""What every attention kernel offers, and how results over different keys are merged."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcp.kernels.attention.mask import Mask, Ranges

Queries = Float[Array, "batch queries heads dim"]
Keys = Float[Array, "batch keys kv_heads dim"]
PerQuery = Float[Array, "batch queries heads"]
OneHead = Float[Array, "problems tokens dim"]
Partial = tuple[Queries, PerQuery]  # (out, lse) over some of the keys
Gradients = tuple[Queries, Keys, Keys]
Sums = tuple[Queries | None, Keys | None, Keys | None]  # running sums of gradients; None stands for zeros

NO_SUMS: Sums = (None, None, None)

# The lse of a query that sees no key. It is finite so that differences of two such values are not NaN.
NO_KEYS = -1e30


@dataclass(frozen=True)
class Problem:
    """What one device asks of an attention kernel in one call."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: str
    window: int | None = None  # in tokens of the whole row
    ring: int = 1  # the ranks over which the row's keys are spread

    @classmethod
    def of(cls, q: Queries, k: Keys, v: Keys, window: int | None, ring: int = 1) -> "Problem":
        (batch, queries, heads, key_dim), (_, keys, kv_heads, value_dim) = q.shape, v.shape
        return cls(batch, queries, keys, heads, kv_heads, key_dim, value_dim, k.dtype.name, window, ring)


class Kernel(ABC):
    """Grouped-query attention of one block of queries on one block of keys. Results are float32.

    `mask` says which keys each query sees. `window` repeats, as a constant, the most keys that a window leaves in a
    range: a kernel whose mask is compiled in needs that. `into` holds the results for other keys, which the new ones
    join, in place where the kernel can. With `rounded`, `out` and `dq` are final, and may come in the type of `q`.
    """

    name: str
    tile: int  # work is done or skipped in tiles of this many tokens
    # Whether, in a ring, tokens must go to the ranks one at a time, so that every hop's mask is causal.
    needs_stripes = False

    @property
    def for_any_ranges(self) -> "Kernel":
        """Itself, unless it is made for causal ranges."""
        return self

    def unsupported_reason(self, problem: Problem) -> str | None:
        """Why it can't do this, in words that follow "the kernel"; None if it can."""
        return None

    @abstractmethod
    def forward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float,
        *, window: int | None = None, into: Partial | None = None, rounded: bool = False,
    ) -> Partial:  # fmt: skip
        """The output, and the log of the sum of exponentiated scores: 0 and `NO_KEYS` for an empty range."""

    @abstractmethod
    def backward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery,
        *, window: int | None = None, into: Sums = NO_SUMS, rounded: bool = False,
    ) -> Gradients:  # fmt: skip
        """This block's share of (dq, dk, dv). `lse` and `delta = Σ dout · out` are over all keys, not these alone."""

    def decode(self, q: OneHead, k: OneHead, v: OneHead, seen: Ranges, scale: float) -> tuple[OneHead, Array]:
        """`forward` for a few queries and many keys. A problem is one key/value head, whose group are its queries."""
        out, lse = self.forward(q[:, :, None], k[:, :, None], v[:, :, None], seen, scale)
        return out[:, :, 0], lse[:, :, 0]


def nothing_seen(q: Queries, v: Keys) -> Partial:
    return jnp.zeros((*q.shape[:-1], v.shape[-1]), jnp.float32), jnp.full(q.shape[:-1], NO_KEYS, jnp.float32)


def delta_of(dout: Queries, out: Queries) -> PerQuery:
    return (dout.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)


def merge(a: Partial | None, b: Partial) -> Partial:
    """Attention over the keys of both, from the float32 (out, lse) of each."""
    if a is None:
        return b
    (out_a, lse_a), (out_b, lse_b) = a, b
    share, wide = jax.nn.sigmoid(lse_b - lse_a)[..., None], out_a.astype(jnp.float32)
    return (wide + share * (out_b.astype(jnp.float32) - wide)).astype(out_a.dtype), jnp.logaddexp(lse_a, lse_b)


def add_gradients(sums: Sums, more: Gradients) -> Gradients:
    dq, dk, dv = (
        new if old is None else (old.astype(jnp.float32) + new).astype(old.dtype)
        for old, new in zip(sums, more, strict=True)
    )
    return dq, dk, dv
