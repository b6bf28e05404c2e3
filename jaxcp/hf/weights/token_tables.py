"""A stored embedding and head, read as those of a model that has more tokens, or that no longer ties them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxcp.hf.weights.tensor_files import Files, Tensor

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Grown:
    """New rows are the mean of the others, as in `transformers`. That hardly changes what the model predicts."""

    stored: Tensor
    vocab: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.vocab, *self.stored.shape[1:]

    @property
    def dtype(self) -> str:
        return self.stored.dtype

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        (start, stop, _), had = rows.indices(self.vocab), self.stored.shape[0]
        old = [self.stored.read(slice(start, min(stop, had)))] if start < had else []
        return np.concatenate([*old, self._mean.repeat(max(stop - max(start, had), 0), 0)])

    @cached_property
    def _mean(self) -> np.ndarray:
        had, total = self.stored.shape[0], np.zeros((1, *self.shape[1:]))
        for first in range(0, had, _ROWS_AT_ONCE):
            rows = self.stored.read(slice(first, min(first + _ROWS_AT_ONCE, had)))
            total += rows.astype(np.float64).sum(0)
        return (total / had).astype(rows.dtype)


def with_token_tables(files: Files, embedding: str, head: str, vocab: int, tied: bool) -> Files:
    tables = {name: files[name] for name in (embedding, head) if name in files}
    if not tied and embedding in tables:
        tables.setdefault(head, tables[embedding])
    return files | {name: Grown(table, vocab) if table.shape[0] < vocab else table for name, table in tables.items()}
