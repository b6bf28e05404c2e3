"""Decoding moves queries, not keys.

The prompts' keys stay where the forward pass left them, sharded over `cp`, and over `tp` by head. The sequences that
are being continued have a slot each, and the slots are sharded over `cp` as a row's tokens are:

    every rank gathers all slots' queries → attends to its own part of the prompts → each slot's rank merges by `lse`

So a prompt's keys are held once, and read once for all its samples. A slot's own keys never leave its rank.
"""

from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxcp.cp.context import CPContext
from jaxcp.cp.layout import Layout
from jaxcp.kernels.attention.interface import NO_KEYS, Kernel, Partial, PerQuery, Queries, merge
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.base import contract_batches, pad_axis, pad_to_multiple
from jaxcp.kernels.sparse.interface import NONE, Chosen
from jaxcp.kernels.sparse.xla import index_scores
from jaxcp.runtime.sharding import BY_HEAD, BY_TOKEN, partition_spec, per_device, shard_count

OwnKeys = Float[Array, "batch slots kv_heads keys dim"]
_AXIS = CPContext.axis
_TILE = 512  # a rank's keys are padded to whole ones, so that no kernel copies them


@dataclass(frozen=True)
class SlotContext(CPContext):
    """For a row of slots. They have no order, so none is moved."""

    @classmethod
    def like(cls, cp: CPContext, slots: int, kernel: Kernel) -> "SlotContext":
        return cls(cp.mesh, Layout(slots, cp.layout.ranks, slots // cp.layout.ranks), kernel)

    def to_contiguous(self, x: Array) -> Array:
        return x

    def from_contiguous(self, x: Array) -> Array:
        return x


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PromptKeys:
    """Of a row of prompts. A key may stand for a group of `stride` tokens."""

    keys: Float[Array, "batch kv_heads padded dim"]
    layout: Layout = field(metadata={"static": True})
    stride: int = field(metadata={"static": True})

    @classmethod
    def of(
        cls, cp: CPContext, keys: Float[Array, "batch seq kv_heads dim"], layout: Layout, stride: int
    ) -> "PromptKeys":
        def local(keys: Array) -> Array:
            return pad_to_multiple(keys.swapaxes(1, 2), 2, _TILE if keys.shape[1] > _TILE else 8)

        heads = head_axis(cp.mesh, keys.shape[2])
        specs = partition_spec("batch", "seq", heads), partition_spec("batch", heads, "seq")
        return cls(per_device(cp.mesh, local, *specs)(keys), layout, stride)

    def spec(self, mesh: Mesh) -> PartitionSpec:
        return partition_spec("batch", head_axis(mesh, self.keys.shape[1]), "seq")


def head_axis(mesh: Mesh, heads: int) -> str | None:
    """A key that all heads share is the same on every `tp` rank."""
    return None if heads % shard_count(mesh, "heads") else "heads"


def take_tokens(
    mesh: Mesh, layout: Layout, x: Float[Array, "batch seq heads dim"], at: Int[Array, "batch *places"]
) -> Array:
    """From sharded rows, to every `cp` rank. A negative place gives 0."""

    def local(x: Array, at: Array) -> Array:
        place, is_own = _on_this_rank(layout, at)
        taken = jax.vmap(lambda row, place: row[place])(x, place)
        return jax.lax.psum(jnp.where(is_own[..., None, None], taken, 0), _AXIS)

    heads = head_axis(mesh, x.shape[2])
    specs = partition_spec("batch", "seq", heads), partition_spec("batch")
    return per_device(mesh, local, specs, partition_spec("batch", *[None] * (at.ndim - 1), heads))(x, at)


def attend_to_prompts(cp: CPContext, q: Queries, k: PromptKeys, v: PromptKeys, seen: Ranges, scale: float) -> Partial:
    def local(q: Queries, keys: Array, values: Array, seen: Ranges) -> Partial:
        q, seen = _of_all_slots((q, seen))
        (batch, slots, heads, dim), kv_heads = q.shape, keys.shape[1]

        def on_this_rank(in_row: Array) -> Array:
            own = k.layout.count_before(in_row, jax.lax.axis_index(_AXIS))
            return own.repeat(heads // kv_heads, axis=1).repeat(kv_heads, axis=0)

        folded = q.reshape(batch, slots, kv_heads, -1, dim).swapaxes(1, 2).reshape(batch * kv_heads, -1, dim)
        keys, values = (x.reshape(-1, *x.shape[2:]) for x in (keys, values))
        found = cp.kernel.decode(folded, keys, values, jax.tree.map(on_this_rank, seen), scale)
        out, lse = (x.reshape(batch, kv_heads, slots, -1).swapaxes(1, 2) for x in found)
        return _merged_at_home(out.reshape(batch, slots, heads, -1), lse.reshape(q.shape[:3]))

    specs = BY_HEAD, k.spec(cp.mesh), v.spec(cp.mesh), BY_TOKEN
    return per_device(cp.mesh, local, specs, BY_HEAD)(q, k.keys, v.keys, seen)


def attend_in_slots(cp: CPContext, q: Queries, k: OwnKeys, v: OwnKeys, seen: Ranges, scale: float) -> Partial:
    """Each slot to a range of its own keys. XLA's loops would take the slots one at a time, so it has one product."""
    if cp.kernel.name == "xla":
        return attend_to_own(q, k, v, seen.sees(jnp.arange(k.shape[3])), scale)

    def local(q: Queries, k: OwnKeys, v: OwnKeys, seen: Ranges) -> Partial:
        folded = q.reshape(-1, q.shape[2] // k.shape[2], q.shape[3])
        seen = jax.tree.map(lambda x: x.repeat(q.shape[2], axis=1).reshape(folded.shape[:2]), seen)
        out, lse = cp.kernel.decode(folded, k.reshape(-1, *k.shape[3:]), v.reshape(-1, *v.shape[3:]), seen, scale)
        return out.reshape(*q.shape[:3], -1), lse.reshape(q.shape[:3])

    own = partition_spec("batch", "seq", head_axis(cp.mesh, k.shape[2]))
    return per_device(cp.mesh, local, (BY_HEAD, own, own, BY_TOKEN), BY_HEAD)(q, k, v, seen)


def attend_to_chosen(mesh: Mesh, q: Queries, k: PromptKeys, chosen: Chosen, scale: float) -> Partial:
    """`chosen` are places in the row of keys, which all heads share, and which are the values too."""

    def local(q: Queries, keys: Array, chosen: Chosen) -> Partial:
        q, chosen = _of_all_slots((q, chosen))
        place, is_own = _on_this_rank(k.layout, chosen)
        own = jax.vmap(lambda row, place: row[place])(keys[:, 0], place)[:, :, None]
        return _merged_at_home(*attend_to_own(q, own, own, is_own, scale))

    return per_device(mesh, local, (BY_HEAD, k.spec(mesh), BY_TOKEN), BY_HEAD)(q, k.keys, chosen)


def attend_to_own(q: Queries, k: OwnKeys, v: OwnKeys, seen: Bool[Array, "batch slots keys"], scale: float) -> Partial:
    """Each slot to keys of its own, with no traffic."""
    scores = contract_batches("bskgd,bsknd->bskgn", q.reshape(*k.shape[:3], -1, q.shape[3]), k) * scale
    scores = jnp.where(seen[:, :, None, None], scores, -jnp.inf)
    peak = jnp.maximum(scores.max(-1, keepdims=True), NO_KEYS)
    weights = jnp.exp(scores - peak)
    total = jnp.maximum(weights.sum(-1, keepdims=True), 1)  # the peak's own weight is 1
    out = contract_batches("bskgn,bsknd->bskgd", weights.astype(v.dtype), v) / total
    return out.reshape(*q.shape[:3], -1), (peak + jnp.log(total)).reshape(q.shape[:3])


def choose_keys(
    mesh: Mesh, q: Queries, weights: PerQuery, k: PromptKeys, seen: Ranges, own: OwnKeys, count: Array, top_k: int
) -> Chosen:
    """Each slot's best keys, numbered from its prompt's first. `count` are its own. Of equals, the first wins."""

    def local(q: Queries, weights: PerQuery, keys: Array, seen: Ranges, own: OwnKeys, count: Array) -> Chosen:
        all_q, all_weights, (start, end) = _of_all_slots((q, weights, seen))
        index = pad_axis(k.layout.index(jax.lax.axis_index(_AXIS)), 0, keys.shape[2], -1)
        is_seen = Ranges(start, end).sees(index)
        scores = jnp.where(is_seen, jax.vmap(index_scores)(all_q, all_weights, keys[:, 0]), -jnp.inf)
        best, at = jax.lax.top_k(scores, min(top_k, len(index)))
        to_home = partial(jax.lax.all_to_all, axis_name=_AXIS, split_axis=1, concat_axis=2, tiled=True)
        best, numbers = to_home(best), to_home(index[at] - start[..., None])
        newer = jnp.arange(own.shape[3])[None, None]
        scores = jax.vmap(jax.vmap(index_scores))(q[:, :, None], weights[:, :, None], own[:, :, 0])[:, :, 0]
        best = jnp.concatenate([best, jnp.where(newer < count[..., None], scores, -jnp.inf)], 2)
        numbers = jnp.concatenate([numbers, (seen.end - seen.start)[..., None] + newer], 2)
        worst, numbers = jax.lax.sort((0 - best, numbers), num_keys=2)
        return jnp.where(worst < jnp.inf, numbers, NONE)[..., :top_k]

    specs = BY_TOKEN, BY_TOKEN, partition_spec("batch", None, "seq"), BY_TOKEN, BY_TOKEN, BY_TOKEN
    return per_device(mesh, local, specs, BY_TOKEN)(q, weights, k.keys, seen, own, count)


def append(
    mesh: Mesh, own: OwnKeys, new: Float[Array, "batch slots kv_heads dim"], at: Int[Array, "batch slots"]
) -> OwnKeys:
    def one_slot(own: Array, new: Array, at: Array) -> Array:
        return own.at[:, at].set(new, mode="drop")

    spec = partition_spec("batch", "seq", head_axis(mesh, own.shape[2]))
    return per_device(mesh, jax.vmap(jax.vmap(one_slot)), (spec, spec, BY_TOKEN), spec)(own, new, at)


def _on_this_rank(layout: Layout, at: Array) -> tuple[Array, Array]:
    """For places in the row: where on this rank each would be, and whether it is here."""
    before, through = (layout.count_before(jnp.maximum(x, 0), jax.lax.axis_index(_AXIS)) for x in (at, at + 1))
    return jnp.minimum(before, layout.local_len - 1), through > before


def _of_all_slots(arrays: Any) -> Any:
    return jax.lax.all_gather(arrays, _AXIS, axis=1, tiled=True)


def _merged_at_home(out: Queries, lse: PerQuery) -> Partial:
    """From each rank's results for all slots to the whole results for its own, in one exchange."""
    both = jnp.concatenate([out, lse[..., None]], 3)[None]
    arrived = jax.lax.all_to_all(both, _AXIS, 2, 0, tiled=True)
    return reduce(merge, ((each[..., :-1], each[..., -1]) for each in arrived))
