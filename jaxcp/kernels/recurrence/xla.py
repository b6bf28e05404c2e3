"""The recurrence in plain XLA, in chunks. `interface` has its definition.

Within a chunk this is a masked attention, and under the delta rule one triangular system for the chunk's u. Only S goes
from chunk to chunk. Chunks are taken a span at a time, and the backward pass keeps one state for each span.

Letters: n chunk, b row, g group of heads that share q and k, r head in it, i and j token, d key and e value feature.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from jaxcp.kernels.base import PROJECTION, contract, even_parts, pad_axis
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
        if steps.follows is not None:
            return _following(self._span, steps)
        if ranks is None:
            return _scan(_zero(steps), steps, self._span)[1]
        (batch, _, heads, values), dtype = steps.v.shape, steps.v.dtype
        kept, added, out, reach = self._from_zero(steps)
        state = _incoming(ranks, kept if kept.ndim > 3 else kept[..., None, None] * _identity(added), added)
        if steps.beta is None:
            more = contract("bigd,bgred->bigre", steps.q, state.astype(dtype)).reshape(out.shape) * reach[..., None]
        else:
            more = contract("bihd,bhed->bihe", reach, state.reshape(batch, heads, values, -1).astype(dtype))
        return (out.astype(jnp.float32) + more).astype(dtype)

    def last_states(self, steps: Steps) -> Float[Array, "batch heads value key"]:
        """After each of some rows that follow others."""
        states = _in_turn(self._span, steps)[0]
        return states.reshape(len(states), -1, *states.shape[3:])

    @property
    def _span(self) -> int:
        """A CPU wants a span's work to stay in its cache. A GPU wants few, large launches."""
        return 128 if self.platform == "cpu" else 2048

    def _from_zero(self, steps: Steps) -> tuple[Array, RecurrentState, Values, Array]:
        """What each row keeps of a state and adds to it, its outputs, and how the state would reach those."""
        zero, values = _zero(steps), steps.v.shape[3]
        if steps.beta is None:  # the state only fades
            reach = jnp.where(jnp.cumsum(steps.starts, 1)[..., None] == 0, jnp.exp(jnp.cumsum(steps.log_decay, 1)), 0)
            added, out = _scan(zero, steps, self._span)
            return reach[:, -1].reshape(zero.shape[:3]), added, out, reach
        # Extra value features, which start as the identity, record what becomes of a state.
        wider = steps._replace(v=pad_axis(steps.v, 3, values + zero.shape[4]))
        end, out = _scan(jnp.concatenate([zero, _identity(zero)], 3), wider, self._span)
        return end[..., values:, :], end[..., :values, :], out[..., :values], out[..., values:]


def _zero(steps: Steps) -> RecurrentState:
    (batch, _, groups, keys), (*_, heads, values) = steps.k.shape, steps.v.shape
    return jnp.zeros((batch, groups, heads // groups, values, keys))


def _identity(like: RecurrentState) -> Array:
    return jnp.broadcast_to(jnp.eye(like.shape[4]), (*like.shape[:3], like.shape[4], like.shape[4]))


def _in_turn(span: int, steps: Steps) -> tuple[RecurrentState, Values]:
    """Rows that follow others. One at a time, each has its true first state, and its work stays in a CPU's cache."""

    def one_row(last: RecurrentState, row: tuple[Array, Steps]) -> tuple[RecurrentState, Array]:
        number, steps = jax.tree.map(lambda x: x[None], row)
        end, out = _scan(_first(last, steps), steps._replace(follows=None), span)
        return jax.lax.dynamic_update_slice_in_dim(last, end, number[0], 0), out[0]

    found = jax.lax.scan(one_row, _zero(steps), (jnp.arange(len(steps.v)), steps))
    return checkpoint_name(found, PROJECTION)


def _first(last: RecurrentState, steps: Steps) -> RecurrentState:
    return last.at[steps.follows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _following(span: int, steps: Steps) -> Values:
    """Autodiff would copy the gradients of all rows' states for each row."""
    return _in_turn(span, steps)[1]


def _following_forward(span: int, steps: Steps) -> tuple[Values, tuple[RecurrentState, Steps]]:
    last, out = _in_turn(span, steps)
    return out, (last, steps)


def _following_backward(span: int, saved: tuple[RecurrentState, Steps], dout: Values) -> tuple[Steps]:
    last, steps = saved

    def one_row(dlast: RecurrentState, row: tuple[Array, Steps, Array]) -> tuple[RecurrentState, Any]:
        number, steps, dout = jax.tree.map(lambda x: x[None], row)
        _, back = jax.vjp(
            lambda state, x: _scan(state, Steps._make((*x, steps.starts, None)), span), _first(last, steps), steps[:5]
        )
        dfirst, dsteps = back((dlast[number], dout))
        dlast = dlast.at[steps.follows].add(dfirst, mode="drop", wrap_negative_indices=False)
        return dlast, jax.tree.map(lambda x: x[0], dsteps)

    dsteps = jax.lax.scan(one_row, jnp.zeros_like(last), (jnp.arange(len(last)), steps, dout), reverse=True)[1]
    return (Steps._make((*dsteps, None, None)),)


_following.defvjp(_following_forward, _following_backward)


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
