"""Tokenizing a long text in pieces. Whole, it would take a tokenizer over 100 bytes of memory for each character."""

import itertools
import re
from collections.abc import Callable

import numpy as np

PIECE = 2**16  # characters
_CONTEXT = 512  # how far from a cut the tokens are checked
_AT_ONCE = 16
_WORD_END = re.compile(r"(?<=\S)\s")


def encode_in_pieces(text: str, locate: Callable[[list[str]], list[np.ndarray]], piece: int = PIECE) -> np.ndarray:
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
        for found, (start, _, context) in zip(locate([text[start:stop] for start, stop, _ in some]), some, strict=True):
            found[:, 1:] += start
            tokens.append(found[context:])
    return np.concatenate(tokens)
