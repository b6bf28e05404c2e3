"""Records that hold tokens, with the columns that `transformers` and TRL give them."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxcp.errors import UserError, brief

if TYPE_CHECKING:
    from jaxcp.data.images.tokens import PlacedImage

IGNORE = -100

_LABEL_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
PER_TOKEN = ("labels", "attention_mask", "position_ids", *_LABEL_MASKS)

Weight = float | np.ndarray  # of a record: one number, or one for each token


class Outcome(NamedTuple):
    """How a rollout went, for the log. NaN is unknown."""

    reward: float = np.nan
    cut_off: float = np.nan  # 1 if the sampler ran out of tokens


class Node(NamedTuple):
    """A stored document's place in its record's tree. See `jaxcp.data.trees.building`."""

    rank: int = 0  # in the tree's order
    shared: int = 0  # its sequence's tokens that the one before it in that order has too
    skipped: int = 0  # its sequence's tokens between the trunk and this document
    lender: int = 0  # the document that has the last of those, counted from the trunk
    depth: int = 0  # of a trunk: the most branches that a sequence passes before its own


_UNKNOWN, _ALONE = Outcome(), Node()


@dataclass(frozen=True)
class Document:
    """`labels` and `weights` are unshifted: `labels[i]` is what position `i - 1` should predict."""

    ids: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None  # None if every label's is 1
    columns: np.ndarray | None = None  # [token, column]: the values that a loss reads, beside the labels
    outcome: Outcome = _UNKNOWN
    context: np.ndarray | None = None  # unlabelled tokens before `ids`, which several documents may share
    completion: int = -1  # in a tree, the completion or the item that this sequence belongs to, from 0
    turn: int = -1  # in a rollout of tokens, from 0
    images: tuple["PlacedImage", ...] = ()  # their places count from the start of the context
    node: Node = _ALONE

    @property
    def position(self) -> int:
        """Of the first of `ids`."""
        return 0 if self.context is None else len(self.context)

    def all_ids(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """These positions of the whole sequence."""
        own = self.ids[max(start - self.position, 0) : None if stop is None else max(stop - self.position, 0)]
        return own if self.context is None else np.concatenate([self.context[start:stop], own])

    def weighted(self, weight: Weight) -> "Document":
        """A label whose weight comes to 0 is no label."""
        if isinstance(weight, float) and weight == 1:
            return self
        weights = (weight * (np.ones(len(self.ids)) if self.weights is None else self.weights)).astype(np.float32)
        labels = np.where(weights == 0, IGNORE, self.labels)
        weights[labels == IGNORE] = 1
        return replace(self, labels=labels, weights=None if (weights[1:] == 1).all() else weights)


def check_weight_count(weight: Weight, tokens: int) -> None:
    if isinstance(weight, np.ndarray) and len(weight) != tokens:
        raise UserError(
            f"the weight column has {len(weight)} values, and the record has {tokens} tokens. "
            "Give one number, or one for each token."
        )


def check_vocabulary(name: str, ids: np.ndarray, vocab: int) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocab)]):
        raise UserError(
            f"{name} has the token {outside[0]}, outside the model's vocabulary of 0 to {vocab - 1}. "
            "Use the tokenizer that belongs to the model."
        )


def check_mask(name: str, values: np.ndarray) -> None:
    if len(odd := values[(values != 0) & (values != 1)]):
        advice = "; position_ids mark documents" * (name == "attention_mask")
        raise UserError(f"{name} has the value {odd[0]}. It must hold only 0 and 1{advice}.")


def read_tokens(columns: dict[str, Any], vocab: int, weight: Weight) -> list[Document]:
    ids = integers("input_ids", columns["input_ids"])
    check_weight_count(weight, len(ids))
    given = {name: integers(name, columns[name]) for name in PER_TOKEN if name in columns}
    for name, values in given.items():
        if len(values) != len(ids):
            raise UserError(
                f"{name} has {len(values)} values, and input_ids has {len(ids)}. They must be equally long."
            )
        if "mask" in name:
            check_mask(name, values)
    real = np.flatnonzero(given["attention_mask"]) if "attention_mask" in given else np.arange(len(ids))
    starts = _document_starts(columns, given, real, len(ids))
    labels = given.get("labels", ids)
    for name in _LABEL_MASKS:
        if name in given:
            labels = np.where(given[name], labels, IGNORE)
    ids, labels = ids[real], labels[real]
    check_vocabulary("input_ids", ids, vocab)
    check_vocabulary("labels", labels[labels != IGNORE], vocab)
    documents = [Document(*piece) for piece in zip(np.split(ids, starts), np.split(labels, starts), strict=True)]
    if not isinstance(weight, np.ndarray):
        return [document.weighted(weight) for document in documents]
    return [document.weighted(own) for document, own in zip(documents, np.split(weight[real], starts), strict=True)]


def _document_starts(
    columns: dict[str, Any], given: dict[str, np.ndarray], real: np.ndarray, length: int
) -> np.ndarray:
    """Among the tokens that are not padding, where each document after the first begins."""
    begins = np.zeros(max(len(real) - 1, 0), bool)
    if "seq_lengths" in columns:
        lengths = integers("seq_lengths", columns["seq_lengths"])
        if lengths.sum() not in (length, len(real)) or (lengths < 0).any():
            raise UserError(f"seq_lengths is {brief(lengths.tolist())}. It must add up to the {length} tokens given.")
        document = np.repeat(np.arange(len(lengths)), lengths)
        begins |= np.diff(document[real] if len(document) == length else document) > 0
    if "position_ids" in given:
        positions = given["position_ids"][real]
        steps = np.diff(positions)
        if len(jumps := np.flatnonzero(steps > np.diff(real))):
            before, after = positions[jumps[0] : jumps[0] + 2]
            raise UserError(f"position_ids jump from {before} to {after}. They must count up by 1, or restart.")
        begins |= steps <= 0
    return np.flatnonzero(begins) + 1


def integers(name: str, values: Any) -> np.ndarray:
    if not isinstance(values, list):
        raise UserError(f"{name} is {brief(values)}. It must be a list of integers.")
    allowed = {int, bool} if "mask" in name else {int}
    if not set(map(type, values)) <= allowed:
        for value in values:
            if type(value) not in allowed and not (type(value) is float and value.is_integer()):
                raise UserError(f"{name} has the value {brief(value)}. It must be a flat list of integers.")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise UserError(f"{name} has the value {brief(max(values, key=abs))}, which is too large.") from None
