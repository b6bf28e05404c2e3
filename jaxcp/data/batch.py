"""What a step is given: a tree of arrays with one value for each token.

To add a field, declare it in `Batch`, give it a value in `PADDING`, and fill it in `Rows.batch`. The code that moves
and shards a batch maps over the tree, and needs no change.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, UInt8

from jaxcp.config.objective import ObjectiveConfig
from jaxcp.data.tokenized import IGNORE
from jaxcp.runtime.sharding import partition_spec

REFERENCE = ""  # the column of the reference's log-probabilities. None of the data's can have this name


class Records(NamedTuple):
    """How tokens make up prompts and their completions. Every field is 0 at padding."""

    record_ids: Int[Any, "*rows seq"]  # each run of equal ids is a record
    completions: Int[Any, "*rows seq"]  # which of its record's completions a token is in, from 1; 0 in the prompt
    prompt_starts: Int[Any, "*rows seq"]  # the range of the row that a token sees beside its own segment
    prompt_ends: Int[Any, "*rows seq"]
    repeated: Int[Any, "*rows seq"]  # 1 at a copy of a prompt's token, which is not counted again
    columns: dict[str, Float[Any, "*rows seq"]]  # each has the value that goes with the token's target


class Images(NamedTuple):
    """A row's image tokens have slots, one after another. Each view is an image, or a tile of one.

    The arrays by slot are in contiguous shards over `cp`, so a host decodes only the images that reach into its own.
    """

    slots: Int[Any, "*rows seq"]  # each token's; -1 for text
    positions: Int[Any, "*rows seq 3"]  # for M-RoPE: time, row and column
    starts: Int[Any, "*rows slots"]  # the first slot of the slot's view
    heights: Int[Any, "*rows slots"]  # of that view, in tokens; 0 at padding
    widths: Int[Any, "*rows slots"]
    pixels: UInt8[Any, "*rows slots bytes"]


class Batch(NamedTuple):
    """Labels are already shifted, within each document, so no border between shards can lose or double one."""

    input_ids: Int[Any, "*rows seq"]
    targets: Int[Any, "*rows seq"]  # what each token should predict, or IGNORE
    loss_weights: Float[Any, "*rows seq"]  # they multiply the targets' losses; 0 where there is no target
    segment_ids: Int[Any, "*rows seq"]  # each run of equal ids is a document. Padding is 0, whatever its token
    position_ids: Int[Any, "*rows seq"]  # for RoPE alone
    records: Records | None = None  # None under SFT
    images: Images | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.input_ids.shape

    @property
    def columns(self) -> tuple[str, ...] | None:
        return None if self.records is None else tuple(self.records.columns)


PADDING = Batch(np.int32(0), np.int32(IGNORE), np.float32(0), np.int32(0), np.int32(0))


def batch_columns(objective: ObjectiveConfig) -> tuple[str, ...] | None:
    """None if its batches have no records."""
    return None if objective.type == "sft" else (*objective.data_columns, *[REFERENCE] * objective.uses_reference)


def empty_batch(shape: tuple[int, ...], columns: Collection[str] | None = None) -> Batch:
    """With `columns`, even none, it has records."""
    return jax.tree.map(lambda fill: np.full(shape, fill), _padding(columns))


def abstract_batch(
    shape: tuple[int, ...], sharding: jax.sharding.Sharding, columns: Collection[str] | None = None
) -> Batch:
    return jax.tree.map(lambda fill: jax.ShapeDtypeStruct(shape, fill.dtype, sharding=sharding), _padding(columns))


def abstract_images(batch: Batch, slots: int, token_bytes: int) -> Images:
    (*rows, seq), mesh = batch.shape, batch.input_ids.sharding.mesh

    def array(*shape: int, axis: str | None, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(mesh, partition_spec(*(None,) * (len(rows) - 1), "batch", axis))
        return jax.ShapeDtypeStruct((*rows, *shape), dtype, sharding=sharding)

    by_slot, pixels = array(slots, axis="seq"), array(slots, token_bytes, axis="seq", dtype=np.uint8)
    return Images(array(seq, axis=None), array(seq, 3, axis=None), by_slot, by_slot, by_slot, pixels)


def _padding(columns: Collection[str] | None) -> Batch:
    if columns is None:
        return PADDING
    zero = np.int32(0)
    return PADDING._replace(records=Records(zero, zero, zero, zero, zero, dict.fromkeys(columns, np.float32(0))))
