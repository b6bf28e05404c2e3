"""From rows to the devices, as a Grain pipeline that runs ahead of the step.

    step number → its rows' numbers → a batch on the host → the batch on the devices

The first arrow depends only on the count of rows, the batch size and the seed. So a checkpoint holds no state of the
pipeline, and a run can continue on any number of hosts.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import grain
import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxcp.data.batch import Batch
from jaxcp.data.images.rows import ImageRows
from jaxcp.data.images.tokens import Processor
from jaxcp.data.order import row_order
from jaxcp.data.rows import EMPTY, Rows

_AHEAD = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)


@dataclass(frozen=True)
class DataLoader:
    """Each process builds the rows that its own devices hold, unless process 0 dispatches whole batches."""

    rows: Rows | None  # None on a process that is handed its batches
    row_count: int
    abstract: Batch  # the shape of a batch, [microbatch, row, token] or [row, token], and its sharding
    seed: int | None = None  # None keeps the rows' order
    dispatch: bool = False
    only: np.ndarray | None = None  # the `row_count` rows to take, if not all
    processor: Processor | None = None
    in_step: Callable[[Iterator[Batch]], Iterator[Batch]] = iter  # lets the other processes hear of a failure

    @property
    def batch_size(self) -> int:
        return math.prod(self.abstract.shape[:-1])

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.row_count // self.batch_size)

    def row_numbers(self, number: int) -> np.ndarray:
        """The rows of batch `number`, counted from 0 through the epochs. An epoch's last is filled with empty rows."""
        order = row_order(self.row_count, self.seed)
        epoch, within = divmod(number, self.batches_per_epoch)
        places = range(within * self.batch_size, (within + 1) * self.batch_size)
        found = [order[epoch * self.row_count + place] if place < self.row_count else EMPTY for place in places]
        if self.only is not None:
            found = [EMPTY if row == EMPTY else self.only[row] for row in found]
        return np.reshape(found, self.abstract.shape[:-1])

    def rows_of_batches(self, count: int) -> np.ndarray:
        """Those that the first `count` batches take."""
        if count >= self.batches_per_epoch:
            return np.arange(self.row_count)
        rows = np.unique(np.array([self.row_numbers(number) for number in range(count)], int))
        return rows[rows != EMPTY]

    @contextmanager
    def stream(self, numbers: range) -> Iterator[Iterator[Batch]]:
        build = self.whole_batch if self.dispatch else self._own_part
        own: Any = (build(self.row_numbers(number)) for number in numbers)
        if len(numbers) > 1:  # otherwise there is no step to run ahead of
            pipeline = grain.MapDataset.range(numbers.start, numbers.stop).map(self.row_numbers).map(build)
            own = iter(pipeline.to_iter_dataset(_AHEAD))
        with closing(own):
            batches = self.in_step(own)
            # The broadcast is a collective, so it must take its turn among the steps, in their thread.
            yield map(self._broadcast, batches) if self.dispatch else batches

    def whole_batch(self, row_numbers: np.ndarray) -> Batch:
        if self.rows is None:
            return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), self.abstract)
        batch, like = self._without_pixels(row_numbers), self.abstract.images
        if like is None or batch.images is None:
            return batch
        *_, slots, token_bytes = like.pixels.shape
        return batch._replace(
            images=batch.images._replace(pixels=self._images.pixels(row_numbers, range(slots), token_bytes))
        )

    def _own_part(self, row_numbers: np.ndarray) -> Batch:
        """Each slice of the rows that some device of this process holds is built once."""
        depth, like = row_numbers.ndim, self.abstract.images
        indices = self.abstract.input_ids.sharding.addressable_devices_indices_map(self.abstract.shape).values()
        slices = {str(index[:depth]): index[:depth] for index in indices}

        def assemble(like: jax.ShapeDtypeStruct, *parts: np.ndarray) -> jax.Array:
            by_rows = dict(zip(slices, parts, strict=True))
            return _placed(like, lambda index: by_rows[str(index[:depth])][(slice(None),) * depth + index[depth:]])

        abstract = self.abstract._replace(images=like and like._replace(pixels=None))
        batch = jax.tree.map(assemble, abstract, *(self._without_pixels(row_numbers[rows]) for rows in slices.values()))
        if like is None:
            return batch
        return batch._replace(images=batch.images._replace(pixels=self._own_pixels(row_numbers, like.pixels)))

    def _own_pixels(self, row_numbers: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
        """A process's `cp` ranks are neighbours, so for each slice of the rows it needs one range of the slots."""
        *_, count, token_bytes = like.shape
        indices, decoded = like.sharding.addressable_devices_indices_map(like.shape).values(), {}

        def shard(index: Any) -> np.ndarray:
            rows, slots = index[:-2], range(count)[index[-2]]
            own = [range(count)[other[-2]] for other in indices if other and other[:-2] == rows]
            first, stop = min(each.start for each in own), max(each.stop for each in own)
            if str(rows) not in decoded:
                decoded[str(rows)] = self._images.pixels(row_numbers[rows], range(first, stop), token_bytes)
            return decoded[str(rows)][..., slots.start - first : slots.stop - first, :]

        return _placed(like, shard)

    def _without_pixels(self, row_numbers: np.ndarray) -> Batch:
        assert self.rows is not None
        batch, like = self.rows.batch(row_numbers, self.abstract.tree_shape), self.abstract.images
        return batch._replace(images=like and self._images.describe(batch, row_numbers, like.starts.shape[-1]))

    def _broadcast(self, batch: Batch) -> Batch:
        whole = multihost_utils.broadcast_one_to_all(batch)
        return jax.tree.map(lambda like, x: _placed(like, x.astype(like.dtype).__getitem__), self.abstract, whole)

    @cached_property
    def _images(self) -> ImageRows:
        assert self.rows is not None and self.processor is not None
        return ImageRows(self.rows, self.processor)


def _placed(like: jax.ShapeDtypeStruct, shard: Callable[[Any], np.ndarray]) -> jax.Array:
    return jax.make_array_from_callback(like.shape, like.sharding, shard)
