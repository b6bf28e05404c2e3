"""Mamba-2 and Gated DeltaNet on a GPU: the passes that run the programs of `triton_chunks` and `triton_scans`.

    forward     scores and inverses → scan, which writes the output and no states
    backward    scan, which writes each chunk's state → reverse scan → the gradients of all chunks at once

Where a row is cut, among ranks or into stretches, each direction starts with one more scan, which writes only what a
stretch does to a state. Chaining those gives the state that each stretch starts from. The rest then runs from the true
state, as on one device. Rows that follow others, as the blocks of a tree do, are chained in the same way.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxcp.errors import UserError
from jaxcp.kernels.base import ATTENTION, PROJECTION, aligned
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.recurrence.following import first_states
from jaxcp.kernels.recurrence.interface import Ranks, Steps, Values
from jaxcp.kernels.recurrence.triton_launches import Launches

MOST_KEY_FEATURES = 256


@dataclass(frozen=True)
class TritonRecurrence:
    name: ClassVar[str] = "triton"
    launch: Launcher

    def unsupported_reason(self, key_dim: int) -> str | None:
        """Why it can't take keys of this size, in words that follow "the kernel". Values may have any size."""
        if key_dim > MOST_KEY_FEATURES:
            return f"takes keys of up to {MOST_KEY_FEATURES} features, and these have {key_dim}"
        return None

    def run(self, steps: Steps, ranks: Ranks | None = None) -> Values:
        if reason := self.unsupported_reason(steps.k.shape[3]):
            raise UserError(f"The triton recurrence kernel {reason}.")
        q, k, v = map(aligned, steps[:3])
        log_decay, beta = jax.tree.map(lambda x: x.astype(jnp.float32), steps[3:5])
        padded = Steps(q, k, v, log_decay, beta, steps.starts.astype(jnp.int32), steps.follows)
        out = _recur(Launches.of(self.launch, padded, ranks is not None or steps.follows is not None), ranks, padded)
        return out[..., : steps.v.shape[3]]


class _Chunks(NamedTuple):
    """What the scans need of each chunk besides q, k and v. None of it depends on a state."""

    decays: Array
    scores: Array
    inverse: Array | None


class _Cuts(NamedTuple):
    """What the backward pass needs to cross the cuts in a row."""

    first: Array | None = None  # the state that each stretch starts from
    kept: Array | None = None  # by each stretch
    kept_by_rank: Array | None = None  # by all of this rank's stretches together


_Saved = tuple[Steps, _Chunks, _Cuts]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _recur(launches: Launches, ranks: Ranks | None, steps: Steps) -> Values:
    return _forward(launches, ranks, steps)[0]


def _forward(launches: Launches, ranks: Ranks | None, steps: Steps) -> tuple[Values, _Saved]:
    q, k, v, log_decay, beta, starts, follows = steps
    decays, scores = launches.on_chunks(
        "masked_scores", "decays scores", q=q, k=k, log_decay=log_decay, beta=beta, starts=starts
    )
    inverse = None if beta is None else launches.on_chunks("triangular_inverse", "inverse", k=k, decays=decays)[0]
    scan, cuts = partial(launches.scan, "scan", k=k, v=v, decays=decays, inverse=inverse), _Cuts()
    if ranks is not None or follows is not None or launches.stretches > 1:
        # They are small, and keeping them spares gradient checkpointing a scan and an exchange.
        cuts = checkpoint_name(_first_states(launches, ranks, follows, *scan("added kept")), ATTENTION)
    (out,) = scan("out", first=cuts.first, q=q, scores=scores)
    return checkpoint_name(out, PROJECTION), (steps, _Chunks(decays, scores, inverse), cuts)


def _backward(launches: Launches, ranks: Ranks | None, saved: _Saved, dout: Values) -> tuple[Steps]:
    steps, chunks, cuts = saved
    given: dict[str, Array | None] = {"q": steps.q, "k": steps.k, "dout": dout, **chunks._asdict()}
    reverse, dlast = partial(launches.scan, "reverse_scan", **given), None
    if cuts.kept is not None:
        (added,) = reverse("added")
        dlast = _first_states(launches, ranks, steps.follows, added, cuts.kept, cuts.kept_by_rank, reverse=True).first
    dstates, drhs = reverse("dstates drhs", first=dlast)
    scan = partial(launches.scan, "scan", first=cuts.first, k=steps.k, v=steps.v, decays=chunks.decays)
    states, u = (*scan("states"), steps.v) if steps.beta is None else scan("states u", inverse=chunks.inverse)
    return (_gradients(launches, steps, chunks.decays, dout, u, drhs, states, dstates),)


_recur.defvjp(_forward, _backward)


def _first_states(
    launches: Launches, ranks: Ranks | None, follows: Array | None, added: Array, kept: Array,
    kept_by_rank: Array | None = None, *, reverse: bool = False,
) -> _Cuts:  # fmt: skip
    """From what each of this rank's stretches does to a state, or in reverse to its gradient.

    A rank joins its stretches before it sends them, so that the traffic doesn't grow with their number.
    """
    chain, first, several = partial(launches.chain, reverse=reverse), None, launches.stretches > 1
    if ranks is not None or follows is not None:
        added_by_rank = added
        if several and reverse:
            (added_by_rank,) = chain("added", kept, added)
        elif several:
            added_by_rank, kept_by_rank = chain("added kept", kept, added)
        own = (kept if kept_by_rank is None else kept_by_rank)[0], added_by_rank[0]
        if ranks is not None:
            (first,) = chain("added", *map(ranks.gather, own), stops=ranks.own(launches.sizes.rows))
        elif follows is not None:  # the first states are linear in what is added, and gradients go back the same way
            firsts, backward = jax.vjp(partial(first_states, follows, own[0]), own[1])
            first = (backward(own[1])[0] if reverse else firsts)[None]
    if several:
        (first,) = chain("before", kept, added, first=first)
    return _Cuts(first, kept, kept_by_rank)


def _gradients(
    launches: Launches, steps: Steps, decays: Array, dout: Array, u: Array, drhs: Array, states: Array, dstates: Array
) -> Steps:
    """`drhs` is the gradient of `β (v − S k)`, for the state before the chunk, or in Mamba-2 that of v."""
    q, k, v, _, beta, *_ = steps
    launch, doverlap, of_overlap = partial(launches.on_chunks, decays=decays), None, None
    dproducts, of_scores = launch("score_gradients", "dproducts dvectors", q=q, k=k, u=u, dout=dout)
    if beta is not None:
        doverlap, of_overlap = launch("score_gradients", "dproducts dvectors", q=k, k=k, u=u, dout=drhs, v=v)
    dq, dk, of_states = launch(
        "key_gradients", "dq dk dvectors", q=q, k=k, u=u, dout=dout, drhs=drhs, states=states, dstates=dstates,
        dproducts=dproducts, doverlap=doverlap,
    )  # fmt: skip
    add_up = partial(launch, "decay_gradients", of_scores=of_scores, of_overlap=of_overlap, of_states=of_states)
    if beta is None:
        return Steps(dq, dk, drhs, add_up("dlog_decay")[0], None, None)  # type: ignore[arg-type]
    dlog_decay, dbeta = add_up("dlog_decay dbeta")
    dv = (drhs.astype(jnp.float32) * beta[..., None]).astype(drhs.dtype)
    return Steps(dq, dk, dv, dlog_decay, dbeta, None)  # type: ignore[arg-type]
