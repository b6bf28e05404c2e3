"""A prompt and its completions, as the documents of one record.

    the prompt, without its last token │ that token + completion 1 │ that token + completion 2 │ …

The prompt's last token predicts each completion's first, so each completion has its own copy of it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcp.data.tokenized import IGNORE, Document
from jaxcp.data.values import number_of
from jaxcp.errors import UserError, brief


def record_of(prompt: np.ndarray, completions: list[Document]) -> list[Document]:
    if len(prompt) == 0:
        raise UserError("the prompt has no tokens, so nothing would predict a completion's first.")
    led = (
        Document(np.r_[prompt[-1], each.ids], np.r_[IGNORE, each.labels], is_completion=True) for each in completions
    )
    return [Document(prompt[:-1], np.full(len(prompt) - 1, IGNORE)), *led]


def record_of_sequences(names: list[str], sequences: list[Document], cut_off: list[bool]) -> list[Document]:
    """Each is the prompt and then one completion. What they have in common before any label is the prompt.

    One that the sampler `cut_off` loses its last label, the end token.
    """
    labelled = [np.flatnonzero(each.labels != IGNORE) for each in sequences]
    if empty := [name for name, places in zip(names, labelled, strict=True) if len(places) == 0]:
        raise UserError(f"{empty[0]} has no token to train. It needs a reply of the assistant's.")
    first = sequences[0].ids[: min(places[0] for places in labelled)]
    common = min(int(np.r_[each.ids[: len(first)] != first, True].argmax()) for each in sequences)
    own = (slice(common, places[-1] + 1 - cut) for places, cut in zip(labelled, cut_off, strict=True))
    completions = [Document(each.ids[at], each.labels[at]) for each, at in zip(sequences, own, strict=True)]
    return record_of(first[:common], completions)


def record_of_document(document: Document) -> list[Document]:
    """SFT's data under a loss of the user's: the first token is the prompt, and the rest is one completion."""
    prompt, completion = record_of(document.ids[:1], [Document(document.ids[1:], document.labels[1:])])
    return [prompt, replace(completion, weights=document.weights)]


def per_token(name: str, value: Any, completion: Document, tokens: int | None) -> np.ndarray:
    """A column at a completion's labels, from a number, a list for its labels, or one for its last `tokens`."""
    values, labelled = np.zeros(len(completion.ids), np.float32), completion.labels != IGNORE
    if not isinstance(value, list):
        values[labelled] = number_of(name, value)
        return values
    if len(value) not in (labels := int(labelled.sum()), tokens):
        sizes = f"{labels} labels" if tokens in (None, labels) else f"{tokens} tokens, of which {labels} are labels"
        raise UserError(f"{name} has {len(value)} values, and its completion has {sizes}. Give one for each.")
    if len(value) != labels:  # what stands at the other tokens is never read, and may be null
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
