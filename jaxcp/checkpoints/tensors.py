"""Reading a checkpoint by tensor name: onto any mesh and any grouping of layers, or a tensor at a time onto none.

A checkpoint stacks tensors of one shape into one array. Its manifest says which tensors, so a reader doesn't depend on
the stacks being those that the model's code would make today.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp.checkpoints.arrays import checksum, read_part
from jaxcp.checkpoints.manifest import Manifest, damaged
from jaxcp.engine.optimizer import WEIGHTS, StateArray, TrainState, map_state, state_arrays
from jaxcp.errors import UserError
from jaxcp.models.weights import ParameterSpec


@dataclass(frozen=True)
class StoredTensors:
    folder: Path
    manifest: Manifest

    def each(self) -> Iterator[tuple[str, np.ndarray]]:
        """Every weight, in float32. Damage is raised after the last tensor of the array that has it."""
        for key, stack in self.manifest.stacks.items():
            total = 0
            for index, name in enumerate(stack.dtypes):
                (values,) = self._read(WEIGHTS, key, index, 1, tuple(map(slice, stack.shape)))
                total += int(checksum(values, np))
                yield name, values
            self.verify({f"{WEIGHTS}.{key}": total})

    def onto_mesh(self, like: TrainState) -> TrainState:
        """No process waits for another here, so one may fail alone. The caller must then `verify` the result."""
        specs = (each.spec for each in state_arrays(like) if each.spec)
        wanted = {name: spec.shape for spec in specs for name in spec.names}
        found = {name: tuple(self.manifest.stacks[key].shape) for name, (key, _) in self._places.items()}
        if odd := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
            raise UserError(
                f"{self.folder} does not fit this model: {odd[0]} has the shape {found.get(odd[0], 'of nothing')} "
                f"there, and {wanted.get(odd[0], 'of nothing')} here."
            )
        return map_state(lambda each: self._stacked(each.part, each.spec) if each.spec else self._other(each), like)

    def checksums(self, state: TrainState) -> dict[str, int]:
        """Of each stored array, from the tensors that were read. All processes must take part."""
        totals: Counter[str] = Counter()
        for each in state_arrays(state):
            if each.spec:
                sums = (_of_unstacked if each.spec.layers is None else _of_layers)(each.value)
                for name, total in zip(each.spec.names, np.asarray(sums).tolist(), strict=True):
                    totals[f"{each.part}.{self._places[name][0]}"] += total
            elif not each.counts_steps:
                totals[each.name] = int(_of_unstacked(each.value)[0])
        return totals

    def verify(self, checksums: dict[str, int]) -> None:
        for name, total in checksums.items():
            if total % 2**32 != self.manifest.checksums.get(name):
                raise damaged(self.folder, f"{name} is not what was written")

    @cached_property
    def _places(self) -> dict[str, tuple[str, int]]:
        """For each tensor, its array's key and its index in that."""
        stacks = self.manifest.stacks.items()
        return {name: (key, index) for key, stack in stacks for index, name in enumerate(stack.dtypes)}

    def _other(self, like: StateArray) -> jax.Array:
        """An array of the optimizer's that doesn't have a weight's shape."""
        shape, everything = like.value.shape, (slice(None),) * like.value.ndim
        values = (
            np.array(self.manifest.progress.step)
            if like.counts_steps
            else read_part(self.folder, like.name, everything, self.manifest.arrays)
        )
        if values.shape != shape:
            raise UserError(f"{self.folder} has {like.name} in the shape {values.shape}, and this mesh needs {shape}.")
        return jax.make_array_from_callback(shape, like.value.sharding, values.astype(like.value.dtype).__getitem__)

    def _stacked(self, part: str, spec: ParameterSpec) -> jax.Array:
        shards: dict[str, np.ndarray] = {}  # replicas are read once
        shape = spec.sharding.shard_shape(spec.stored_shape)

        def shard(index: Any) -> np.ndarray:
            if str(index) not in shards:
                unpadded = zip(index[-len(spec.shape) :], spec.shape, strict=True)
                layers = self._read_layers(part, spec.names, tuple(slice(*at.indices(size)) for at, size in unpadded))
                values = layers[0] if spec.layers is None else layers
                padding = [(0, size - found) for size, found in zip(shape, values.shape, strict=True)]
                shards[str(index)] = values if values.shape == shape else np.pad(values, padding)
            return shards[str(index)]

        return jax.make_array_from_callback(spec.stored_shape, spec.sharding, shard)

    def _read_layers(self, part: str, names: list[str], at: tuple[slice, ...]) -> np.ndarray:
        """That slice of each tensor, stacked. It takes one read if they lie one after another in one array."""
        places = [self._places[name] for name in names]
        key, first = places[0]
        if places == [(key, first + n) for n in range(len(names))]:
            return self._read(part, key, first, len(names), at)
        return np.concatenate([self._read(part, key, index, 1, at) for key, index in places])

    def _read(self, part: str, key: str, first: int, count: int, at: tuple[slice, ...]) -> np.ndarray:
        if not self.manifest.stacks[key].stacked:
            return read_part(self.folder, f"{part}.{key}", at, self.manifest.arrays)[None]
        return read_part(self.folder, f"{part}.{key}", (slice(first, first + count), *at), self.manifest.arrays)


_of_layers = jax.jit(jax.vmap(lambda x: checksum(x, jnp)))
_of_unstacked = jax.jit(lambda x: checksum(x, jnp)[None])
