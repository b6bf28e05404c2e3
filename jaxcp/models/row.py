"""What a layer knows of the rows, besides their hidden states."""

from collections import OrderedDict
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxcp.cp.attention import causal_mask
from jaxcp.cp.branches import Branches
from jaxcp.cp.context import CPContext
from jaxcp.kernels.attention.mask import Ranges, all_ranges
from jaxcp.kernels.recurrence.interface import RecurrenceKernel
from jaxcp.kernels.recurrence.xla import XlaRecurrence
from jaxcp.kernels.sparse.interface import SparseKernel
from jaxcp.kernels.sparse.xla import XlaSparse
from jaxcp.models.mixers.rope import LongRope, Rope, Rotation
from jaxcp.models.spec import CompressedAttentionSpec, ModelSpec

Rotations = OrderedDict[tuple[Rope, int], Rotation]  # by RoPE and rotated width. JAX would sort a plain dict's keys
_STATIC = {"static": True}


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

    def ranges(self) -> tuple[Ranges, ...]:
        """The tokens that each one sees in this layer, in the order of the text."""
        return all_ranges(causal_mask(self.cp, self.offsets, self.window, self.earlier))


def row_context(
    model: ModelSpec, cp: CPContext, offsets: Int[Array, "batch seq"], position_ids: Int[Array, "batch seq *axes"]
) -> RowContext:
    contiguous = cp.to_contiguous(offsets)
    rotations = Rotations()
    for attention in model.attentions:
        rope, dim = attention.rope, attention.rotated_dim
        if isinstance(rope, LongRope):
            lengths = cp.from_contiguous(_document_lengths(contiguous))
            rotations[rope, dim] = rope.rotation_by_length(position_ids, dim, lengths)
        elif rope is not None and position_ids.ndim == 3:
            assert model.vision and model.vision.sections
            rotations[rope, dim] = rope.rotation_by_axes(position_ids, dim, model.vision.sections)
        elif rope is not None:
            rotations[rope, dim] = rope.rotation(position_ids, dim)
    return RowContext(cp, offsets, contiguous, rotations)


def sharing_unsupported_reason(model: ModelSpec) -> str | None:
    """Why each sequence needs its own copy of what it shares with others; None if it doesn't."""
    if any(isinstance(each, CompressedAttentionSpec) and each.group_size for each in model.attentions):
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
