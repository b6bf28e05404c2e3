"""The frozen description of how rows are sharded, handed to everything that looks along the sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Int, Shaped

from jaxcp.cp.allgather import AllGather
from jaxcp.cp.exchange import move_chunks
from jaxcp.cp.layout import Layout
from jaxcp.cp.ring import Ring
from jaxcp.cp.style import Style
from jaxcp.cp.ulysses import Ulysses
from jaxcp.errors import UserError, brief
from jaxcp.kernels.base import Kernel, pad_axis
from jaxcp.kernels.select import select_kernel
from jaxcp.runtime.mesh import AXES, any_device
from jaxcp.runtime.sharding import constrain, spec

STYLES: dict[str, type[Style]] = {"ring": Ring, "ulysses": Ulysses, "allgather": AllGather}


@dataclass(frozen=True)
class CPContext:
    """Build one with `make_context`. It is hashable, so it can be a static argument of `jax.jit`."""

    mesh: Mesh
    layout: Layout
    kernel: Kernel
    style: str = "ring"
    axis: ClassVar[str] = "cp"

    def deal(self, x: Shaped[Array, "batch seq ..."], fill: float = 0) -> Shaped[Array, "batch padded ..."]:
        """From the order of the text to the order of the shards, padded with `fill`."""
        if x.shape[1] != self.layout.seq_len:
            raise UserError(f"This context is for rows of {self.layout.seq_len} tokens, and the shape is {x.shape}.")
        return self.from_stretches(pad_axis(x, 1, self.layout.padded_len, fill))

    def collect(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch seq ..."]:
        """The inverse of `deal`."""
        if x.shape[1] != self.layout.padded_len:
            raise UserError(f"Dealt rows have {self.layout.padded_len} tokens, and the shape is {x.shape}.")
        return self.to_stretches(x)[:, : self.layout.seq_len]

    def to_stretches(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch padded ..."]:
        """From dealt order to the order of the text, in which each rank has one stretch of the padded row."""
        return move_chunks(x, np.argsort(self.layout.chunk_order()), self.mesh, self.axis)

    def from_stretches(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch padded ..."]:
        return move_chunks(x, self.layout.chunk_order(), self.mesh, self.axis)

    def take_own(self, x: Shaped[Array, "*lead batch seq"], fill: int) -> Shaped[Array, "*lead batch padded"]:
        """`deal` for rows that every rank holds whole: each keeps its own tokens, with no traffic."""

        def local(x: Array) -> Array:
            return jnp.take(x, self.layout.index(jax.lax.axis_index(self.axis)), axis=-1, fill_value=fill)

        lead = (None,) * (x.ndim - 2)
        whole, dealt = spec(*lead, "batch", None), spec(*lead, "batch", "seq")
        return jax.shard_map(local, mesh=self.mesh, in_specs=whole, out_specs=dealt, check_vma=False)(x)

    def index(self) -> Int[Array, "1 padded"]:
        """Where in its row each dealt token stands."""
        index = jax.vmap(self.layout.index)(jnp.arange(self.layout.ranks)).reshape(1, -1)
        return constrain(index, self.mesh, None, "seq")

    def in_pieces(self, function: Callable[[Array], Array], x: Shaped[Array, "batch padded width"], most: int) -> Array:
        """Apply a function of single tokens to about `most` tokens of each device at a time, with no traffic."""
        (batch, _, width), ranks, local = x.shape, self.layout.ranks, self.layout.local_len
        count = min(-(-batch // self.mesh.shape["dp"] * local // most), local)
        if count == 1:
            return function(x)
        size = -(-local // count)
        pieces = pad_axis(x.reshape(batch, ranks, local, width), 2, count * size).reshape(
            batch, ranks, count, size, width
        )
        pieces = jnp.moveaxis(pieces, 2, 0).reshape(count, batch, ranks * size, width)
        done = jax.lax.map(
            jax.checkpoint(function, prevent_cse=False), constrain(pieces, self.mesh, None, "batch", "seq", None)
        )
        done = jnp.moveaxis(done.reshape(count, batch, ranks, size, width), 0, 2).reshape(batch, ranks, -1, width)
        return constrain(done[:, :, :local].reshape(x.shape), self.mesh, "batch", "seq", None)

    def on_device(self, scale: float) -> Style:
        """With one rank every style is the same, and the ring then moves nothing."""
        return STYLES[self.style if self.layout.ranks > 1 else "ring"](self.axis, self.layout, self.kernel, scale)


def make_context(
    mesh: Mesh,
    seq_len: int,
    *,
    style: str = "ring",
    attention: str = "auto",
    head_dim: int = 128,
    dtype: DTypeLike = jnp.bfloat16,
) -> CPContext:
    """The context for rows of `seq_len` tokens on `mesh`.

    Args:
        style: `ring`, `ulysses` or `allgather`.
        attention: The kernel: `auto`, `xla` or `pallas`.
        head_dim, dtype: What a GPU kernel is checked with before it is chosen.
    """
    if style not in STYLES:
        raise UserError(f"The style is {brief(style)}. It must be one of {', '.join(STYLES)}.")
    if mesh.axis_names != AXES or set(mesh.axis_types) != {AxisType.Auto}:
        raise UserError(
            f"The mesh has the axes {mesh.axis_names} of types {mesh.axis_types}. "
            f"It needs {AXES}, all of type Auto: jaxcp.make_mesh builds one."
        )
    if seq_len < 1:
        raise UserError(f"seq_len is {seq_len}. It must be 1 or more.")
    kernel = select_kernel(attention, any_device(mesh), head_dim, dtype)
    return CPContext(mesh, Layout.fit(seq_len, mesh.shape[CPContext.axis], kernel.tile), kernel, style)
