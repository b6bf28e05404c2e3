"""The images' part of a batch. Everything but the pixels follows from the cache."""

import os
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import grain
import jax
import numpy as np

from jaxcp.data.batch import Batch, Images
from jaxcp.data.images.store import read_pixels, tokens_of
from jaxcp.data.images.tokens import Processor
from jaxcp.data.rows import EMPTY, Rows

_DECODERS = min(os.cpu_count() or 1, 16)


@dataclass(frozen=True)
class ImageRows:
    rows: Rows
    processor: Processor

    @cached_property
    def views(self) -> np.ndarray:
        return self.rows.corpus.views()

    def placed(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """The views that lie whole in a row, and the token of the row at which each begins."""
        found, places = [self.views[:0]], [np.zeros(0, np.int64)]
        for source, at in self.rows.sources(row) if row != EMPTY and len(self.views) else ():
            views = self.views[slice(*np.searchsorted(self._starts, (source.start, source.stop)))]
            found.append(views := views[views["start"] + tokens_of(views) <= source.stop])
            places.append(views["start"] - source.start + at)
        order = np.argsort(np.concatenate(places))
        return np.concatenate(found)[order], np.concatenate(places)[order]

    @cached_property
    def tokens_by_row(self) -> np.ndarray:
        rows = range(len(self.rows)) if len(self.views) else [EMPTY]
        return np.array([tokens_of(self.placed(row)[0]).sum() for row in rows])

    def describe(self, batch: Batch, rows: np.ndarray, slots: int) -> Images:
        """For the batch of these rows, with no pixels yet."""
        positions = np.repeat(batch.position_ids[..., None], 3, axis=-1)
        starts, heights, widths = np.zeros((3, *rows.shape, slots), np.int32)
        images = Images(np.full(batch.shape, -1, np.int32), positions, starts, heights, widths, None)
        for place in np.ndindex(rows.shape):
            own, tokens = jax.tree.map(itemgetter(place), (images, batch))
            self._describe_row(own, tokens, int(rows[place]))
        return images

    def _describe_row(self, row: Images, tokens: Batch, number: int) -> None:
        """Under M-RoPE an image's tokens count rows and columns from its place, and text goes on from the largest."""
        (views, places), first, segments = self.placed(number), 0, tokens.segment_ids
        saved = np.zeros(len(segments) + 1, np.int32)
        for at, height, width in zip(places.tolist(), views["rows"].tolist(), views["columns"].tolist(), strict=True):
            within = np.arange(count := height * width)
            own, slots = slice(at, at + count), slice(first, first + count)
            row.slots[own] = first + within
            row.starts[slots], row.heights[slots], row.widths[slots] = first, height, width
            row.positions[own] = row.positions[at] + np.stack([0 * within, within // width, within % width], 1)
            saved[at + count] = count - max(height, width)
            first += count
        before, index = saved.cumsum(), np.arange(len(segments))  # the positions that images have saved so far
        starts = np.maximum.accumulate(np.where(np.diff(segments, prepend=-1), index, 0))
        seen: list[Any] = [(starts, index), *(tokens.tree.earlier if tokens.tree else ())]
        for start, end in seen:
            row.positions[:] -= (before[end] - before[start])[:, None]

    def pixels(self, rows: np.ndarray, slots: range, token_bytes: int) -> np.ndarray:
        """Of these slots of these rows. Only the images that reach into them are decoded, and each of those once."""
        pixels = np.zeros((*rows.shape, len(slots), token_bytes), np.uint8)
        wanted: dict[int, list[tuple[np.void, tuple[int, ...], int]]] = {}
        for place in np.ndindex(rows.shape):
            counts = tokens_of(views := self.placed(int(rows[place]))[0])
            for view, end, count in zip(views, np.cumsum(counts).tolist(), counts.tolist(), strict=True):
                if end > slots.start and end - count < slots.stop:
                    wanted.setdefault(int(view["offset"]), []).append((view, place, end - count - slots.start))

        def decode(uses: list[tuple[np.void, tuple[int, ...], int]]) -> bool:
            decoded = read_pixels(self.rows.corpus.buffer("images.bin"), uses[0][0], self.processor)
            for view, place, at in uses:
                own = decoded[view["number"]][max(-at, 0) : len(slots) - at]
                pixels[place][max(at, 0) :][: len(own)] = own
            return True

        if wanted:
            workers = grain.ReadOptions(num_threads=_DECODERS, prefetch_buffer_size=2 * _DECODERS)
            list(grain.MapDataset.source(list(wanted.values())).map(decode).to_iter_dataset(workers))
        return pixels

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.ascontiguousarray(self.views["start"])
