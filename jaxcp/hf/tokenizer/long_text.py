"""Tokenizing a long text in pieces. Whole, it would take a tokenizer over 100 bytes of memory for each character."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

PIECE = 2**16  # characters
_CONTEXT = 512  # how far from a cut the tokens are checked
_AT_ONCE = 16
_WORD_END = re.compile(r"(?<=\S)\s")
_SHIFTS = 16

# For each text [token, 1]: the ids; or [token, 3], with each token's start and end.
Encode = Callable[[list[str]], list[np.ndarray]]


def encode_in_pieces(text: str, locate: Encode, with_offsets: Encode | None, piece: int = PIECE) -> np.ndarray:
    """`locate([text])[0]`: the id, start and end of each token, with no special ones added.

    The text is cut only where the tokenizer itself ends a token, whatever follows. Each piece is encoded behind some of
    the text before it, whose tokens are then dropped, since many tokenizers treat the start of a text differently.
    """
    cuts = [(0, 0)]  # (where, how many tokens its context has)
    for near in range(piece, len(text), piece):
        for match in itertools.islice(_WORD_END.finditer(text, near, near + piece), 8):
            at, before = match.start(), max(match.start() - _CONTEXT, 0)
            left, both = locate([text[before:at], text[before : at + _CONTEXT]])
            if np.array_equal(both[: len(left), 0], left[:, 0]):
                cuts.append((at, len(left)))
                break
    ends = itertools.pairwise([*cuts, (len(text), 0)])
    spans, tokens = [(max(start - _CONTEXT, 0), stop, context) for (start, context), (stop, _) in ends], []
    for first in range(0, len(spans), _AT_ONCE):
        some = spans[first : first + _AT_ONCE]
        unbroken = [with_offsets is not None and stop - start > 3 * piece for start, stop, _ in some]
        short = iter(
            locate([text[start:stop] for (start, stop, _), long in zip(some, unbroken, strict=True) if not long])
        )
        for (start, stop, context), long in zip(some, unbroken, strict=True):
            if with_offsets and long:
                columns = locate([text[:1]])[0].shape[1]
                found = np.concatenate(
                    [x[:, :columns].copy() for x in _overlapping(text[start:stop], with_offsets, piece)]
                )
            else:
                found = next(short)
            found[:, 1:] += start
            tokens.append(found[context:])
    return np.concatenate(tokens)


def _overlapping(text: str, encode: Encode, piece: int) -> Iterator[np.ndarray]:
    """The tokens of a text with no white space to cut at, such as Chinese or DNA, from windows that overlap.

    A window's tokens are unsure near both its ends. So the next window takes over where the two give the same tokens
    for a stretch. If no start for it does that, the window is doubled.
    """

    def window(start: int, stop: int) -> np.ndarray:
        found = encode([text[start:stop]])[0]
        found[:, 1:] += start
        return found

    def between(tokens: np.ndarray, start: int, stop: int) -> np.ndarray:
        return tokens[(start <= tokens[:, 1]) & (tokens[:, 1] < stop)]

    start, size, done = 0, max(piece, 6 * _CONTEXT), 0
    while (end := start + size) < len(text):
        tokens, handover = window(start, end), end - _CONTEXT
        sure, earlier = between(tokens, handover - _CONTEXT, handover), between(tokens, end - 3 * _CONTEXT, handover)
        # In text that repeats, the tokens depend on where it starts. A start at one of them mostly keeps them in step.
        starts = range(earlier[0, 1], earlier[0, 1] + _SHIFTS) if len(sure) else ()
        agreed = (
            at for at in starts if np.array_equal(between(window(at, end + _CONTEXT), sure[0, 1], handover), sure)
        )
        if (following := next(agreed, None)) is None:
            size *= 2
        else:
            yield between(tokens, done, handover)
            start, size, done = following, max(piece, 6 * _CONTEXT), handover
    yield between(window(start, len(text)), done, len(text) + 1)
