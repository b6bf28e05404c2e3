"""Recurrent layers under `cp`. They take contiguous shards: rank 0 has the first tokens, rank 1 the next, and so on.

    each rank runs its shard from a state of 0        all at once: nobody waits
    all-gather what each shard does to a state        one small matrix pair for each head
    each rank works out the state that it starts from, and then its true outputs

The short convolution gets the last few tokens of the shards before it in the same way. For trees, see `branches`.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.cp.branches import Branches, across_forks, last_states, recur_on_trees
from jaxcp.cp.context import CPContext
from jaxcp.cp.ulysses import share_heads
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.base import pad_axis, pad_to_multiple
from jaxcp.kernels.recurrence.interface import RecurrenceKernel, Steps, Values
from jaxcp.kernels.recurrence.xla import XlaRecurrence
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import BY_HEAD, BY_TOKEN, partition_spec, per_device, shard_count

Channels = Float[Array, "batch seq channels"]
_WHOLE_ROWS = partition_spec("batch")
_STEPS = Steps(*[BY_HEAD] * 5, BY_TOKEN)  # type: ignore[call-arg, arg-type]


def recur(cp: CPContext, kernel: RecurrenceKernel, steps: Steps, branches: Branches | None = None) -> Values:
    def local(steps: Steps, branches: Branches | None) -> Values:
        if branches is not None:
            return recur_on_trees(cp.axis, kernel, steps, branches)
        return kernel.run(steps, _Ranks(cp.axis) if cp.layout.ranks > 1 else None)

    on_mesh = per_device(cp.mesh, local, (_STEPS, _WHOLE_ROWS), BY_HEAD)
    return on_mesh(_with_even_heads(cp, steps, branches is not None), branches)[:, :, : steps.v.shape[2]]


def states_before(cp: CPContext, steps: Steps, prompts: Ranges) -> Float[Array, "batch prompts heads value key"]:
    """The state after each of these ranges, which begin documents. Only the XLA kernel gives states."""
    local = partial(last_states, cp.axis, XlaRecurrence(any_device(cp.mesh).platform))
    on_mesh = per_device(cp.mesh, local, (_STEPS, _WHOLE_ROWS), partition_spec("batch", None, "heads"))
    return on_mesh(_with_even_heads(cp, steps, True), prompts)[:, :, : steps.v.shape[2]]


def _with_even_heads(cp: CPContext, steps: Steps, over_cp: bool) -> Steps:
    """Where the ranks that share the heads don't divide the groups, those are repeated, and empty heads are added."""
    ranks = shard_count(cp.mesh, "heads") * (cp.layout.ranks if over_cp else 1)
    copies, padded, groups = share_heads(steps.v.shape[2], steps.k.shape[2], ranks)
    q, k = (pad_axis(jnp.repeat(x, copies, axis=2), 2, groups) for x in steps[:2])
    v, log_decay, beta = jax.tree.map(lambda x: pad_axis(x, 2, padded), steps[2:5])
    return Steps(q, k, v, log_decay, beta, steps.starts)


@dataclass(frozen=True)
class _Ranks:
    axis: str

    def gather(self, x: Array) -> Array:
        return jax.lax.all_gather(x, self.axis)

    def own(self, batch: int) -> Int[Array, " batch"]:
        return jnp.full(batch, jax.lax.axis_index(self.axis))


def convolve(
    cp: CPContext, x: Channels, weight: Float[Array, "channels kernel"], offsets: Int[Array, "batch seq"],
    branches: Branches | None = None,
) -> Channels:  # fmt: skip
    """A causal convolution of each channel within each document, in float32. The last weight is the token's own."""
    channels, reach = x.shape[2], weight.shape[1] - 1

    def local(x: Channels, weight: Array, offsets: Array, branches: Branches | None) -> Channels:
        longer = jnp.concatenate([tokens_before(cp, x, reach), x], axis=1)

        def term(number: int) -> Channels:
            seen = jnp.where(offsets[..., None] >= reach - number, longer[:, number : number + x.shape[1]], 0)
            # So that the gradient is one sum: in jax 0.10, one that keeps an axis of 1 is slow on a CPU.
            return seen.astype(jnp.float32) * jax.lax.broadcast(weight[number], x.shape[:2])

        y = sum(map(term, range(reach)), term(reach))
        if branches is None or not reach:
            return y
        return jax.vmap(lambda y, at, more: y.at[at].add(more, mode="drop"))(
            y, *across_forks(cp.axis, x, weight, branches)
        )

    tp, specs = shard_count(cp.mesh, "heads"), (BY_HEAD, partition_spec(None, "heads"), BY_TOKEN, _WHOLE_ROWS)
    on_mesh = per_device(cp.mesh, local, specs, BY_HEAD)
    return on_mesh(pad_to_multiple(x, 2, tp), pad_to_multiple(weight.T, 1, tp), offsets, branches)[..., :channels]


def tokens_before(cp: CPContext, x: Channels, count: int) -> Channels:
    """The `count` tokens before this rank's. They may lie on several ranks, or before the row."""
    nothing = jnp.zeros((len(x), count, x.shape[2]), x.dtype)
    if cp.layout.ranks == 1 or count == 0:
        return nothing
    last = x[:, -count:]
    ends = jnp.concatenate([nothing, jax.lax.all_gather(last, cp.axis, axis=1, tiled=True)], axis=1)
    return jax.lax.dynamic_slice_in_dim(ends, jax.lax.axis_index(cp.axis) * last.shape[1], count, axis=1)
