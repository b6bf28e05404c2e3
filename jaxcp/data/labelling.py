"""From texts to their tokens and labels."""

import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from jaxcp.data.chat.syntax import Renderer, Syntax
from jaxcp.data.chat.template import Marked
from jaxcp.data.formats import Completion
from jaxcp.data.tokenized import IGNORE, Document

Text = str | Completion | Marked  # a conversation has been rendered, and is `Marked`
Chars = Callable[[int], Any]  # gives a token's range of characters

_NEAR = 256  # characters before a fork, in which there is usually an added token


class Encoder(Renderer, Protocol):
    """See `jaxcp.hf.tokenizer.tokenizer`."""

    def fingerprint(self) -> str: ...

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...

    def locate(self, texts: list[str], follow: bool = False) -> list[tuple[np.ndarray, Chars]]: ...

    def token(self, number: int) -> str | None: ...

    def token_id(self, token: str) -> int | None: ...

    def frame(self, ids: np.ndarray) -> tuple[int, np.ndarray]: ...


def documents_of(
    groups: list[Sequence[Text]], tokenizer: Encoder, reserved: Collection[int], syntax: Syntax
) -> Iterator[list[Document]]:
    """A group is one text, or the sequences of one conversation.

    `reserved` tokens stand for images. Where a model wrote one's name, that stays text.
    """
    own = [[_own_part(text, group[-1], syntax) for text in group] for group in groups]
    texts = [text for group in own for _, text in group]
    whole = [text for text in texts if isinstance(text, str)]
    encoded = iter(tokenizer.encode(whole) if whole else [])
    located = {}
    for follow in (False, True):
        some = [text.text for text in texts if not isinstance(text, str) and _follows(text) == follow]
        located[follow] = iter(tokenizer.locate(some, follow) if some else [])

    def document_of(text: Text, ids: np.ndarray, chars: Chars) -> Document:
        if not isinstance(text, Marked):
            return Document(ids, ids) if isinstance(text, str) else _of_completion(text, ids, chars, tokenizer)
        document = _of_conversation(text, ids, chars, tokenizer)
        return _spelled_out(document, tokenizer, reserved) if text.follows else document

    for group, parts in zip(groups, own, strict=True):
        found = [(next(encoded), int) if isinstance(x, str) else next(located[_follows(x)]) for _, x in parts]
        (last, chars), documents = found[-1], []
        for text, (shared, part), (ids, own_chars) in zip(group, parts, found, strict=True):
            document = document_of(part, ids, own_chars)
            if shared and last[count := _first_ending_after(shared, len(last), chars)] == ids[0]:
                document = replace(document, context=last[:count])
            elif shared and isinstance(text, Marked):  # there the tokenizer doesn't take it for that token
                document = document_of(text, *tokenizer.locate([text.text])[0])
            documents.append(document)
        yield documents


def _own_part(text: Text, last: Text, syntax: Syntax) -> tuple[int, Text]:
    """So that what a sequence shares with its conversation's last is tokenized once: how much that is, and the rest.

    They part before an added token, at which a tokenizer starts afresh.
    """
    if text is last or not isinstance(text, Marked) or not isinstance(last, Marked) or text.follows or text.images:
        return 0, text
    sizes, tokens = range(min(text.replies)[0] + 1), syntax.tokens
    common = bisect.bisect(sizes, False, key=lambda size: not last.text.startswith(text.text[:size])) - 1
    near = (each.start() for each in tokens.finditer(text.text, max(common - _NEAR, 0), common))
    shared = max(near, default=0) or max((each.start() for each in tokens.finditer(text.text, 0, common)), default=0)
    replies = {(start - shared, stop - shared): reply for (start, stop), reply in text.replies.items()}
    return shared, replace(text, text=text.text[shared:], replies=replies)


def _follows(text: Completion | Marked) -> bool:
    return isinstance(text, Marked) and text.follows


def _first_ending_after(at: int, count: int, chars: Chars) -> int:
    return bisect.bisect_right(range(count), at, key=lambda token: chars(token)[1])


def _of_completion(text: Completion, ids: np.ndarray, chars: Chars, tokenizer: Encoder) -> Document:
    before, framed = tokenizer.frame(ids)
    framed = framed if text.ends else framed[: before + len(ids)]
    untrained = before + _first_ending_after(text.start, len(ids), chars)
    return Document(framed, np.where(np.arange(len(framed)) < untrained, IGNORE, framed))


def _of_conversation(text: Marked, ids: np.ndarray, chars: Chars, tokenizer: Encoder) -> Document:
    """A token is trained if any of its characters is. The template has added the special tokens.

    A reply's last label is the token at which the model stops, even where the template writes another there.
    """
    count, replies = len(ids), {span: reply for span, reply in text.replies.items() if reply.weight}
    labels, weights = np.full(count + 1, IGNORE, ids.dtype), np.ones(count + 1)
    for (start, end), reply in replies.items():
        first = _first_ending_after(start, count, chars)
        last = max(first, bisect.bisect_left(range(count), end, key=lambda token: chars(token)[0]))
        labels[first:last] = ids[first:last]
        if reply.stop:
            last += not reply.closed
            labels[last - 1] = tokenizer.token_id(reply.stop)
        weights[first:last] = reply.weight
    if labels[count] != IGNORE:  # the text ends before the model has stopped
        ids = np.append(ids, labels[count])
    document = Document(ids, labels[: len(ids)])
    return document if all(reply.weight == 1 for reply in replies.values()) else document.weighted(weights[: len(ids)])


def _spelled_out(document: Document, tokenizer: Encoder, reserved: Collection[int]) -> Document:
    for token in filter(lambda token: token in document.ids, reserved):
        name = str(tokenizer.token(token))
        spelling = np.concatenate([ids for ids, _ in tokenizer.locate([name[:1], name[1:]], follow=True)])
        times = np.where(document.ids == token, len(spelling), 1)
        ids, labels = document.ids.repeat(times), document.labels.repeat(times)
        written = ids == token
        ids[written] = np.resize(spelling, written.sum())
        document = replace(document, ids=ids, labels=np.where(written & (labels != IGNORE), ids, labels))
    return document
