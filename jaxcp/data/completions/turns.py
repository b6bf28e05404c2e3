"""Completions as tokens: those of one prompt, or a rollout's turns, of which each has a prompt of its own."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxcp.config.fields import listed
from jaxcp.data.completions.documents import per_token, record_of
from jaxcp.data.formats import Parsed
from jaxcp.data.tokenized import IGNORE, Document, check_mask, check_vocabulary, integers
from jaxcp.data.values import unpacked
from jaxcp.errors import UserError, brief

OF_A_TURN = ("prompt_ids", "completion_ids", "completion_mask", "logprobs", "finish_reason", "images")


class Turn(NamedTuple):
    parsed: Parsed
    logprobs: np.ndarray  # for each label; NaN where the sampler's were not kept


def is_of_tokens(rollout: Any) -> bool:
    turns = (turn for turn in map(unpacked, listed(unpacked(rollout))) if isinstance(turn, dict))
    return any(key.lower() in OF_A_TURN[:2] and x is not None for turn in turns for key, x in turn.items())


def read_turn(turn: dict[str, Any], number: int, vocab: int, images: list[Any] | None) -> Turn:
    """`images` are the record's, for a turn that has none of its own."""
    if not unpacked(turn.get("completion_ids")):
        raise UserError("the turn has no completion. It needs completion_ids, with at least one token.")
    if "prompt_ids" not in turn:
        raise UserError("the turn has no prompt_ids. They are its whole context, as the sampler saw it.")
    completion = completion_of(
        "completion_ids", turn["completion_ids"], "completion_mask", turn.get("completion_mask"), vocab
    )
    (document,) = record_of(tokens_of("prompt_ids", turn["prompt_ids"], vocab), [[completion]])
    logprobs = np.full(len(document.ids), np.nan, np.float32)
    if (given := unpacked(turn.get("logprobs"))) is not None:
        if not isinstance(given, list):
            raise UserError(f"logprobs is {brief(given)}. It must be a list with one for each of completion_ids.")
        logprobs = per_token("logprobs", given, document.labels, len(completion.ids))
    images = listed(unpacked(turn["images"])) if "images" in turn else images
    parsed = Parsed([replace(document, turn=number)], images=images or None, sampled=True)
    return Turn(parsed, logprobs[document.labels != IGNORE])


def tokens_of(name: str, value: Any, vocab: int) -> np.ndarray:
    check_vocabulary(name, ids := integers(name, unpacked(value)), vocab)
    return ids


def completion_of(name: str, value: Any, mask_name: str, mask: Any, vocab: int) -> Document:
    ids = tokens_of(name, value, vocab)
    if mask is None:
        return Document(ids, ids)
    check_mask(mask_name, mask := integers(mask_name, unpacked(mask)))
    if len(mask) != len(ids):
        raise UserError(f"{mask_name} has {len(mask)} values, and {name} has {len(ids)}.")
    return Document(ids, np.where(mask, ids, IGNORE))
