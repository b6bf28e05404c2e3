"""What a step is given: a tree of arrays with one value for each token.

To add a field, declare it in `Batch`, give it a value in `PADDING`, and fill it in `Rows.batch`. The code that moves
and shards a batch maps over the tree, and needs no change.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, UInt8

from jaxcp.config.objective import ObjectiveConfig
from jaxcp.data.tokenized import IGNORE
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.runtime.sharding import partition_spec

REFERENCE = ""  # the column of the reference's log-probabilities. None of the data's can have this name
OLD = " "  # likewise: those of the weights that a batch was sampled from, where it has several steps


class TreeShape(NamedTuple):
    """The room that a batch has for trees. It is fixed when a step is compiled. With none, it holds plain documents."""

    ranges: int = 0  # the most branches that a sequence passes before its own
    forks: int = 0  # the most in a row
    labels: int = 1  # that `Records` has room for in a row, as a multiple of its length

    def holding(self, *others: "TreeShape") -> "TreeShape":
        return TreeShape(*map(max, zip(self, *others, strict=True)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tree:
    """For rows whose sequences share their beginnings. Each branch is a segment. See `jaxcp.data.trees.layout`."""

    earlier: tuple[Ranges, ...]  # what a token sees beside its own branch, from the root on; then empty ones
    counts: Int[Any, "*rows seq"]  # how many sequences label the token's target
    forks: int = field(metadata={"static": True})


class Records(NamedTuple):
    """A row's labels as a list, one completion after another. A token that two sequences label is in it twice."""

    places: Int[Any, "*rows labels"]  # of the token that predicts it; -1 at padding, and for a completion with no label
    record_ids: Int[Any, "*rows labels"]  # each run of equal ids is a record. Padding is 0
    completion_ids: Int[Any, "*rows labels"]  # likewise
    completions: Int[Any, "*rows labels"]  # which of its record's completions that is, from 0
    shares: Float[Any, "*rows labels"]  # how much of the completion is in this row: 1, unless a rollout is parted
    weights: Float[Any, "*rows labels"]
    columns: dict[str, Float[Any, "*rows labels"]]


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
    loss_weights: Float[Any, "*rows seq"]  # they multiply the targets' losses; in a tree, summed over sequences
    segment_ids: Int[Any, "*rows seq"]  # each run of equal ids is a document. Padding is 0, whatever its token
    position_ids: Int[Any, "*rows seq"]  # for RoPE alone
    records: Records | None = None  # None under SFT
    images: Images | None = None
    tree: Tree | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.input_ids.shape

    @property
    def columns(self) -> tuple[str, ...] | None:
        return None if self.records is None else tuple(self.records.columns)

    @property
    def tree_shape(self) -> TreeShape:
        labels = 1 if self.records is None else self.records.places.shape[-1] // self.shape[-1]
        return TreeShape(len(self.tree.earlier), self.tree.forks, labels) if self.tree else TreeShape(labels=labels)

    @property
    def label_counts(self) -> Int[Any, "*rows seq"]:
        return self.tree.counts if self.tree else (self.loss_weights != 0).astype(np.int32)


PADDING = Batch(np.int32(0), np.int32(IGNORE), np.float32(0), np.int32(0), np.int32(0))
NO_TREES = TreeShape()


def batch_columns(objective: ObjectiveConfig) -> tuple[str, ...] | None:
    """None if its batches have no records."""
    computed = [REFERENCE] * objective.uses_reference + [OLD] * (objective.num_iterations > 1)
    return None if objective.type == "sft" else (*objective.data_columns, *computed)


def empty_batch(shape: tuple[int, ...], columns: Collection[str] | None = None, trees: TreeShape = NO_TREES) -> Batch:
    """With `columns`, even none, it has records."""
    return _batch_of(np.full, shape, columns, trees)


def abstract_batch(
    shape: tuple[int, ...], sharding: jax.sharding.Sharding, columns: Collection[str] | None, trees: TreeShape
) -> Batch:
    return _batch_of(
        lambda size, fill: jax.ShapeDtypeStruct(size, fill.dtype, sharding=sharding), shape, columns, trees
    )


def abstract_images(batch: Batch, slots: int, token_bytes: int) -> Images:
    (*rows, seq), mesh = batch.shape, batch.input_ids.sharding.mesh

    def array(*shape: int, axis: str | None, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(mesh, partition_spec(*(None,) * (len(rows) - 1), "batch", axis))
        return jax.ShapeDtypeStruct((*rows, *shape), dtype, sharding=sharding)

    by_slot, pixels = array(slots, axis="seq"), array(slots, token_bytes, axis="seq", dtype=np.uint8)
    return Images(array(seq, axis=None), array(seq, 3, axis=None), by_slot, by_slot, by_slot, pixels)


def _batch_of(
    make: Callable[..., Any], shape: tuple[int, ...], columns: Collection[str] | None, trees: TreeShape
) -> Batch:
    """`make` is given each array's shape, and its value at padding."""
    zero, nothing = np.int32(0), np.float32(0)
    tree = Tree((Ranges(zero, zero),) * trees.ranges, zero, trees.forks) if trees.ranges else None  # type: ignore[arg-type]
    batch = jax.tree.map(partial(make, shape), PADDING._replace(tree=tree))
    if columns is None:
        return batch
    records = Records(np.int32(-1), zero, zero, zero, nothing, nothing, dict.fromkeys(columns, nothing))
    return batch._replace(records=jax.tree.map(partial(make, (*shape[:-1], trees.labels * shape[-1])), records))
