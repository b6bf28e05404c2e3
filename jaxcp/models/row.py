"""What a layer knows of the rows, besides their hidden states."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxcp.cp.attention import Sinks, attend_within, causal_mask
from jaxcp.cp.branches import Branches
from jaxcp.cp.context import CPContext
from jaxcp.cp.pooling import Pooling
from jaxcp.cp.recurrence import convolve, recur
from jaxcp.cp.sparse import attend_sparsely, choose_keys
from jaxcp.kernels.attention.interface import Keys, PerQuery, Queries
from jaxcp.kernels.attention.latent import LatentQueries
from jaxcp.kernels.attention.mask import Ranges, all_ranges
from jaxcp.kernels.recurrence.interface import RecurrenceKernel, Steps, Values
from jaxcp.kernels.recurrence.xla import XlaRecurrence
from jaxcp.kernels.sparse.interface import NONE, Chosen, Selection, SharedKeys, SparseKernel
from jaxcp.kernels.sparse.xla import XlaSparse
from jaxcp.models.layers import Hidden
from jaxcp.models.mixers.rope import LongRope, Rope, Rotation
from jaxcp.models.spec import LatentAttentionSpec, ModelSpec

Rotations = OrderedDict[tuple[Rope, int], Rotation]  # by RoPE and rotated width. JAX would sort a plain dict's keys
_STATIC = {"static": True}


class SharedKeySet(NamedTuple):
    """Keys that all heads share, for sparse attention."""

    keys: SharedKeys  # whole rows
    seen: tuple[Ranges, ...]  # by each query


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowContext:
    cp: CPContext = field(metadata=_STATIC)
    offsets: Int[Array, "batch seq"]  # how many tokens of its document precede each token; -1 for padding
    contiguous_offsets: Int[Array, "batch seq"]  # the same, in the order of the text, for recurrent layers
    rotations: Rotations = field(default_factory=OrderedDict)
    recurrence: RecurrenceKernel = field(default_factory=XlaRecurrence, metadata=_STATIC)
    window: int | None = field(default=None, metadata=_STATIC)  # this layer's
    earlier: tuple[Ranges, ...] = ()  # in a tree, what each token sees beside its own branch
    branches: Branches | None = None  # the same for recurrent layers
    sparse: SparseKernel = field(default_factory=XlaSparse, metadata=_STATIC)
    input_ids: Int[Array, "batch seq"] | None = None  # for routers that go by them
    seen: Ranges | None = None  # the keys of each query, where attention is not causal
    position_ids: Int[Array, "batch seq *axes"] | None = None

    # All that a layer does along the sequence is one of these. To sample, `cache` gives them another meaning.

    def keep(self, k: Keys, v: Keys) -> tuple[Any, Any]:
        """A layer's keys and values, as `attend` takes them in this layer and in later ones."""
        return k, v

    def attend(self, q: Queries | LatentQueries, k: Keys, v: Keys, scale: float, sinks: Sinks = None) -> Queries:
        mask = self.seen or causal_mask(self.cp, self.offsets, self.window, self.earlier)
        return attend_within(self.cp, q, k, v, mask, scale, self.window, sinks)

    def token_keys(self, keys: Hidden) -> SharedKeySet:
        mask = causal_mask(self.cp, self.offsets, self.window, self.earlier)
        return SharedKeySet(self.cp.unshard_replicated(keys), all_ranges(mask))

    def pooled_keys(
        self, pooling: Pooling, values: Hidden, gates: Hidden, bias: Array, finish: Callable[[Array, Array], Array]
    ) -> SharedKeySet:
        """`finish` is given each pooled key, and the position of its group's first token."""
        values, gates = map(self.cp.to_contiguous, (values, gates))
        keys = finish(*pooling.pool(values, gates, bias, self.contiguous_offsets))
        return SharedKeySet(pooling.gather(keys), (pooling.visible(self.offsets),))

    def choose(self, q: Queries, weights: PerQuery, keys: SharedKeySet, top_k: int) -> Chosen:
        return choose_keys(self.cp, self.sparse, q, weights, keys.keys, keys.seen, top_k)

    def first_numbers(self, pooling: Pooling) -> tuple[Array | int, Array | int]:
        """Those by which each query's document's first pooled key, and its first token, are chosen."""
        return pooling.visible(self.offsets).start, self.cp.index() - self.offsets

    def attend_shared(
        self, q: Queries, sets: tuple[SharedKeySet, ...], chosen: Chosen | None, scale: float, value_dim: int,
        sinks: Sinks = None,
    ) -> Queries:  # fmt: skip
        """To all that a query sees of each set, except that of the last it takes only any that are `chosen`."""
        keys, first, seen = jnp.concatenate([each.keys for each in sets], axis=1), 0, tuple[Ranges, ...]()
        for each in sets if chosen is None else sets[:-1]:
            seen += jax.tree.map(partial(jnp.add, first), each.seen) if first else each.seen
            first += each.keys.shape[1]
        if chosen is not None and first:
            chosen = jnp.where(chosen == NONE, NONE, first + chosen)
        return attend_sparsely(self.cp.mesh, self.sparse, scale, value_dim, q, keys, Selection(seen, chosen), sinks)

    def convolve(self, x: Hidden, weight: Array) -> Hidden:
        """This and `recur` take the tokens in the order of the text."""
        return convolve(self.cp, x, weight, self.contiguous_offsets, self.branches)

    def recur(self, steps: Steps) -> Values:
        return recur(self.cp, self.recurrence, steps, self.branches)


def row_context(
    model: ModelSpec, cp: CPContext, offsets: Int[Array, "batch seq"], position_ids: Int[Array, "batch seq *axes"],
    lengths: Int[Array, "batch seq"] | None = None,
) -> RowContext:  # fmt: skip
    """`lengths` are those of the tokens' documents, if `offsets` don't show them."""
    contiguous = cp.to_contiguous(offsets)
    rotations = Rotations()
    for attention in model.attentions:
        rope, dim = attention.rope, attention.rotated_dim
        if isinstance(rope, LongRope):
            lengths = cp.from_contiguous(_document_lengths(contiguous)) if lengths is None else lengths
            rotations[rope, dim] = rope.rotation_by_length(position_ids, dim, lengths)
        elif rope is not None and position_ids.ndim == 3:
            assert model.vision and model.vision.sections
            rotations[rope, dim] = rope.rotation_by_axes(position_ids, dim, model.vision.sections)
        elif rope is not None:
            rotations[rope, dim] = rope.rotation(position_ids, dim)
    return RowContext(cp, offsets, contiguous, rotations, position_ids=position_ids)


def sharing_unsupported_reason(model: ModelSpec) -> str | None:
    """Why each sequence needs its own copy of what it shares with others; None if it doesn't."""
    if any(not isinstance(each, LatentAttentionSpec) and each.group_size for each in model.attentions):
        return "the model pools keys across forks"
    if any(isinstance(attention.rope, LongRope) for attention in model.attentions):
        return "LongRoPE rotates a token by the length of its sequence"
    return None


def _document_lengths(offsets: Int[Array, "batch seq"]) -> Int[Array, "batch seq"]:
    """For each token, the length of its document. The tokens are in the order of the text."""
    is_last = jnp.pad(offsets[:, 1:], ((0, 0), (0, 1))) <= 0
    index = jnp.arange(offsets.shape[1])[None]
    last = jax.lax.cummin(jnp.where(is_last, index, offsets.shape[1]), axis=1, reverse=True)
    return offsets + 1 + last - index
