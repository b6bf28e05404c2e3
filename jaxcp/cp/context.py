"""The frozen description of how rows are sharded, handed to everything that looks along the sequence."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int, Shaped

from jaxcp.cp.allgather import AllGather
from jaxcp.cp.layout import Layout
from jaxcp.cp.ring import Ring
from jaxcp.cp.style import LayerAttention, Style
from jaxcp.cp.ulysses import Ulysses
from jaxcp.errors import UserError
from jaxcp.kernels.attention.interface import Kernel
from jaxcp.kernels.base import pad_axis
from jaxcp.runtime.sharding import constrain, partition_spec, per_device, shard_count

STYLES = ("ring", "ulysses", "hybrid", "allgather")


@dataclass(frozen=True)
class CPContext:
    """Build one with `make_context`. It is hashable, so it can be a static argument of `jax.jit`."""

    mesh: Mesh
    layout: Layout
    kernel: Kernel
    style: str = "ring"
    ulysses: int = 1  # the ranks in each Ulysses group
    spares: tuple[Kernel, ...] = ()  # for layers that `kernel` can't serve, the best first
    axis: ClassVar[str] = "cp"

    @property
    def seq_len(self) -> int:
        return self.layout.seq_len

    @property
    def local_len(self) -> int:
        """The tokens of a row on each rank, with padding."""
        return self.layout.local_len

    def shard(self, x: Shaped[Array, "batch seq ..."], fill: float = 0) -> Shaped[Array, "batch padded ..."]:
        """From the order of the text to the order of the shards, padded with `fill`."""
        if x.shape[1] != self.layout.seq_len:
            raise UserError(f"This context is for rows of {self.layout.seq_len} tokens, and the shape is {x.shape}.")
        return self.from_contiguous(pad_axis(x, 1, self.layout.padded_len, fill))

    def unshard(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch seq ..."]:
        """The inverse of `shard`."""
        if x.shape[1] != self.layout.padded_len:
            raise UserError(f"Sharded rows have {self.layout.padded_len} tokens, and the shape is {x.shape}.")
        return self.to_contiguous(x)[:, : self.layout.seq_len]

    def to_contiguous(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch padded ..."]:
        """To the order of the text, in which each rank has one contiguous shard of the padded row."""
        return move_chunks(x, np.argsort(self.layout.chunk_order()), self.mesh, self.axis)

    def from_contiguous(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch padded ..."]:
        return move_chunks(x, self.layout.chunk_order(), self.mesh, self.axis)

    def shard_replicated(self, x: Shaped[Array, "*lead batch seq"], fill: int) -> Shaped[Array, "*lead batch padded"]:
        """`shard` for rows that every rank holds whole: each keeps its own tokens, with no traffic."""

        def local(x: Array) -> Array:
            return jnp.take(x, self.layout.index(jax.lax.axis_index(self.axis)), axis=-1, fill_value=fill)

        lead = (None,) * (x.ndim - 2)
        whole, sharded = partition_spec(*lead, "batch", None), partition_spec(*lead, "batch", "seq")
        return per_device(self.mesh, local, whole, sharded)(x)

    def unshard_replicated(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch seq ..."]:
        """The inverse of `shard_replicated`: every rank gets the whole rows."""
        whole = self.layout.in_text_order(constrain(x, self.mesh, "batch", None))
        return constrain(whole[:, : self.layout.seq_len], self.mesh, "batch", None)

    def index(self) -> Int[Array, "1 padded"]:
        """Where in its row each token of a sharded row stands."""
        index = jax.vmap(self.layout.index)(jnp.arange(self.layout.ranks)).reshape(1, -1)
        return constrain(index, self.mesh, None, "seq")

    def in_pieces(
        self, function: Callable[..., Array], most: int, x: Shaped[Array, "batch padded width"], *more: Array | None
    ) -> Array:
        """Apply a function of single tokens to about `most` tokens of each device at a time, with no traffic."""
        (batch, _, width), ranks, local = x.shape, self.layout.ranks, self.layout.local_len
        count = min(-(-batch // shard_count(self.mesh, "batch") * local // most), local)
        if count == 1:
            return function(x, *more)
        size = -(-local // count)

        def cut(x: Array) -> Array:
            pieces = pad_axis(x.reshape(batch, ranks, local, -1), 2, count * size).reshape(
                batch, ranks, count, size, -1
            )
            pieces = jnp.moveaxis(pieces, 2, 0).reshape(count, batch, ranks * size, -1)
            return constrain(pieces, self.mesh, None, "batch", "seq", None)

        on_piece = jax.checkpoint(lambda inputs: function(*inputs), prevent_cse=False)
        done = jax.lax.map(on_piece, jax.tree.map(cut, (x, *more)))
        done = jnp.moveaxis(done.reshape(count, batch, ranks, size, width), 0, 2).reshape(batch, ranks, -1, width)
        return constrain(done[:, :, :local].reshape(x.shape), self.mesh, "batch", "seq", None)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.kernel, *self.spares

    @property
    def ring_ranks(self) -> int:
        """How many ranks, or Ulysses groups, the keys go round."""
        return 1 if self.style == "allgather" else self.layout.ranks // self.ulysses

    def whole_kv_heads(self, kv_heads: int) -> int:
        """Key/value heads are repeated to the fewest that give each `tp` rank whole ones."""
        return math.lcm(kv_heads, shard_count(self.mesh, "heads"))

    def short_window(self, window: int | None) -> int | None:
        """A window that holds the whole row is none."""
        return window if window is not None and window < self.layout.seq_len else None

    def on_device(self, scale: float, window: int | None, heads: int, kv_heads: int) -> Style:
        """Ulysses and the ring are the two ends of the hybrid style. A ring of one rank moves nothing."""
        layer = LayerAttention(self.kernels, scale, self.short_window(window))
        if self.style == "allgather" and self.layout.ranks > 1:
            return AllGather(self.axis, self.layout, layer)
        in_group, of_groups = self.layout.split(self.ulysses)
        ring = Ring(self.axis, of_groups, layer)
        tp = shard_count(self.mesh, "heads")
        return ring if self.ulysses == 1 else Ulysses(self.axis, in_group, ring, heads // tp, kv_heads // tp)


def move_chunks(
    x: Shaped[Array, "batch seq ..."], order: np.ndarray, mesh: Mesh, axis: str
) -> Shaped[Array, "batch seq ..."]:
    """Cut the sequence into `len(order)` chunks. Chunk `i` of the result is chunk `order[i]` of `x`.

    It takes one all-to-all, so no device ever holds the sequence whole.
    """
    ranks = mesh.shape[axis]
    if ranks == 1 and (np.diff(order) == 1).all():
        return x
    send, pick = _routes(order, ranks)

    def local(x: Array) -> Array:
        rank, rest = jax.lax.axis_index(axis), x.shape[2:]
        chunks = x.reshape(len(x), len(order) // ranks, -1, *rest)
        arrived = jax.lax.all_to_all(chunks[:, jnp.asarray(send)[rank]], axis, 1, 1, tiled=True)
        return arrived[:, jnp.asarray(pick)[rank]].reshape(x.shape)

    along = PartitionSpec(None, axis)  # only `axis` is manual: rows and heads stay split as they are
    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=along, out_specs=along, axis_names={axis}))(x)


def _routes(order: np.ndarray, ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """For each rank: which of its chunks fill its parcels, and where in what arrives its new chunks are."""
    held = len(order) // ranks
    sender, receiver = order // held, np.arange(len(order)) // held
    parcel = sender * ranks + receiver
    by_parcel, sizes = np.argsort(parcel, kind="stable"), np.bincount(parcel, minlength=ranks * ranks)
    place = np.empty_like(order)
    place[by_parcel] = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[parcel[by_parcel]]
    send = np.zeros((ranks, ranks, sizes.max()), order.dtype)
    send[sender, receiver, place] = order % held
    return send.reshape(ranks, -1), (sender * sizes.max() + place).reshape(ranks, held)
