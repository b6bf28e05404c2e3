"""The one table from logical axes to mesh axes. Models, objectives and the step name only logical axes."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxcp.runtime.mesh import AXES

Axes = tuple[str | None, ...]

# "embed" is the model's width. It is whole wherever it is used, and split in storage under fsdp.
_MESH_AXES: dict[str | None, tuple[str, ...]] = {
    "batch": ("dp",),
    "seq": ("cp",),
    "heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("tp",),
    "embed": (),
    "expert": (),  # every device runs every expert
    "own_expert": ("dp", "cp"),  # under expert parallelism, each runs its own
    None: (),
}


def mesh_axes(*axes: str) -> tuple[str, ...]:
    """The mesh axes that split these logical ones, for a collective inside `shard_map`."""
    return tuple(name for axis in axes for name in _MESH_AXES[axis])


def shard_count(mesh: Mesh, axis: str | None) -> int:
    """Into how many parts the mesh splits a logical axis."""
    return math.prod(mesh.shape[name] for name in _MESH_AXES[axis])


def partition_spec(*axes: str | None) -> PartitionSpec:
    """How an array with these logical axes is split while it is computed with."""
    return PartitionSpec(*(_MESH_AXES[axis] or None for axis in axes))


# About what the weights of a large layer take to be gathered, and their gradients summed.
_QUEUE_NANOSECONDS = 5_000_000
_TOKENS = mesh_axes("batch", "seq")
BY_TOKEN, BY_HEAD = partition_spec("batch", "seq"), partition_spec("batch", "seq", "heads")


def constrain(x: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, partition_spec(*axes)))


def per_device(mesh: Mesh, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`shard_map` for a function that does its own sums across devices, so JAX need not track what varies."""
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _in_a_queue() -> AbstractContextManager[Any]:
    """XLA's scheduler times each transfer as if it were alone, but a layer's weights all wait for the same links."""
    return set_xla_metadata(latency_metadata=_QUEUE_NANOSECONDS)


@dataclass(frozen=True)
class Placement:
    """Where weights, their gradients and their optimizer state are stored."""

    mesh: Mesh
    fsdp: bool | Literal["cp"] = False
    expert_parallel: bool = False

    @classmethod
    def nowhere(cls) -> "Placement":
        """For a model of which only the names and shapes are wanted."""
        no_devices: Any = AbstractMesh((1,) * len(AXES), AXES)
        return cls(no_devices)

    @property
    def expert_axis(self) -> str:
        return "own_expert" if self.expert_parallel else "expert"

    @property
    def unsharded(self) -> "Placement":
        """That of weights which are stored as they are used."""
        return Placement(self.mesh, False, self.expert_parallel)

    def sharding(self, axes: Axes) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*(self._over(axis, axes) or None for axis in axes)))

    def padded(self, axes: Axes, shape: tuple[int, ...]) -> tuple[int, ...]:
        """`shape`, with each size rounded up to a multiple of its shards, so that every size can be sharded."""
        shards = (math.prod(self.mesh.shape[name] for name in self._over(axis, axes)) for axis in axes)
        return tuple(size + -size % count for size, count in zip(shape, shards, strict=True))

    def gather_ahead(self, stored: jax.Array, axes: Axes) -> jax.Array:
        """From how `fsdp` stores a weight to how it is used, as a transfer that the scheduler starts early."""

        def local(shard: jax.Array) -> jax.Array:
            with _in_a_queue():
                return jax.lax.all_gather(shard, self._over("embed", axes), axis=axes.index("embed"), tiled=True)

        as_stored, in_use = self.sharding(axes).spec, partition_spec(*axes)
        return per_device(self.mesh, local, as_stored, in_use)(stored)

    def sum_gradient(self, part: jax.Array, axes: Axes) -> jax.Array:
        """Inside `shard_map`: from what each device's tokens add to a weight's gradient, to its shard of the sum."""
        if all(self.mesh.shape[name] == 1 for name in _TOKENS):  # a sum over one device would still copy
            return part
        if "own_expert" in axes:  # all of its tokens came here
            return part
        if self.fsdp and "embed" in axes:
            over = self._over("embed", axes)
            with _in_a_queue():
                shard = jax.lax.psum_scatter(part, over, scatter_dimension=axes.index("embed"), tiled=True)
            return jax.lax.psum(shard, "dp") if self.fsdp == "cp" else shard
        return jax.lax.psum(part, _TOKENS)

    def _over(self, axis: str | None, axes: Axes) -> tuple[str, ...]:
        if self.fsdp and axis == "embed" and "own_expert" not in axes:
            return ("cp",) if self.fsdp == "cp" else _TOKENS
        return _MESH_AXES[axis]
