"""A prompt and its completions, as the sequences of one record.

    the prompt, without its last token │ that token + completion 1 │ that token + completion 2 │ …

The first part is their common context. A completion is a list of sequences: several, if its turns have other contexts.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcp.data.tokenized import IGNORE, Document
from jaxcp.data.trees.items import numbered
from jaxcp.data.values import number_of
from jaxcp.errors import UserError, brief

UNKNOWN = object()  # in place of a sampler's log-probabilities that were not kept


def record_of(prompt: np.ndarray, completions: list[list[Document]]) -> list[Document]:
    if len(prompt) == 0:
        raise UserError("the prompt has no tokens, so nothing would predict a completion's first.")
    context = prompt[:-1]
    return [
        Document(np.r_[prompt[-1], each.ids], np.r_[IGNORE, each.labels], context=context, completion=number)
        for number, sequences in enumerate(completions)
        for each in sequences
    ]


def record_of_sequences(completions: list[list[Document]]) -> list[Document]:
    """Each sequence has the record's prompt: what they have in common before any label."""
    if any(len(sequences) > 1 for sequences in completions):
        return numbered(completions)
    first = completions[0][0].ids[: min(np.append(each.labels != IGNORE, True).argmax() for (each,) in completions)]
    common = min(int(np.r_[each.ids[: len(first)] != first, True].argmax()) for (each,) in completions)
    return record_of(first[:common], [[Document(each.ids[common:], each.labels[common:])] for (each,) in completions])


def trimmed(names: list[str], completions: list[list[Document]], cut_off: list[bool]) -> list[list[Document]]:
    """Up to each sequence's last label. A completion that the sampler `cut_off` loses that too: it is the end token."""
    for name, sequences in zip(names, completions, strict=True):
        if all((each.labels[1:] == IGNORE).all() for each in sequences):
            raise UserError(f"{name} has no token to train. It needs a reply of the assistant's.")
    return [
        [_to_last_label(each, cut and each is sequences[-1]) for each in sequences]
        for sequences, cut in zip(completions, cut_off, strict=True)
    ]


def _to_last_label(sequence: Document, cut: bool) -> Document:
    stop = np.flatnonzero(sequence.labels != IGNORE).max(initial=0) + 1 - cut
    weights = None if sequence.weights is None else sequence.weights[:stop]
    images = tuple(each for each in sequence.images if each.starts[0] < sequence.position + stop)
    return replace(sequence, ids=sequence.ids[:stop], labels=sequence.labels[:stop], weights=weights, images=images)


def record_of_document(sequences: list[Document]) -> list[Document]:
    """SFT's data under a loss of the user's: the first token is the prompt, and the rest is one completion."""
    if len(sequences) > 1:
        return sequences
    (document,) = sequences
    return [
        replace(
            record_of(document.ids[:1], [[Document(document.ids[1:], document.labels[1:])]])[0],
            weights=document.weights,
        )
    ]


def with_columns(sequences: list[Document], values: dict[str, Any], tokens: int | None) -> list[Document]:
    """Of one completion. `values` are by their names for messages: see `per_token`."""
    if not values:
        return sequences
    labels = np.concatenate([np.r_[IGNORE, each.labels[1:]] for each in sequences])
    columns = np.stack([per_token(name, value, labels, tokens) for name, value in values.items()], axis=1)
    pieces = np.split(columns, np.cumsum([len(each.ids) for each in sequences])[:-1])
    return [replace(each, columns=own) for each, own in zip(sequences, pieces, strict=True)]


def per_token(name: str, value: Any, labels: np.ndarray, tokens: int | None) -> np.ndarray:
    """A column at a completion's labels, from a number, a list for its labels, or one for its last `tokens`.

    An array has been checked already.
    """
    if value is UNKNOWN:
        return np.full(len(labels), np.nan)
    values, labelled = np.zeros(len(labels), np.float32), labels != IGNORE
    if not isinstance(value, list):
        values[labelled] = value if isinstance(value, np.ndarray) else number_of(name, value)
        return values
    if len(value) not in (count := int(labelled.sum()), tokens):
        sizes = f"{count} labels" if tokens in (None, count) else f"{tokens} tokens, of which {count} are labels"
        raise UserError(f"{name} has {len(value)} values, and its completion has {sizes}. Give one for each.")
    if len(value) != count:  # what stands at the other tokens is never read, and may be null
        value = [value[place] for place in np.flatnonzero(labelled[-len(value) :])]
    values[labelled] = _numbers(name, value)
    return values


def advantages_of(rewards: Any, completions: int, scaled: bool) -> list[float]:
    """Each reward less the record's mean, divided as in TRL by the sample standard deviation + 10⁻⁴."""
    if not isinstance(rewards, list) or len(rewards) != completions:
        raise UserError(
            f"rewards is {brief(rewards)}. It must be a list with one for each of {completions} completions."
        )
    values = _numbers("rewards", rewards)
    if completions == 1:
        raise UserError("a group of one completion has no advantage, since its reward is the mean. Give advantages.")
    return ((values - values.mean()) / (values.std(ddof=1) + 1e-4 if scaled else 1)).tolist()


def _numbers(name: str, values: list[Any]) -> np.ndarray:
    if set(map(type, values)) <= {float} and (np.abs(quick := np.array(values)) < 1e30).all():
        return quick
    return np.array([number_of(f"a value of {name}", value) for value in values])
