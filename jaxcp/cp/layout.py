"""Which token lies on which rank.

Small chunks are dealt back and forth. With three ranks:

    chunk   0 1 2 3 4 5 6 7 8
    rank    0 1 2 2 1 0 0 1 2

Every stretch of the row, and so every document, is spread evenly. Each rank keeps its tokens in increasing order, so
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

    @classmethod
    def fit(cls, seq_len: int, ranks: int, tile: int) -> "Layout":
        """Chunks of one kernel tile, or smaller where that would leave a rank one chunk, or add much padding."""
        allowed = max(seq_len * _MOST_PADDING, seq_len + -seq_len % ranks)
        layout = cls(seq_len, ranks, tile)
        while layout.chunk > 1 and (layout.rounds < 2 or layout.padded_len > allowed):
            layout = cls(seq_len, ranks, layout.chunk // 2)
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

    def chunk_order(self) -> np.ndarray:
        """The row's chunks, rank after rank."""
        return self._chunk_number(np.arange(self.rounds), np.arange(self.ranks)[:, None]).reshape(-1)

    def in_text_order(self, dealt: np.ndarray) -> np.ndarray:
        """For whole rows on the host: [rows, padded] to [rows, seq]."""
        chunks = dealt.reshape(len(dealt), -1, self.chunk)[:, np.argsort(self.chunk_order())]
        return chunks.reshape(dealt.shape)[:, : self.seq_len]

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
