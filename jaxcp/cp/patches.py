"""Images under `cp`. A row's images lie one after another in a row of their own, which is sharded as text is.

    tokens    a a [■ ■ ■ ■] a a a [■ ■] a        each ■ is an image token
    slots     ■ ■ ■ ■ ■ ■ · ·                    one for each, and then padding up to a fixed number
    patches   several for each slot              they stay together, since they merge into that token

So every rank has an even share of every large image, and of any number of small ones.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcp.cp.context import CPContext
from jaxcp.cp.layout import Layout
from jaxcp.kernels.attention.interface import Kernel
from jaxcp.runtime.sharding import BY_TOKEN, per_device


def patch_context(text: CPContext, slots: int, merged: int, kernel: Kernel) -> CPContext:
    """For at least `slots` image tokens of `merged` patches each. Its rows have no padding of their own."""
    by_slot = Layout.fit(slots, text.layout.ranks, max(kernel.tile // merged, 1))
    layout = Layout(by_slot.padded_len * merged, by_slot.ranks, by_slot.chunk * merged)
    return replace(text, layout=layout, kernel=kernel, spares=())


def to_tokens(
    patches: CPContext, features: Float[Array, "batch slots width"], wanted: Int[Array, "batch seq"]
) -> Float[Array, "batch seq width"]:
    """Each token gets the features of the slot that it wants, or zeros for -1. Both are in the order of their shards.

    The ranks pass their features round, and each keeps those that it needs, so none ever holds them all.
    """
    order, axis, ranks = patches.layout.chunk_order(), patches.axis, patches.layout.ranks
    chunk, held = features.shape[1] // len(order), features.shape[1] // ranks

    def local(features: Array, wanted: Array) -> Array:
        place = jnp.where(wanted < 0, -1, jnp.asarray(np.argsort(order))[wanted // chunk] * chunk + wanted % chunk)

        def from_block(block: Array, hop: Array | int) -> Array:
            at = place - (jax.lax.axis_index(axis) - hop) % ranks * held
            at = jnp.where((at >= 0) & (at < held), at, held)
            return jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(block, at)

        def one_hop(carry: tuple[Array, Array], hop: Array) -> tuple[tuple[Array, Array], None]:
            block = jax.lax.ppermute(carry[0], axis, [(rank, (rank + 1) % ranks) for rank in range(ranks)])
            return (block, carry[1] + from_block(block, hop)), None

        return jax.lax.scan(one_hop, (features, from_block(features, 0)), jnp.arange(1, ranks))[0][1]

    return per_device(patches.mesh, local, BY_TOKEN, BY_TOKEN)(features, wanted)
