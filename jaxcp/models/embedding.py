"""Looking tokens up in the embedding. Under `fsdp`, each device has some features of every token's row."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxcp.models.layers import Hidden
from jaxcp.models.weights import Weight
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
