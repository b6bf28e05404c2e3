"""The recurrence's GPU programs that carry a state, as one thread block runs them. For a chunk that starts from S:

    u = inverse · rhs,  rhs = β (v − from_start · k Sᵀ)         Mamba-2 has u = v
    out = from_start · q Sᵀ + scores · u
    S ← from_start[-1] · S + (to_end · u)ᵀ k

A block carries `VALUE` features of one head's state, and holds tiles as [value, …]. Each product's result is then the
left operand of the next, which a GPU's matrix units take straight from registers.

A stretch turns S into `S @ kept + added`. Under the delta rule `kept` is found as more features of the state, after
the real ones: they start as the identity, and their values read as 0. `triton_arrays` has the shapes.
"""

import triton
import triton.language as tl

from jaxcp.kernels.gpu.language import dot
from jaxcp.kernels.recurrence.triton_arrays import BETA, FROM_START, TO_END, fading, of_chunk, row, state_tile, vector


@triton.jit
def scan(
    first: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, decays: tl.tensor, scores: tl.tensor,
    inverse: tl.tensor, out: tl.tensor, states: tl.tensor, u: tl.tensor, added: tl.tensor, kept: tl.tensor,
    S: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """Through one stretch. It writes those of the last five that it is given. `states` are those before each chunk."""
    head, feature, stretch = _own(S, VALUE)
    group, begin = head // (S.heads // S.groups), stretch * S.stretch
    ks, vs = _key_tiles(k, group, S), _value_tiles(v, head, S, VALUE)
    if S.delta_rule:
        inverses = _squares(inverse, head, S)
    if out is not None:
        qs, all_scores, outs = _key_tiles(q, group, S), _squares(scores, head, S), _value_tiles(out, head, S, VALUE)
    if states is not None:
        all_states = _state_tiles(states, head, S, VALUE)
    if u is not None:
        us = _value_tiles(u, head, S, VALUE)

    state, faded = _start(first, stretch, S, VALUE), tl.full([], 1.0, tl.float32)
    for chunk in range(begin, tl.minimum(begin + S.stretch, S.chunks)):
        at, fade = chunk * S.chunk, fading(decays, head, chunk, S)
        keys, written = ks.load([at, 0]), vs.load([at, feature]).T
        before, from_start = state.to(keys.dtype), _across(decays, head, chunk, FROM_START, S)
        if states is not None:
            all_states.store([chunk, feature, 0], before.reshape(1, VALUE, S.key_tile))
        if S.delta_rule:
            rhs = (written - dot(before, keys.T) * from_start) * _across(decays, head, chunk, BETA, S)
            written = dot(rhs, inverses.load([at, 0]).T)
        if u is not None:
            us.store([at, feature], written.to(keys.dtype).T)
        if out is not None:
            read = dot(written, all_scores.load([at, 0]).T, dot(before, qs.load([at, 0]).T) * from_start)
            outs.store([at, feature], read.to(keys.dtype).T)
        state = dot(written * _across(decays, head, chunk, TO_END, S), keys, state * fade)
        faded *= fade
    _finish(added, kept, stretch, state, faded, S, VALUE)


@triton.jit
def reverse_scan(
    first: tl.tensor, q: tl.tensor, k: tl.tensor, dout: tl.tensor, decays: tl.tensor, scores: tl.tensor,
    inverse: tl.tensor, dstates: tl.tensor, drhs: tl.tensor, added: tl.tensor, S: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """The state's gradient G, from a stretch's last chunk back to its first, where it is `first @ keptᵀ + added`.

    `dstates` has G after each chunk. In Mamba-2 `drhs` is the gradient of v.
    """
    head, feature, stretch = _own(S, VALUE)
    group, end = head // (S.heads // S.groups), tl.minimum((stretch + 1) * S.stretch, S.chunks)
    qs, ds = _key_tiles(q, group, S), _value_tiles(dout, head, S, VALUE)
    if S.delta_rule or drhs is not None:
        ks, all_scores = _key_tiles(k, group, S), _squares(scores, head, S)
    if S.delta_rule:
        inverses = _squares(inverse, head, S)
    if drhs is not None:
        all_dstates, all_drhs = _state_tiles(dstates, head, S, VALUE), _value_tiles(drhs, head, S, VALUE)

    dstate = _start(first, stretch, S, VALUE)
    for turn in range(end - stretch * S.stretch):
        chunk = end - 1 - turn
        at, fade = chunk * S.chunk, fading(decays, head, chunk, S)
        douts, from_start = ds.load([at, feature]).T, _across(decays, head, chunk, FROM_START, S)
        if S.delta_rule or drhs is not None:
            keys, after = ks.load([at, 0]), dstate.to(douts.dtype)
            if drhs is not None:
                all_dstates.store([chunk, feature, 0], after.reshape(1, VALUE, S.key_tile))
            dwritten = dot(after, keys.T) * _across(decays, head, chunk, TO_END, S)
            dwritten = dot(douts, all_scores.load([at, 0]), dwritten)
            if S.delta_rule:
                dwritten = dot(dwritten, inverses.load([at, 0]))
            if drhs is not None:
                all_drhs.store([at, feature], dwritten.to(douts.dtype).T)
        dstate = dot(douts * from_start, qs.load([at, 0]), dstate * fade)
        if S.delta_rule:
            dstate = dot(dwritten * -(_across(decays, head, chunk, BETA, S) * from_start), keys, dstate)
    _finish(added, None, stretch, dstate, None, S, VALUE)


@triton.jit
def chain(
    first: tl.tensor, each_kept: tl.tensor, each_added: tl.tensor, stops: tl.tensor, before: tl.tensor,
    added: tl.tensor, kept: tl.tensor, S: tl.constexpr, STRETCHES: tl.constexpr, REVERSE: tl.constexpr,
    VALUE: tl.constexpr, KEY: tl.constexpr,
) -> None:  # fmt: skip
    """Through whole stretches, in float32: all of them, or those on the way to the one that `stops` has for the row.

    It writes the state `before` each, or what they do together. In `REVERSE` it carries the state's gradient.
    """
    head, feature, _ = _own(S, VALUE)
    features, keys, turns = feature + tl.arange(0, VALUE), tl.arange(0, S.key_tile), STRETCHES
    if stops is not None:
        turns = STRETCHES - 1 - tl.load(stops + row()) if REVERSE else tl.load(stops + row())
    state, faded = _start(first, 0, S, VALUE), tl.full([], 1.0, tl.float32)
    for turn in range(turns):
        stretch = STRETCHES - 1 - turn if REVERSE else turn
        if before is not None:
            _store(before, stretch, head, features, state, S.value_dim, S)
        total = _load(each_added, stretch, head, features, keys, S.value_dim, S)
        if S.delta_rule:
            # All of `kept` at once would not fit the shared memory. Registers have no slices, so a sum picks them.
            parts, numbers = state.reshape(VALUE, S.key_tile // KEY, KEY), tl.arange(0, S.key_tile // KEY)
            for part in range(S.key_tile // KEY):
                some = part * KEY + tl.arange(0, KEY)
                if REVERSE:
                    matrix = _load(each_kept, stretch, head, keys, some, S.key_dim, S).T
                else:
                    matrix = _load(each_kept, stretch, head, some, keys, S.key_dim, S)
                total = dot(tl.sum(tl.where(numbers[None, :, None] == part, parts, 0.0), 1), matrix, total)
            state = total
        else:
            fade = tl.load(each_kept + _place(stretch, head, S))
            state, faded = state * fade + total, faded * fade
    _finish(added, kept, 0, state, faded, S, VALUE)


@triton.jit
def _own(S: tl.constexpr, VALUE: tl.constexpr) -> tl.tuple:
    """(head, first feature, stretch). Blocks that read the same q and k are neighbours, and share the cache."""
    parts = tl.num_programs(0) // S.heads
    return tl.program_id(0) // parts, tl.program_id(0) % parts * VALUE, tl.program_id(1)


@triton.jit
def _start(first: tl.tensor, stretch: tl.tensor, S: tl.constexpr, VALUE: tl.constexpr) -> tl.tensor:
    head, feature, _ = _own(S, VALUE)
    features, keys = feature + tl.arange(0, VALUE), tl.arange(0, S.key_tile)
    if first is None:
        return tl.where(features[:, None] - S.value_dim == keys[None, :], 1.0, 0.0)
    else:
        return _load(first, stretch, head, features, keys, S.value_dim, S)


@triton.jit
def _finish(
    added: tl.tensor, kept: tl.tensor, stretch: tl.tensor, state: tl.tensor, faded: tl.tensor, S: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:  # fmt: skip
    head, feature, _ = _own(S, VALUE)
    features = feature + tl.arange(0, VALUE)
    if added is not None:
        _store(added, stretch, head, features, state, S.value_dim, S)
    if kept is not None:
        if S.delta_rule:
            _store(kept, stretch, head, features - S.value_dim, state, S.key_dim, S)
        else:
            tl.store(kept + _place(stretch, head, S), faded, feature == 0)


@triton.jit
def _place(stretch: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (stretch * S.rows + row()) * S.heads + head


@triton.jit
def _load(
    x: tl.tensor, stretch: tl.tensor, head: tl.tensor, features: tl.tensor, keys: tl.tensor, HEIGHT: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    at, exists = state_tile(x + _place(stretch, head, S) * (HEIGHT * S.key_dim), features, keys, HEIGHT, S)
    return tl.load(at, exists, 0.0)


@triton.jit
def _store(
    x: tl.tensor, stretch: tl.tensor, head: tl.tensor, features: tl.tensor, state: tl.tensor, HEIGHT: tl.constexpr,
    S: tl.constexpr,
) -> None:  # fmt: skip
    matrix = x + _place(stretch, head, S) * (HEIGHT * S.key_dim)
    at, exists = state_tile(matrix, features, tl.arange(0, S.key_tile), HEIGHT, S)
    tl.store(at, state, exists)


@triton.jit
def _across(decays: tl.tensor, head: tl.tensor, chunk: tl.tensor, WHICH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return tl.load(vector(decays, head, chunk, WHICH, S))[None, :]


@triton.jit
def _key_tiles(x: tl.tensor, group: tl.tensor, S: tl.constexpr) -> tl.tensor_descriptor:
    base = x + (row() * S.tokens * S.groups + group) * S.key_dim
    return tl.make_tensor_descriptor(base, [S.tokens, S.key_dim], [S.groups * S.key_dim, 1], [S.chunk, S.key_tile])


@triton.jit
def _value_tiles(x: tl.tensor, head: tl.tensor, S: tl.constexpr, VALUE: tl.constexpr) -> tl.tensor_descriptor:
    base = x + (row() * S.tokens * S.heads + head) * S.value_dim
    return tl.make_tensor_descriptor(base, [S.tokens, S.value_dim], [S.heads * S.value_dim, 1], [S.chunk, VALUE])


@triton.jit
def _squares(x: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor_descriptor:
    base = of_chunk(x, head, 0, S.heads, S.chunk * S.chunk, S)
    return tl.make_tensor_descriptor(base, [S.chunks * S.chunk, S.chunk], [S.chunk, 1], [S.chunk, S.chunk])


@triton.jit
def _state_tiles(x: tl.tensor, head: tl.tensor, S: tl.constexpr, VALUE: tl.constexpr) -> tl.tensor_descriptor:
    SIZE: tl.constexpr = S.value_dim * S.key_dim
    base = of_chunk(x, head, 0, S.heads, SIZE, S)
    return tl.make_tensor_descriptor(
        base, [S.chunks, S.value_dim, S.key_dim], [SIZE, S.key_dim, 1], [1, VALUE, S.key_tile]
    )
