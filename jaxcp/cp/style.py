"""What the styles of context parallelism share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Shaped

from jaxcp.cp.layout import Layout
from jaxcp.kernels.base import Kernel, Keys, PerQuery, Queries
from jaxcp.kernels.mask import Ranges


@dataclass(frozen=True)
class Style(ABC):
    """Attention as one device runs it inside `shard_map`: its own dealt tokens in, and its own results out.

    `ranges` count in the order of the text. Sums are float32, and the caller rounds each result to its type once.
    """

    axis: str
    layout: Layout
    kernel: Kernel
    scale: float

    @abstractmethod
    def forward(self, q: Queries, k: Keys, v: Keys, ranges: Ranges) -> tuple[Queries, PerQuery]: ...

    @abstractmethod
    def backward(
        self, q: Queries, k: Keys, v: Keys, ranges: Ranges, dout: Queries, lse: PerQuery, delta: PerQuery
    ) -> tuple[Queries, Keys, Keys]: ...

    def in_text_order(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch padded ..."]:
        """For a device that holds every rank's tokens, one rank after another."""
        return self._take_chunks(x, np.argsort(self.layout.chunk_order()))

    def in_dealt_order(self, x: Shaped[Array, "batch padded ..."]) -> Shaped[Array, "batch padded ..."]:
        return self._take_chunks(x, self.layout.chunk_order())

    def _take_chunks(self, x: Array, order: np.ndarray) -> Array:
        return x.reshape(len(x), len(order), -1, *x.shape[2:])[:, order].reshape(x.shape)
