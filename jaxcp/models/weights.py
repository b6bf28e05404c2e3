"""A weight and its place on the mesh.

Trained weights are float32. All are padded with zeros until their shards are equal. The padding gets no gradient, so it
stays 0, and it is cut off wherever a weight is used or saved.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxcp.kernels.base import pad_axis, pad_to_multiple
from jaxcp.models.packing import Packing
from jaxcp.runtime.sharding import Axes, Placement, constrain, partition_spec, per_device, shard_count

Init = Literal["normal", "zeros", "ones"] | Callable[[Array, tuple[int, ...]], Array]
Weights = nnx.State  # some of a model's weights, or a value for each of them, such as its gradient
M = TypeVar("M", bound=nnx.Module)


class Prefetched(NamedTuple):
    """The value of one layer's weight, where `fsdp` has gathered it ahead of time."""

    stored: Array  # which takes the gradient
    gathered: Array  # in the compute type, or packed


def gradient_of(value: Array | Prefetched, gradient: Array | None) -> Any:
    """What a custom backward pass returns for a weight's value."""
    return Prefetched(gradient, None) if isinstance(value, Prefetched) else gradient  # type: ignore[arg-type]


@dataclass(frozen=True)
class ParameterSpec:
    """One tensor's shape and place. With `layers`, the tensors of those are stacked along a new first axis."""

    placement: Placement
    layers: range | None
    axes: Axes
    shape: tuple[int, ...]
    init: Init
    buffer: bool = False  # it is no parameter: its gradient is 0, and it doesn't decay
    constant: bool = False  # a parameter that no gradient reaches. As in torch, it doesn't decay either
    name: str = ""  # Hugging Face's, with {} for the layer; `jaxcp.hf.weights.names` sets it
    frozen: bool = False  # it has no gradient and no optimizer state
    dtype: str = "float32"  # another only if it is frozen
    packing: Packing | None = None  # then it is stored as bytes, and rounded to `dtype` as it is unpacked
    fused_rows: tuple[int, ...] = ()  # of each projection, if the matrix holds several, one above another

    @property
    def mesh(self) -> Mesh:
        return self.placement.mesh

    @property
    def names(self) -> list[str]:
        return [self.name.format(layer) for layer in self.layers or [None]]

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.shape if self.layers is None else (len(self.layers), *self.shape)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = self.full_shape
        if self.packing:
            shape = *shape[:-1], self.packing.row_bytes(shape[-1], shard_count(self.mesh, self.axes[-1]))
        return self.placement.padded(self._full_axes, shape)

    @property
    def stored_dtype(self) -> str:
        return "uint8" if self.packing else self.dtype

    @property
    def is_matrix(self) -> bool:
        """Or one for each expert. A convolution's weight has a single input."""
        return len(self.shape) > 1 and not self.buffer and "bias" not in self.name and "conv1d" not in self.name

    @property
    def sharding(self) -> NamedSharding:
        return self.placement.sharding(self._full_axes)

    @property
    def is_large(self) -> bool:
        """Such a tensor is used in the compute type. Vectors, routers and convolutions are used in float32."""
        return len(self.shape) > 1 and "embed" in self.axes

    @property
    def is_gathered(self) -> bool:
        """Whether it is split further in storage than in use."""
        in_use = NamedSharding(self.mesh, partition_spec(*self.axes))
        return not self.one_layer().sharding.is_equivalent_to(in_use, len(self.axes))

    @property
    def _full_axes(self) -> Axes:
        return self.axes if self.layers is None else (None, *self.axes)

    def placeholder(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.stored_shape, jnp.dtype(self.stored_dtype), sharding=self.sharding)

    def one_layer(self) -> "ParameterSpec":
        return replace(self, layers=None)

    def fetch(self, stored: Array | Prefetched, dtype: DTypeLike) -> Array:
        """One layer's tensor, ready to compute with. It is cast first, so that fsdp gathers the smaller type."""
        return self._gather(stored, dtype)[tuple(map(slice, self.shape))]

    def fetch_for_shards(self, stored: Array | Prefetched, dtype: DTypeLike) -> Array:
        """For `shard_map`: the same, but with the padding left on that makes the mesh divide it."""
        cuts = (slice(size if axis == "embed" else None) for axis, size in zip(self.axes, self.shape, strict=True))
        whole = self._gather(stored, dtype)[tuple(cuts)]
        if self.packing is None:
            return whole
        return pad_to_multiple(whole[..., : self.shape[-1]], -1, shard_count(self.mesh, self.axes[-1]))

    def fetch_packed(self, stored: Array | Prefetched) -> Array:
        """One layer's bytes, gathered, with no padding but what makes `tp` divide them."""
        assert self.packing
        whole = stored.gathered if isinstance(stored, Prefetched) else self._gather_as(stored, jnp.uint8)
        return whole[tuple(map(slice, replace(self, layers=None, placement=self.placement.unsharded).stored_shape))]

    def sum_gradient(self, part: Array) -> Array:
        """Inside `shard_map`: from one device's gradient of what `fetch_for_shards` gave it, to its stored shard."""
        if "embed" in self.axes:
            axis = self.axes.index("embed")
            part = pad_axis(part, axis, self.one_layer().stored_shape[axis])
        return self.placement.sum_gradient(part, self.axes)

    def _gather(self, stored: Array | Prefetched, dtype: DTypeLike) -> Array:
        if (packing := self.packing) is not None:
            in_use = partition_spec(*self.axes)
            unpack = per_device(self.mesh, lambda x: packing.unpack(x).astype(self.dtype), in_use, in_use)
            return unpack(self.fetch_packed(stored)).astype(dtype)
        if isinstance(stored, Prefetched):
            return stored.gathered if stored.gathered.dtype == dtype else self._gather_as(stored.stored, dtype)
        return self._gather_as(stored, dtype)

    def _gather_as(self, stored: Array, dtype: DTypeLike) -> Array:
        cast = jax.lax.with_sharding_constraint(stored.astype(dtype), self.one_layer().sharding)
        return constrain(cast, self.mesh, *self.axes)

    def store(self, value: Array) -> Array:
        padding = [(0, stored - size) for stored, size in zip(self.stored_shape, value.shape, strict=True)]
        return jax.lax.with_sharding_constraint(jnp.pad(value, padding), self.sharding)


class Weight(nnx.Param):
    spec: ParameterSpec

    def fetch(self, dtype: DTypeLike = jnp.float32) -> Array:
        value = self.get_value()  # a gradient can't flow back through what was gathered ahead
        return self.spec.fetch(value.stored if isinstance(value, Prefetched) and not self.spec.frozen else value, dtype)

    def redescribe(self, **changes: Any) -> None:
        """For a weight that has no values yet."""
        self.set_metadata(spec=replace(self.spec, **changes))
        self.set_raw_value(self.spec.placeholder())


@dataclass(frozen=True)
class ParameterFactory:
    """Makes weights that have a shape and a place, but no values yet."""

    placement: Placement
    layers: range | None = None
    constant: bool = False

    def weight(self, axes: Axes, shape: tuple[int, ...], init: Init = "normal", buffer: bool = False) -> Weight:
        spec = ParameterSpec(self.placement, self.layers, axes, shape, init, buffer, self.constant)
        return Weight(spec.placeholder(), spec=spec)


def is_trainable(_: object, weight: Weight) -> bool:
    """An NNX filter."""
    return not weight.spec.frozen


def trainable(model: nnx.Module) -> Weights:
    return nnx.state(model, is_trainable)


def with_weights(model: M, weights: Weights) -> M:
    """A copy of `model` that has these weights in place of its own."""
    graph, own = nnx.split(model)
    return nnx.merge(graph, nnx.merge_state(own, weights))


def map_weights(value: Callable[[str, ParameterSpec], object], weights: Weights) -> Weights:
    """The same tree, holding `value(path, spec)` for each weight."""
    return nnx.map_state(lambda path, weight: weight.replace(value(_dotted(path), weight.spec)), weights)


def named_weights(weights: nnx.Module | Weights) -> dict[str, Weight]:
    """Each weight by its path, such as `layers.0.mixer.q.weight`."""
    return {_dotted(path): node for path, node in nnx.iter_graph(weights) if isinstance(node, Weight)}


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def gathered_tensors(weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """Each layer's tensor in turn, whole and on the host, by its Hugging Face name. All processes must take part."""
    for weight in filter(jax.tree.leaves, named_weights(weights).values()):  # an optimizer's state may skip some
        spec = weight.spec
        everywhere = NamedSharding(spec.mesh, PartitionSpec())
        for layer, name in enumerate(spec.names):
            padded = _gather_layer(weight.get_value(), None if spec.layers is None else layer, everywhere)
            yield name, np.asarray(padded)[tuple(map(slice, spec.shape))]


@partial(jax.jit, static_argnums=2)
def _gather_layer(stored: Array, layer: int | None, everywhere: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(stored if layer is None else stored[layer], everywhere)
