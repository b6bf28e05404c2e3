"""Batches, made ahead of the step by Grain. Step `n`'s batch is a function of the rows, the seed and `n`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grain

from jaxcp.data.rows import Batch, Rows


@dataclass(frozen=True)
class Loader:
    rows: Rows
    batch_size: int
    seed: int | None = None  # None keeps the rows' order

    @property
    def batches_per_epoch(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    def batch(self, number: int) -> Batch:
        """Batch `number`, counted from 0 through the epochs. An epoch's last is filled with empty rows."""
        count = len(self.rows)
        order = grain.MapDataset.range(count)
        if self.seed is not None:
            order = order.shuffle(self.seed)  # each lap past the end has an order of its own
        epoch, within = divmod(number, self.batches_per_epoch)
        places = range(count)[within * self.batch_size : (within + 1) * self.batch_size]
        return self.rows.batch([order[epoch * count + place] for place in places], self.batch_size)

    @contextmanager
    def stream(self, numbers: range, place: Callable[[Batch], Batch]) -> Iterator[Iterator[Batch]]:
        """These batches in order. A thread builds them and calls `place`, which copies them to the devices."""
        batches = grain.MapDataset.range(numbers.start, numbers.stop).map(self.batch).map(place)
        iterator = iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)))
        try:
            yield iterator
        finally:
            iterator.close()
