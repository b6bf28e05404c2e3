"""The recurrence's GPU programs that take all chunks at once, as one thread block runs them.

    forward     `masked_scores`, `triangular_inverse`                       what `triton_scans` needs of each chunk
    backward    `score_gradients`, `key_gradients`, `decay_gradients`       from what those scans have written

Every result has one owner, so there are no atomics and results repeat exactly. A block has only a few tiles to move,
too few to pay for tensor descriptors. `triton_arrays` has the shapes.
"""

import triton
import triton.language as tl

from jaxcp.kernels.gpu.language import dot
from jaxcp.kernels.recurrence.triton_arrays import (
    BETA,
    COARSE,
    DOCUMENT,
    FINE,
    FROM_START,
    TO_END,
    between,
    fading,
    indices,
    load_between,
    load_keys,
    load_values,
    of_chunk,
    row,
    sees,
    square,
    state_tile,
    token_tile,
    vector,
)

_TWO_PIECES = tl.constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x3")


@triton.jit
def masked_scores(
    q: tl.tensor, k: tl.tensor, log_decay: tl.tensor, beta: tl.tensor, starts: tl.tensor, decays: tl.tensor,
    scores: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """`decays`, and `scores = q kᵀ ⊙ between`, for one group, whose heads share the product."""
    chunk, group = _chunk_and(S.groups)
    products, (tokens, exists) = _products(q, k, chunk, group, S), _tokens(chunk, S)
    document = tl.cumsum(tl.load(starts + tokens, exists, 0), 0)
    visible, last = sees(document, S), tl.arange(0, S.chunk) == S.chunk - 1
    in_last_document = document == tl.max(document)
    for number in range(S.heads // S.groups):
        head = group * (S.heads // S.groups) + number
        logs = tl.load(log_decay + tokens * S.heads + head, exists, 0.0)
        # Sixteenths add exactly. Plain sums would be rounded by where the chunk starts, and so by the mesh.
        sixteenths = tl.floor(logs * 16 + 0.5) * 0.0625
        coarse = tl.sum(tl.where(visible, sixteenths[None, :], 0.0), 1)
        fine = tl.sum(tl.where(visible, (logs - sixteenths)[None, :], 0.0), 1)
        remaining = (tl.sum(tl.where(last, coarse, 0.0)) - coarse) + (tl.sum(tl.where(last, fine, 0.0)) - fine)
        tl.store(vector(decays, head, chunk, FROM_START, S), tl.where(document == 0, tl.exp(coarse + fine), 0.0))
        tl.store(vector(decays, head, chunk, TO_END, S), tl.where(in_last_document, tl.exp(remaining), 0.0))
        tl.store(vector(decays, head, chunk, COARSE, S), coarse)
        tl.store(vector(decays, head, chunk, FINE, S), fine)
        tl.store(vector(decays, head, chunk, DOCUMENT, S), document.to(tl.float32))
        if S.delta_rule:
            tl.store(vector(decays, head, chunk, BETA, S), tl.load(beta + tokens * S.heads + head, exists, 0.0))
        tl.store(square(scores, head, chunk, S.heads, S), products * between(coarse, fine, visible))


@triton.jit
def triangular_inverse(k: tl.tensor, decays: tl.tensor, inverse: tl.tensor, S: tl.constexpr) -> None:
    """`(I + β · k kᵀ ⊙ between, below the diagonal)⁻¹` for one head.

    The inverses of blocks on the diagonal give those of blocks twice as large.
    """
    (chunk, head), (i, j) = _chunk_and(S.heads), indices(S)
    keys = load_keys(k, chunk, head // (S.heads // S.groups), tl.arange(0, S.key_tile), S)
    beta = tl.load(vector(decays, head, chunk, BETA, S))
    overlap = tl.where(j < i, dot(keys, keys.T) * load_between(decays, head, chunk, S) * beta[:, None], 0.0)
    blocks = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -overlap, 0.0))
    for level in tl.static_range(1, S.chunk.bit_length() - 1):
        corners = tl.where((i ^ j) >> level == 1, overlap, 0.0)
        blocks -= _finer_dot(_finer_dot(blocks, corners, keys.dtype), blocks, keys.dtype)
    tl.store(square(inverse, head, chunk, S.heads, S), blocks)


@triton.jit
def score_gradients(
    q: tl.tensor, k: tl.tensor, u: tl.tensor, dout: tl.tensor, v: tl.tensor, decays: tl.tensor, dproducts: tl.tensor,
    dvectors: tl.tensor, S: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of q kᵀ, summed over a group's heads, and what `between` adds to that of the log decays' sums.

    With `v` it does the same for the delta rule's k kᵀ, and adds to β's gradient: `q` is then k, and `dout` is `drhs`.
    """
    (chunk, group), (i, j) = _chunk_and(S.groups), indices(S)
    products, total = _products(q, k, chunk, group, S), tl.zeros([S.chunk, S.chunk], tl.float32)
    for number in range(S.heads // S.groups):
        head = group * (S.heads // S.groups) + number
        pairs, direct = tl.zeros([S.chunk, S.chunk], tl.float32), tl.zeros([S.chunk], tl.float32)
        for feature in range(0, S.value_dim, VALUE):
            features = feature + tl.arange(0, VALUE)
            douts = load_values(dout, chunk, head, features, S)
            pairs = dot(douts, load_values(u, chunk, head, features, S).T, pairs)
            if v is not None:
                direct += tl.sum(douts.to(tl.float32) * load_values(v, chunk, head, features, S).to(tl.float32), 1)
        pairs *= load_between(decays, head, chunk, S)
        at = _dvector(dvectors, head, chunk, 0, 1, S)
        if v is not None:
            pairs = tl.where(j < i, -pairs, 0.0)
            tl.store(at + S.chunk, direct + tl.sum(pairs * products, 1))
            pairs *= tl.load(vector(decays, head, chunk, BETA, S))[:, None]
        # The diagonal would cancel, and under a fast decay its rounding would be larger than all the rest.
        dlogs = tl.where(j < i, pairs * products, 0.0)
        tl.store(at, tl.sum(dlogs, 1) - tl.sum(dlogs, 0))
        total += pairs
    tl.store(square(dproducts, group, chunk, S.groups, S), total)


@triton.jit
def key_gradients(
    q: tl.tensor, k: tl.tensor, u: tl.tensor, dout: tl.tensor, drhs: tl.tensor, states: tl.tensor, dstates: tl.tensor,
    decays: tl.tensor, dproducts: tl.tensor, doverlap: tl.tensor, dq: tl.tensor, dk: tl.tensor, dvectors: tl.tensor,
    S: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """Some key features of one group: dq, dk, and what the states add to the gradients of the sums and of β."""
    KEY_PARTS: tl.constexpr = (S.key_dim + KEY - 1) // KEY
    PARTS: tl.constexpr = (S.value_dim + VALUE - 1) // VALUE
    chunk, block = _chunk_and(S.groups * KEY_PARTS)
    group, key_part = block // KEY_PARTS, block % KEY_PARTS
    own, last = key_part * KEY + tl.arange(0, KEY), tl.arange(0, S.chunk) == S.chunk - 1
    queries, keys = load_keys(q, chunk, group, own, S), load_keys(k, chunk, group, own, S)
    dscores = tl.load(square(dproducts, group, chunk, S.groups, S))
    dqueries, dkeys = dot(dscores, keys), dot(dscores.T, queries)
    if S.delta_rule:
        dpairs = tl.load(square(doverlap, group, chunk, S.groups, S))
        dkeys = dot(dpairs, keys, dot(dpairs.T, keys, dkeys))

    for turn in range(S.heads // S.groups * PARTS):
        head, part = group * (S.heads // S.groups) + turn // PARTS, turn % PARTS
        features = part * VALUE + tl.arange(0, VALUE)
        state, dstate = _state(states, head, chunk, features, own, S), _state(dstates, head, chunk, features, own, S)
        at = _dvector(dvectors, head, chunk, key_part * PARTS + part, KEY_PARTS * PARTS, S)
        dkept = tl.sum(state.to(tl.float32) * dstate.to(tl.float32)) * fading(decays, head, chunk, S)
        from_start = tl.load(vector(decays, head, chunk, FROM_START, S))[:, None]
        read = dot(load_values(dout, chunk, head, features, S), state) * from_start
        dqueries += read
        dsums = tl.sum(read * queries, 1)
        written = dot(load_values(u, chunk, head, features, S), dstate)
        written *= tl.load(vector(decays, head, chunk, TO_END, S))[:, None]
        dkeys += written
        dto_end = tl.sum(written * keys, 1)
        if S.delta_rule:
            beta = tl.load(vector(decays, head, chunk, BETA, S))
            looked_up = dot(load_values(drhs, chunk, head, features, S), state) * from_start
            dkeys -= looked_up * beta[:, None]
            dbeta = -tl.sum(looked_up * keys, 1)
            dsums += dbeta * beta
            tl.store(at + S.chunk, dbeta)
        tl.store(at, dsums - dto_end + tl.where(last, dkept + tl.sum(dto_end), 0.0))
    _store_keys(dq, chunk, group, own, dqueries, S)
    _store_keys(dk, chunk, group, own, dkeys, S)


@triton.jit
def decay_gradients(
    decays: tl.tensor, of_scores: tl.tensor, of_overlap: tl.tensor, of_states: tl.tensor, dlog_decay: tl.tensor,
    dbeta: tl.tensor, S: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the other programs' `dvectors`, for one head. A log decay is in the sums of all tokens that see it."""
    chunk, head = _chunk_and(S.heads)
    tokens, exists = _tokens(chunk, S)
    dsums = tl.load(_dvector(of_scores, head, chunk, 0, 1, S))
    for term in tl.static_range(TERMS):
        dsums += tl.load(_dvector(of_states, head, chunk, term, TERMS, S))
    if S.delta_rule:
        at = _dvector(of_overlap, head, chunk, 0, 1, S)
        dsums, dbetas = dsums + tl.load(at), tl.load(at + S.chunk)
        for term in tl.static_range(TERMS):
            dbetas += tl.load(_dvector(of_states, head, chunk, term, TERMS, S) + S.chunk)
        tl.store(dbeta + tokens * S.heads + head, dbetas, exists)
    visible = sees(tl.load(vector(decays, head, chunk, DOCUMENT, S)), S)
    tl.store(dlog_decay + tokens * S.heads + head, tl.sum(tl.where(visible, dsums[:, None], 0.0), 0), exists)


@triton.jit
def _chunk_and(COUNT: tl.constexpr) -> tl.tuple:
    """Blocks that read the same tokens are neighbours, and share the cache."""
    return tl.program_id(0) // COUNT, tl.program_id(0) % COUNT


@triton.jit
def _tokens(chunk: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The chunk's tokens, counted through all rows, and which of them exist."""
    tokens = chunk * S.chunk + tl.arange(0, S.chunk)
    return row() * S.tokens + tokens, tokens < S.tokens


@triton.jit
def _products(q: tl.tensor, k: tl.tensor, chunk: tl.tensor, group: tl.tensor, S: tl.constexpr) -> tl.tensor:
    features = tl.arange(0, S.key_tile)
    return dot(load_keys(q, chunk, group, features, S), load_keys(k, chunk, group, features, S).T)


@triton.jit
def _finer_dot(a: tl.tensor, b: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    """Of float32 tiles. Two bfloat16 pieces of each are enough for what is then rounded to 16 bits."""
    return dot(a, b) if RESULT.is_fp32() else tl.dot(a, b, input_precision=_TWO_PIECES)


@triton.jit
def _dvector(
    x: tl.tensor, head: tl.tensor, chunk: tl.tensor, term: tl.tensor, TERMS: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """In a [row, head, chunk, term, 1 or 2, token] array: a term of the sums' gradient, which one of β's may follow."""
    SIZE: tl.constexpr = (1 + S.delta_rule) * S.chunk
    return of_chunk(x, head, chunk, S.heads, TERMS * SIZE, S) + (term * SIZE + tl.arange(0, S.chunk))


@triton.jit
def _state(
    x: tl.tensor, head: tl.tensor, chunk: tl.tensor, features: tl.tensor, keys: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    matrix = of_chunk(x, head, chunk, S.heads, S.value_dim * S.key_dim, S)
    at, exists = state_tile(matrix, features, keys, S.value_dim, S)
    return tl.load(at, exists, 0.0)


@triton.jit
def _store_keys(
    x: tl.tensor, chunk: tl.tensor, group: tl.tensor, features: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> None:
    at, exists = token_tile(x, chunk, group, features, S.groups, S.key_dim, S)
    tl.store(at, tile, exists)
