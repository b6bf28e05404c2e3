"""Which token lies on which rank.

The row is cut into small chunks, which go to the ranks back and forth. With three ranks:

    chunk   0 1 2 3 4 5 6 7 8
    rank    0 1 2 2 1 0 0 1 2

Every part of the row, and so every document, is spread evenly. Each rank keeps its tokens in increasing order, so
a range of the row is a range on every rank.
"""

from dataclasses import dataclass
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

Ints = TypeVar("Ints", np.ndarray, Array)

_MOST_PADDING = 1.03


@dataclass(frozen=True)
class Layout:
    seq_len: int
    ranks: int
    chunk: int

    @staticmethod
    def fit(seq_len: int, ranks: int, tile: int) -> "Layout":
        """Chunks of one kernel tile, or smaller where that would leave a rank one chunk, or add much padding."""
        allowed = max(seq_len * _MOST_PADDING, seq_len + -seq_len % ranks)
        layout = Layout(seq_len, ranks, tile)
        while layout.chunk > 1 and (layout.rounds < 2 or layout.padded_len > allowed):
            layout = Layout(seq_len, ranks, layout.chunk // 2)
        return layout

    @property
    def rounds(self) -> int:
        """Chunks on each rank."""
        return -(-self.seq_len // (self.ranks * self.chunk))

    @property
    def local_len(self) -> int:
        return self.rounds * self.chunk

    @property
    def padded_len(self) -> int:
        return self.ranks * self.local_len

    def split(self, group: int) -> tuple["Layout", "Layout"]:
        """For groups of neighbouring ranks: how a group's tokens lie on its ranks, and the row's on the groups."""
        in_group = Layout(group * self.local_len, group, self.chunk)
        return in_group, Layout(self.seq_len, self.ranks // group, group * self.chunk)

    def reach(self, window: int | None) -> int:
        """How many ranks away the keys in a query's window can lie. Neighbouring chunks are on neighbouring ranks."""
        return self.ranks if window is None else -(-(window - 1) // self.chunk)

    def chunk_order(self) -> np.ndarray:
        """The row's chunks, rank after rank."""
        return self._chunk_number(np.arange(self.rounds), np.arange(self.ranks)[:, None]).reshape(-1)

    def in_text_order(self, sharded: Ints) -> Ints:
        """For whole rows, [rows, padded, …], on the host or on one device."""
        return _take_chunks(sharded, np.argsort(self.chunk_order()))

    def in_shard_order(self, x: Ints) -> Ints:
        return _take_chunks(x, self.chunk_order())

    def index(self, rank: Array) -> Int[Array, " local"]:
        """Where in the row each of `rank`'s tokens stands."""
        local = jnp.arange(self.local_len)
        return self._chunk_number(local // self.chunk, rank) * self.chunk + local % self.chunk

    def count_before(self, index: Int[Array, "*shape"], rank: Array) -> Int[Array, "*shape"]:
        """How many of `rank`'s tokens stand before `index`. This turns a bound in the row into one on that rank."""
        round_ = index // (self.ranks * self.chunk)
        return round_ * self.chunk + jnp.clip(index - self._chunk_number(round_, rank) * self.chunk, 0, self.chunk)

    def _chunk_number(self, round_: Ints, rank: Ints) -> Ints:
        backwards = round_ % 2
        return round_ * self.ranks + rank + backwards * (self.ranks - 1 - 2 * rank)


@dataclass(frozen=True)
class Stripes(Layout):
    """Single tokens go to the ranks, always in the same order. Every hop of the ring then has a plain causal mask.

    Under the hybrid style they go to each group in turn. With two groups of two ranks:

        token   0 1 2 3 4 5 6 7
        rank    0 2 1 3 0 2 1 3
    """

    group: int
    length: int  # of each rank's part

    @staticmethod
    def like(layout: Layout, group: int) -> "Stripes":
        """With the same padding, so that a rank has whole kernel tiles where that costs little."""
        return Stripes(layout.seq_len, layout.ranks, 1, group, layout.local_len)

    @property
    def rounds(self) -> int:
        return self.length

    def split(self, group: int) -> tuple[Layout, Layout]:
        tokens = group * self.length
        return Stripes(tokens, group, 1, 1, self.length), Stripes(self.seq_len, self.ranks // group, 1, 1, tokens)

    def reach(self, window: int | None) -> int:
        return self.ranks

    def _chunk_number(self, round_: Ints, rank: Ints) -> Ints:
        return round_ * self.ranks + rank % self.group * (self.ranks // self.group) + rank // self.group


def _take_chunks(x: Ints, order: np.ndarray) -> Ints:
    return x.reshape(len(x), len(order), -1, *x.shape[2:]).take(order, axis=1, mode="clip").reshape(x.shape)
