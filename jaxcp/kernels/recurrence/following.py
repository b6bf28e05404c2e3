"""Rows that go on from the end of other rows. Each turns a state S into `S @ kept + added`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.kernels.base import contract

States = Float[Array, "batch heads value key"]


def first_states(follows: Int[Array, " batch"], kept: Float[Array, "batch heads *key_by_key"], added: States) -> States:
    """The state that each row starts from. Where a state only fades, `kept` is a number for each head."""

    def one_row(last: States, row: tuple[Array, ...]) -> tuple[States, Array]:
        number, parent, kept, added = row
        first = jax.lax.dynamic_index_in_dim(last, parent + 1, keepdims=False)
        left = first * kept[:, None, None] if kept.ndim == 1 else contract("hed,hdf->hef", first, kept)
        return jax.lax.dynamic_update_index_in_dim(last, left + added, number + 1, 0), first

    nothing = jnp.zeros((len(added) + 1, *added.shape[1:]), added.dtype)
    return jax.lax.scan(one_row, nothing, (jnp.arange(len(added)), follows, kept, added))[1]
