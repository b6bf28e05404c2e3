"""Tokenizing a long text in pieces. Whole, it would take a tokenizer over 100 bytes of memory for each character."""

import itertools
import re
from collections.abc import Callable

import numpy as np

PIECE = 2**16  # characters
_CONTEXT = 512  # how far from a cut the tokens are checked
_AT_ONCE = 16
_WORD_END = re.compile(r"(?<=\S)\s")


def encode_in_pieces(text: str, encode: Callable[[list[str]], list[list[int]]], piece: int = PIECE) -> np.ndarray:
    """The tokens of `encode([text])`, which must add no special ones.

    The text is cut only where the tokenizer itself ends a token, whatever follows. Each piece is encoded behind some of
    the text before it, whose tokens are then dropped, since many tokenizers treat the start of a text differently.
    """
    cuts = [(0, 0)]  # (where, how many tokens its context has)
    for near in range(piece, len(text), piece):
        for match in itertools.islice(_WORD_END.finditer(text, near, near + piece), 8):
            at, before = match.start(), max(match.start() - _CONTEXT, 0)
            left, both = encode([text[before:at], text[before : at + _CONTEXT]])
            if both[: len(left)] == left:
                cuts.append((at, len(left)))
                break
    spans, tokens = list(itertools.pairwise([*cuts, (len(text), 0)])), []
    for first in range(0, len(spans), _AT_ONCE):
        some = spans[first : first + _AT_ONCE]
        encoded = encode([text[max(start - _CONTEXT, 0) : stop] for (start, _), (stop, _) in some])
        tokens += [np.array(ids[context:], np.int32) for ids, ((_, context), _) in zip(encoded, some, strict=True)]
    return np.concatenate(tokens)
