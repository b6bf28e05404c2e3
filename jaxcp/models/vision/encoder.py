"""The vision encoder: patches go through layers like the decoder's, and each square of them merges into one token.

An image is one view, or is cut into several. Each view's patches attend to each other, in both directions.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, UInt8

from jaxcp.cp.context import CPContext
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.experts.interface import Activation
from jaxcp.models.adapters.dropout import Seeds
from jaxcp.models.adapters.lora import with_dropout
from jaxcp.models.decoder_layer import Carry, ExecutionConfig
from jaxcp.models.layers import Hidden, LayerNorm, Linear, project_groups
from jaxcp.models.mixers.rope import Rope, Rotation
from jaxcp.models.row import Rotations, RowContext
from jaxcp.models.spec import VisionSpec
from jaxcp.models.stacks import build_stacks, patterns, run_pattern
from jaxcp.models.weights import ParameterFactory
from jaxcp.runtime.sharding import Placement, constrain

PerPatch = Int[Array, "batch patches"]
_GELU = Activation("gelu", inputs=1)


class Patches(NamedTuple):
    """Where each lies in its view. Sizes are in patches, and are 0 at padding."""

    row: PerPatch
    column: PerPatch
    height: PerPatch
    width: PerPatch
    view: Ranges  # its view's patches

    @classmethod
    def of(cls, cp: CPContext, side: int, starts: Array, heights: Array, widths: Array) -> "Patches":
        """From each slot's view: its first slot, and its size in tokens. A token has `side` × `side` patches."""
        start, height, width = (jnp.repeat(x, side**2, axis=1) for x in (starts, heights, widths))
        slot, inner = jnp.divmod(cp.index(), side**2)
        row, column = jnp.divmod(slot - start, jnp.maximum(width, 1))
        row, column = (jnp.where(width > 0, x, 0) for x in (row * side + inner // side, column * side + inner % side))
        return cls(
            row, column, height * side, width * side, Ranges(start * side**2, (start + height * width) * side**2)
        )


class PatchEmbedding(nnx.Module):
    def __init__(self, params: ParameterFactory, spec: VisionSpec) -> None:
        shape = spec.width, 3, *([spec.frames] if spec.frames else []), spec.patch_size, spec.patch_size
        self.weight = params.weight((None,) * len(shape), shape)
        self.bias = params.weight((None,), (spec.width,), "zeros")

    def __call__(self, pixels: Hidden) -> Array:
        """In float32. A still image fills every frame of a video's patch, so the frames' weights add up."""
        weight = self.weight.fetch()
        weight = (weight.sum(2) if weight.ndim == 5 else weight).reshape(1, len(weight), -1)
        return project_groups(pixels[:, :, None], weight)[:, :, 0].astype(jnp.float32) + self.bias.fetch()[None, None]


class Merger(nnx.Module):
    """From each token's patches to the decoder's width."""

    def __init__(self, params: ParameterFactory, spec: VisionSpec, width: int, norm_of_merged: bool) -> None:
        wide, deep = spec.width * spec.merged, spec.merger_is_mlp
        self.norm = LayerNorm(params, wide if norm_of_merged else spec.width, spec.norm.eps)
        self.up = Linear(params, ("embed", wide), ("mlp", wide), bias=True) if deep else None
        self.down = Linear(params, ("mlp", wide), ("embed", width), bias=deep)

    def __call__(self, x: Hidden) -> Hidden:
        x = self.norm(x.reshape(len(x), -1, *self.norm.weight.spec.shape))
        x = x.reshape(len(x), -1, self.down.weight.spec.shape[1])
        return self.down(x if self.up is None else _GELU(self.up(x).astype(jnp.float32)).astype(x.dtype))


class VisionEncoder(nnx.Module):
    def __init__(self, spec: VisionSpec, width: int, placement: Placement) -> None:
        params = ParameterFactory(placement)
        self.patches = PatchEmbedding(params, spec)
        self.positions = params.weight((None, None), (spec.table_side**2, spec.width))
        self.layers, self.periods = build_stacks(spec, placement, lambda n: sum(n > tap for tap in spec.taps))
        self.merger = Merger(params, spec, width, norm_of_merged=False)
        self.taps = nnx.List([Merger(params, spec, width, norm_of_merged=True) for _ in spec.taps])
        self.spec = spec

    def __call__(
        self, pixels: UInt8[Array, "batch slots values"], at: Patches, cp: CPContext, execution: ExecutionConfig,
        seeds: Seeds | None,
    ) -> list[Hidden]:  # fmt: skip
        """For each slot its embedding, and then what is added after each of the decoder's first layers."""
        spec, tapped = self.spec, list[Hidden]()
        scale, shift = np.array(spec.normalization, np.float32).reshape(2, 1, 1, 3, 1)
        values = pixels.reshape(len(pixels), cp.seq_len, 3, -1).astype(jnp.float32) * scale + shift
        x = self.patches(values.reshape(len(pixels), cp.seq_len, -1).astype(execution.dtype)) + self._embed_places(at)
        carry = Carry(constrain(x.astype(execution.dtype), cp.mesh, "batch", "seq", "embed"), None, seeds)
        row = RowContext(cp, at.view.start, at.view.start, Rotations(self._rotations(at)), seen=at.view)

        def merged(merger: Merger) -> Hidden:
            return with_dropout(merger, None if seeds is None else seeds[:, :: spec.merged])(carry.hidden)

        for pattern in patterns(self.layers, self.periods):
            carry = run_pattern(spec, pattern, carry, row, execution)
            if pattern[-1].numbers[-1] in spec.taps:
                tapped.append(merged(self.taps[len(tapped)]))
        return [merged(self.merger), *tapped]

    def _embed_places(self, at: Patches) -> Array:
        table, side = self.positions.fetch(), self.spec.table_side
        if self.spec.rope is None:  # every view is as large as the table
            places = jnp.asarray(_bucketed(side))
            return table[places[at.row] * side + places[at.column]]
        rows, columns = _neighbours(at.row, at.height, side), _neighbours(at.column, at.width, side)
        first, *rest = (table[r * side + c] * (up * across)[..., None] for r, up in rows for c, across in columns)
        return sum(rest, first)

    def _rotations(self, at: Patches) -> dict[tuple[Rope, int], Rotation]:
        """Half of a head's pairs turn with the row, and half with the column."""
        if (rope := self.spec.rope) is None:
            return {}
        dim = self.spec.attention.head_dim
        halves = (rope.rotation(place, dim // 2) for place in (at.row, at.column))
        return {(rope, dim): Rotation(*(jnp.concatenate(both, axis=3) for both in zip(*halves, strict=True)))}


def _neighbours(place: PerPatch, size: PerPatch, side: int) -> list[tuple[Array, Array]]:
    """For linear interpolation along one side of the table, whose ends lie on the view's: two entries, with weights."""
    exact = place.astype(jnp.float32) * (side - 1) / jnp.maximum(size - 1, 1).astype(jnp.float32)
    below = jnp.floor(exact)
    return [
        (below.astype(jnp.int32), 1 - exact + below),
        (jnp.minimum(below.astype(jnp.int32) + 1, side - 1), exact - below),
    ]


def _bucketed(side: int) -> np.ndarray:
    """0, 1, 2, … as `transformers` finds them. It sorts float32 fractions into buckets, and some fall one short."""
    fractions = np.arange(side, dtype=np.float32) * (np.float32(1) / np.float32(side))
    return np.searchsorted(np.arange(1 / side, 1, 1 / side).astype(np.float32), fractions, "right")
