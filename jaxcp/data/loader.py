"""Which rows a step gets. That is a function of their count, the batch size, the seed and the step's number."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import grain
import numpy as np

from jaxcp.data.rows import EMPTY

T = TypeVar("T")


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    seed: int | None = None  # None keeps the rows' order

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    def batch(self, number: int) -> np.ndarray:
        """The rows of batch `number`, counted from 0 through the epochs. An epoch's last is filled with empty rows."""
        order = grain.MapDataset.range(self.rows)
        if self.seed is not None:
            order = order.shuffle(self.seed)  # each lap past the end has an order of its own
        epoch, within = divmod(number, self.batches_per_epoch)
        places = range(within * self.batch_size, (within + 1) * self.batch_size)
        return np.array([order[epoch * self.rows + place] if place < self.rows else EMPTY for place in places])


@contextmanager
def ahead(numbers: range, build: Callable[[int], T]) -> Iterator[Iterator[T]]:
    """`build` of each number in order, called by a thread that keeps ahead of the reader."""
    if not numbers:
        yield iter(())
        return
    built = grain.MapDataset.range(numbers.start, numbers.stop).map(build)
    iterator = iter(built.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)))
    try:
        yield iterator
    finally:
        iterator.close()
