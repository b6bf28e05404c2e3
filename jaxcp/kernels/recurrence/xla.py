"""The recurrence in plain XLA, in chunks. `interface` has its definition.

Within a chunk this is a masked attention, and under the delta rule one triangular system for the chunk's u. Only S goes
from chunk to chunk. Chunks are taken a span at a time, and the backward pass keeps one state for each span.

Letters: n chunk, b row, g group of heads that share q and k, r head in it, i and j token, d key and e value feature.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from jaxcp.kernels.base import PROJECTION, contract, even_parts, pad_axis
from jaxcp.kernels.recurrence.following import first_states
from jaxcp.kernels.recurrence.interface import Ranks, RecurrentState, Steps, Values

_CHUNK = 64


@dataclass(frozen=True)
class XlaRecurrence:
    name: ClassVar[str] = "xla"
    platform: str = "cpu"

    def run(self, steps: Steps, ranks: Ranks | None = None) -> Values:
        """With `ranks` or `steps.follows`, these tokens go on from a state that is not known yet.

        All is linear in that state. So they start from 0, and what the state adds to each output is put in later.
        """
        # A CPU wants a span's work to stay in its cache. A GPU wants few, large launches.
        span = 128 if self.platform == "cpu" else 2048
        (batch, _, groups, keys), (*_, heads, values), dtype = steps.k.shape, steps.v.shape, steps.v.dtype
        zero = jnp.zeros((batch, groups, heads // groups, values, keys))
        follows, steps = steps.follows, steps._replace(follows=None)
        if ranks is None and follows is None:
            return _scan(zero, steps, span)[1]
        identity = jnp.broadcast_to(jnp.eye(keys), (*zero.shape[:3], keys, keys))

        def incoming(kept: Array, added: RecurrentState) -> RecurrentState:
            if ranks is not None:
                return _incoming(ranks, kept if kept.ndim > 3 else kept[..., None, None] * identity, added)
            assert follows is not None
            by_head = (x.reshape(batch, heads, *x.shape[3:]) for x in (kept, added))
            return first_states(follows, *by_head).reshape(added.shape)

        if steps.beta is None:  # the state only fades
            added, out = _scan(zero, steps, span)
            reach = jnp.where(jnp.cumsum(steps.starts, 1)[..., None] == 0, jnp.exp(jnp.cumsum(steps.log_decay, 1)), 0)
            state = incoming(reach[:, -1].reshape(batch, groups, -1), added)
            more = contract("bigd,bgred->bigre", steps.q, state.astype(dtype)).reshape(out.shape) * reach[..., None]
        else:  # extra value features, which start as the identity, record what becomes of a state
            wider = steps._replace(v=pad_axis(steps.v, 3, values + keys))
            end, out = _scan(jnp.concatenate([zero, identity], 3), wider, span)
            state = incoming(end[..., values:, :], end[..., :values, :]).reshape(batch, heads, values, keys)
            out, more = out[..., :values], contract("bihd,bhed->bihe", out[..., values:], state.astype(dtype))
        return (out.astype(jnp.float32) + more).astype(dtype)


def _incoming(ranks: Ranks, kept: Float[Array, "b g r d d"], added: RecurrentState) -> RecurrentState:
    def through(state: RecurrentState, shard: tuple[Array, ...]) -> tuple[RecurrentState, None]:
        earlier, kept, added = shard
        return jnp.where(earlier, contract("bgred,bgrdf->bgref", state, kept) + added, state), None

    shards = ranks.gather(kept), ranks.gather(added)
    earlier = jnp.arange(len(shards[0]))[:, None] < ranks.own(len(added))[None]
    return jax.lax.scan(through, jnp.zeros_like(added), (earlier[..., None, None, None, None], *shards))[0]


def _scan(state: RecurrentState, steps: Steps, span: int) -> tuple[RecurrentState, Values]:
    """The zeros that fill the last span leave the state as it is."""
    batch, tokens = steps.starts.shape
    spans, chunks = even_parts(-(-tokens // _CHUNK), span // _CHUNK)

    def cut(x: Array) -> Array:
        padded = pad_axis(x, 1, spans * chunks * _CHUNK)
        return jnp.moveaxis(padded.reshape(batch, spans, chunks, _CHUNK, *x.shape[2:]), 0, 2)

    def one_span(state: RecurrentState, steps: Steps) -> tuple[RecurrentState, Array]:
        return jax.checkpoint(_span, prevent_cse=False)(checkpoint_name(state, PROJECTION), steps)

    state, out = jax.lax.scan(one_span, state, jax.tree.map(cut, steps))
    out = jnp.moveaxis(out, 2, 0).reshape(batch, -1, *steps.v.shape[2:])[:, :tokens]
    return checkpoint_name(state, PROJECTION), checkpoint_name(out, PROJECTION)


def _span(state: RecurrentState, steps: Steps) -> tuple[RecurrentState, Array]:
    """Each array of `steps` is [chunk, batch, token, …]."""
    groups, dtype = steps.k.shape[3], steps.v.dtype

    def by_head(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(*x.shape[:3], groups, -1, *x.shape[4:]), 2, -1)

    q, k, v = steps.q.swapaxes(2, 3), steps.k.swapaxes(2, 3), by_head(steps.v)
    between, from_start, to_end = _decays(by_head(steps.log_decay), steps.starts)
    solver = None if steps.beta is None else _solver(k, between, by_head(steps.beta)).astype(dtype)

    def one_chunk(state: RecurrentState, chunk: tuple[Any, ...]) -> tuple[RecurrentState, Any]:
        k, u, from_start, to_end, solver = chunk
        before = state.astype(dtype)
        if solver is not None:
            news = u.astype(jnp.float32) - contract("bgred,bgjd->bgrej", before, k) * from_start
            u = contract("bgrej,bgrij->bgrei", news.astype(dtype), solver).astype(dtype)
        added = contract("bgrej,bgjd->bgred", (u.astype(jnp.float32) * to_end).astype(dtype), k)
        return state * from_start[..., -1:] + added, (before, u)

    state, (before, u) = jax.lax.scan(one_chunk, state, (k, v, from_start, to_end, solver))
    weights = (contract("nbgid,nbgjd->nbgij", q, k)[:, :, :, None] * between).astype(dtype)
    out = contract("nbgred,nbgid->nbgrei", before, q) * from_start + contract("nbgrej,nbgrij->nbgrei", u, weights)
    return state, jnp.moveaxis(out.astype(dtype), -1, 2).reshape(steps.v.shape)


def _decays(log_decay: Float[Array, "n b g r i"], starts: Bool[Array, "n b i"]) -> tuple[Array, Array, Array]:
    """What is left of token j at token i, of the chunk's first state at i, and of j at the chunk's end.

    Across the start of a document it is exactly 0. The last two are [n, b, g, r, 1, token].
    """
    document = jnp.cumsum(starts, -1)
    sees = jnp.tril(document[..., :, None] == document[..., None, :])
    # Differences of long sums would be rounded by where the chunk starts, and so by the mesh. Sixteenths add exactly.
    coarse = jax.lax.stop_gradient(jnp.round(log_decay * 16) / 16)
    sums = contract("pnbgrj,nbij->pnbgri", jnp.stack([coarse, log_decay - coarse]), sees.astype(jnp.float32))
    coarse, fine = sums[..., None, :]
    sees, first = sees[:, :, None, None], (document == 0)[:, :, None, None, None]
    between = jnp.exp(jnp.where(sees, (coarse.mT - coarse) + (fine.mT - fine), -jnp.inf))
    from_start = jnp.exp(jnp.where(first, coarse + fine, -jnp.inf))
    return between, from_start, between[..., -1:, :]


def _solver(k: Array, between: Array, beta: Float[Array, "n b g r i"]) -> Float[Array, "n b g r i j"]:
    """Turns `v − S k`, for the state before the chunk, into u: each token also corrects for those before it."""
    overlap = contract("nbgid,nbgjd->nbgij", k, k)[:, :, :, None] * between * beta[..., None]
    return _invert(overlap) * beta[..., None, :]


@jax.custom_jvp
def _invert(lower: Array) -> Array:
    """The inverse of the identity plus what lies below the diagonal.

    Not by `triangular_solve`: on a CPU it waits for the thread pool that it runs in, and emulated devices deadlock.
    """
    return _by_halves(lower)


def _by_halves(lower: Array) -> Array:
    if (half := lower.shape[-1] // 2) == 0:
        return jnp.ones_like(lower)
    first, second = _by_halves(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -_product(_product(second, lower[..., half:, :half]), first)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


def _product(a: Array, b: Array) -> Array:
    return contract("...ij,...jk->...ik", a, b)


@_invert.defjvp
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _invert(*primals)
    return inverse, -_product(_product(inverse, jnp.tril(tangents[0], -1)), inverse)
