"""The frozen description of how rows are sharded, handed to everything that looks along the sequence."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jaxtyping import Array, Int, Shaped

from jaxcp.cp.exchange import move_chunks
from jaxcp.cp.layout import Layout
from jaxcp.errors import UserError
from jaxcp.kernels.base import Kernel, pad_axis
from jaxcp.kernels.select import select_kernel
from jaxcp.runtime.mesh import AXES
from jaxcp.runtime.sharding import constrain, spec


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
        return move_chunks(
            pad_axis(x, 1, self.layout.padded_len, fill), self.layout.chunk_order(), self.mesh, self.axis
        )

    def collect(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch seq ..."]:
        """The inverse of `deal`."""
        if x.shape[1] != self.layout.padded_len:
            raise UserError(f"Dealt rows have {self.layout.padded_len} tokens, and the shape is {x.shape}.")
        return move_chunks(x, np.argsort(self.layout.chunk_order()), self.mesh, self.axis)[:, : self.layout.seq_len]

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


def make_context(mesh: Mesh, seq_len: int, *, attention: str = "auto") -> CPContext:
    """The context for rows of `seq_len` tokens on `mesh`, with the kernel named by `attention`."""
    if mesh.axis_names != AXES or set(mesh.axis_types) != {AxisType.Auto}:
        raise UserError(
            f"The mesh has the axes {mesh.axis_names} of types {mesh.axis_types}. "
            f"It needs {AXES}, all of type Auto: jaxcp.make_mesh builds one."
        )
    if seq_len < 1:
        raise UserError(f"seq_len is {seq_len}. It must be 1 or more.")
    kernel = select_kernel(attention, mesh.devices.flat[0])
    return CPContext(mesh, Layout.fit(seq_len, mesh.shape[CPContext.axis], kernel.tile), kernel)
