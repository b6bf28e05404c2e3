"""The FLOPs that a model needs, forward and backward. Padding, masked scores and recomputation count for nothing."""

import math
from collections import Counter
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import Slot, named_weights


class Work(NamedTuple):
    """The size of a step, in arrays or in plain numbers."""

    tokens: Any
    labels: Any
    pairs: Any  # of a query and a key that it sees, summed over the layers


def attended_pairs(positions: Int[Array, "*rows seq"], windows: tuple[int | None, ...]) -> Float[Array, ""]:
    """Documents of 3 and 5 tokens have 6 + 15 in each layer. A float, since one long row has more than 2³¹."""
    seen = (positions + 1).astype(jnp.float32)
    each = [layers * jnp.minimum(seen, float(window or math.inf)).sum() for window, layers in Counter(windows).items()]
    return jnp.stack(each).sum()


def flop_rates(model: Decoder) -> Work:
    """A weight takes 6 for each token that meets it, or 4 if frozen, and a pair 12 for each feature.

    Only labels meet the head.
    """

    def rate(slot: Slot) -> int:
        return (4 if slot.frozen else 6) * math.prod(slot.full_shape)

    slots = [weight.slot for weight in named_weights(model.layers).values()]
    features = model.spec.mixer.heads * model.spec.mixer.head_dim
    return Work(sum(rate(slot) for slot in slots if len(slot.shape) == 2), rate(model.head.slot), 12 * features)
