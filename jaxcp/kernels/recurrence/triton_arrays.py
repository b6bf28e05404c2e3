"""The arrays that the recurrence's GPU programs share, and how a thread block reaches them.

    q, k, v, out, u and their gradients     [row, token, group or head, feature]
    decays                                  [row, head, chunk, one of the six vectors below, token]
    scores, inverse and their gradients     [row, head or group, chunk, token, token]
    states, dstates                         [row, head, chunk, value, key], in the type of the inputs
    first, added                            [stretch, row, head, value, key], in float32
    kept                                    [stretch, row, head, key, key], or in Mamba-2 [stretch, row, head]

A stretch is a run of chunks that one block scans, or all the tokens of a rank. Tokens beyond a row's end read as 0,
which leaves the state as it is. The last axis of every grid is the row.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from jaxcp.kernels.gpu.language import LOG2_E

# What the decay leaves of the chunk's first state at a token, and of the token at the chunk's end; β; the two parts of
# the sum of log decays since the chunk or the document started; and how many documents have started in the chunk.
FROM_START, TO_END, BETA, COARSE, FINE, DOCUMENT, VECTORS = map(tl.constexpr, range(7))


@dataclass(frozen=True)
class Sizes:
    rows: int
    tokens: int
    groups: int
    heads: int
    key_dim: int
    value_dim: int
    key_tile: int  # `key_dim`, rounded up to the side of a tile
    chunk: int  # tokens
    chunks: int
    stretch: int  # chunks
    delta_rule: bool


@triton.jit
def row() -> tl.tensor:
    return tl.program_id(2).to(tl.int64)


@triton.jit
def of_chunk(
    x: tl.tensor, head: tl.tensor, chunk: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Where a chunk's `SIZE` numbers start, in a [row, head, chunk, …] array."""
    return x + ((row() * HEADS + head) * S.chunks + chunk) * SIZE


@triton.jit
def vector(decays: tl.tensor, head: tl.tensor, chunk: tl.tensor, WHICH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return of_chunk(decays, head, chunk, S.heads, VECTORS * S.chunk, S) + (WHICH * S.chunk + tl.arange(0, S.chunk))


@triton.jit
def fading(decays: tl.tensor, head: tl.tensor, chunk: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """What the decay leaves of the chunk's first state at its end."""
    return tl.load(of_chunk(decays, head, chunk, S.heads, VECTORS * S.chunk, S) + ((FROM_START + 1) * S.chunk - 1))


@triton.jit
def square(x: tl.tensor, head: tl.tensor, chunk: tl.tensor, HEADS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    i, j = indices(S)
    return of_chunk(x, head, chunk, HEADS, S.chunk * S.chunk, S) + (i * S.chunk + j)


@triton.jit
def token_tile(
    x: tl.tensor, chunk: tl.tensor, head: tl.tensor, features: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The addresses of a [token, feature] tile, and which of them exist."""
    tokens, first = tl.arange(0, S.chunk)[:, None], (row() * S.tokens + chunk * S.chunk) * (HEADS * DIM) + head * DIM
    exists = (chunk * S.chunk + tokens < S.tokens) & (features[None, :] < DIM)
    return x + first + (tokens * (HEADS * DIM) + features[None, :]), exists


@triton.jit
def load_keys(x: tl.tensor, chunk: tl.tensor, group: tl.tensor, features: tl.tensor, S: tl.constexpr) -> tl.tensor:
    at, exists = token_tile(x, chunk, group, features, S.groups, S.key_dim, S)
    return tl.load(at, exists, 0.0)


@triton.jit
def load_values(x: tl.tensor, chunk: tl.tensor, head: tl.tensor, features: tl.tensor, S: tl.constexpr) -> tl.tensor:
    at, exists = token_tile(x, chunk, head, features, S.heads, S.value_dim, S)
    return tl.load(at, exists, 0.0)


@triton.jit
def state_tile(x: tl.tensor, features: tl.tensor, keys: tl.tensor, HEIGHT: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The addresses of some of the [HEIGHT, key] matrix at `x`, and which of them exist."""
    exists = ((features >= 0) & (features < HEIGHT))[:, None] & (keys[None, :] < S.key_dim)
    return x + (features[:, None] * S.key_dim + keys[None, :]), exists


@triton.jit
def indices(S: tl.constexpr) -> tl.tuple:
    return tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]


@triton.jit
def sees(document: tl.tensor, S: tl.constexpr) -> tl.tensor:
    i, j = indices(S)
    return (j <= i) & (document[:, None] == document[None, :])


@triton.jit
def between(coarse: tl.tensor, fine: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """What the decay leaves of token j at token i. It is exactly 0 above the diagonal and between documents."""
    logs = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    return tl.where(visible, tl.exp2(logs * LOG2_E), 0.0)


@triton.jit
def load_between(decays: tl.tensor, head: tl.tensor, chunk: tl.tensor, S: tl.constexpr) -> tl.tensor:
    coarse, fine = tl.load(vector(decays, head, chunk, COARSE, S)), tl.load(vector(decays, head, chunk, FINE, S))
    return between(coarse, fine, sees(tl.load(vector(decays, head, chunk, DOCUMENT, S)), S))
