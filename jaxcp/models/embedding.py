"""The embedding and the head. Under `fsdp`, each device has some features of every token's row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from jaxcp.models.layers import Hidden
from jaxcp.models.weights import ParameterFactory, ParameterSpec, Weight
from jaxcp.runtime.sharding import BY_TOKEN, mesh_axes, shard_count


def look_up(table: Weight, ids: Int[Array, "batch seq"]) -> Hidden:
    """No work can hide this traffic, so it moves the tokens' rows or the whole table, whichever is much smaller."""
    spec, vocab = table.spec, mesh_axes("vocab")
    tokens = ids.size // (shard_count(spec.mesh, "batch") * shard_count(spec.mesh, "seq"))
    if not spec.is_gathered or 2 * tokens > spec.shape[0] // shard_count(spec.mesh, "vocab"):
        return jnp.take(table.fetch(spec.dtype), ids, axis=0, mode="clip")
    peers = spec.sharding.spec[1]

    def local(shard: Array, ids: Array) -> Hidden:
        places = jax.lax.all_gather(ids, peers) - jax.lax.axis_index(vocab) * len(shard)
        parts = shard.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jax.lax.psum(jax.lax.all_to_all(parts, peers, 0, 3, tiled=True)[0], vocab)

    on_mesh = jax.shard_map(local, mesh=spec.mesh, in_specs=(spec.sharding.spec, BY_TOKEN), out_specs=BY_TOKEN)
    return on_mesh(table.get_value(), ids)[..., : spec.shape[1]]


def without_gradient_at(pad_id: int | None, ids: Int[Array, "batch seq"], x: Hidden) -> Hidden:
    return x if pad_id is None else jnp.where((ids == pad_id)[..., None], jax.lax.stop_gradient(x), x)


class TokenRows(nnx.Module):
    """A few tokens' rows of a frozen embedding or head, which are trained and stand in for the table's own."""

    def __init__(self, table: ParameterSpec, ids: tuple[int, ...], name: str) -> None:
        self.ids = ids
        self.adapter = ParameterFactory(table.placement).weight((None, "embed"), (len(ids), table.shape[1]), "zeros")
        self.adapter.redescribe(name=name)

    def substitute(self, embeddings: Hidden, input_ids: Int[Array, "batch seq"]) -> Hidden:
        matches = input_ids[..., None] == np.array(self.ids)[None, None]
        trained = jnp.take(self.adapter.fetch(), matches.argmax(-1), axis=0, mode="clip")
        return jnp.where(matches.any(-1, keepdims=True), trained, embeddings)

    def copy_from(self, table: Weight) -> None:
        """Start as the table's own rows."""
        spec = self.adapter.spec

        def rows(stored: Array) -> Array:
            return spec.store(stored[np.array(self.ids), : spec.shape[1]].astype(jnp.float32))

        self.adapter.set_value(jax.jit(rows, out_shardings=spec.sharding)(table.get_value()))


class Head(NamedTuple):
    """What turns the last hidden states into logits."""

    weight: Weight
    rows: TokenRows | None = None
    cap: float | None = None


def capped(logits: Array, cap: float | None) -> Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)
