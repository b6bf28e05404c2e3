"""Dense latent attention, in which a block's keys and values exist only while a kernel works on them.

    latents ─ up ─▶ each head's unrotated key, and its value        the rotated key is the same for all heads

To a style, latents and rotated keys are the keys and values of one head, and `up` stays in place with the queries.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcp.kernels.attention.interface import NO_SUMS, Kernel, Keys, Partial, PerQuery, Queries, nothing_seen
from jaxcp.kernels.attention.mask import Mask
from jaxcp.kernels.base import contract


class LatentQueries(NamedTuple):
    """Or their gradients."""

    q: Queries  # the unrotated features, and then the rotated ones
    up: Float[Array, "heads unrotated+value rank"]  # in float32, so that its gradient is

    @property
    def shape(self) -> tuple[int, ...]:
        return self.q.shape

    @property
    def dtype(self) -> Any:
        return self.q.dtype


def expand(queries: LatentQueries, latents: Keys, rotated: Keys) -> tuple[Keys, Keys]:
    """The keys and values of every head. Under Ulysses, a device may have several copies of the latents."""
    (batch, tokens, copies, _), (heads, dim) = latents.shape, queries.shape[2:]
    wide = contract("btcr,chor->btcho", latents, _by_copy(queries.up, 0, copies).astype(latents.dtype))
    k, v = jnp.split(wide.astype(latents.dtype).reshape(batch, tokens, heads, -1), [dim - rotated.shape[3]], axis=3)
    return jnp.concatenate([k, jnp.repeat(rotated, heads // copies, axis=2)], axis=3), v


def no_keys_yet(q: Queries | LatentQueries, v: Keys) -> Partial:
    """`nothing_seen`, for either kind of query."""
    if isinstance(q, LatentQueries):
        return nothing_seen(q.q, q.up[:, q.shape[3] - v.shape[3] :, 0])
    return nothing_seen(q, v)


@dataclass(frozen=True)
class ExpandingKernel:
    kernel: Kernel

    @property
    def needs_stripes(self) -> bool:
        return self.kernel.needs_stripes

    def forward(self, q: Any, k: Keys, v: Keys, mask: Mask, scale: float, **options: Any) -> Partial:
        return self.kernel.forward(q.q, *expand(q, k, v), mask, scale, **options)

    def backward(
        self, q: Any, k: Keys, v: Keys, mask: Mask, scale: float, dout: Queries, lse: PerQuery, delta: PerQuery,
        *, into: Any = NO_SUMS, **options: Any,
    ) -> tuple[Any, Keys, Keys]:  # fmt: skip
        """Of `into`, only the queries' sums may be given."""
        (so_far, dup), copies = into[0] or (None, 0), k.shape[2]
        given = q.q, *expand(q, k, v), mask, scale, dout, lse, delta
        dq, dk, dv = self.kernel.backward(*given, into=(so_far, None, None), **options)
        dk, drotated = jnp.split(dk, [dk.shape[3] - v.shape[3]], axis=3)
        dwide = _by_copy(jnp.concatenate([dk, dv], axis=3).astype(k.dtype), 2, copies)
        dup += contract("btcho,btcr->chor", dwide, k).reshape(q.up.shape)
        dlatents = contract("btcho,chor->btcr", dwide, _by_copy(q.up, 0, copies).astype(k.dtype))
        return LatentQueries(dq, dup), dlatents, _by_copy(drotated, 2, copies).sum(3)


def _by_copy(x: Array, heads: int, copies: int) -> Array:
    """Splits the axis `heads` by the copy of the latents that each head reads."""
    return x.reshape(*x.shape[:heads], copies, -1, *x.shape[heads + 1 :])
