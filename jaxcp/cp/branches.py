"""Recurrent layers on trees. A branch starts from the state, and from the convolution's last inputs, at its fork.

The ranks trade tokens for heads, so that each has whole rows. It cuts those into blocks, such that every fork ends one
and every branch begins one. The kernel takes the blocks as rows, each of which goes on from the end of another:

    tokens    a b c d e f │ c g │ e h           The branch `c g` follows b, and `e h` follows d.
    blocks    a b · │ c d · │ e f · │ c g · │ e h ·
    follows    none     0       1       0       1
"""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.base import pad_axis
from jaxcp.kernels.recurrence.interface import RecurrenceKernel, Steps, Values
from jaxcp.kernels.recurrence.xla import XlaRecurrence

_CHUNK = 64  # the most tokens that a kernel takes at a time
_BLOCKS_IN_A_PIECE = 4  # on average, so that a fifth of the blocks' room is padding at most


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Branches:
    """Whole rows, in the order of the text, and the same on every `cp` rank."""

    offsets: Int[Array, "batch seq"]  # how many tokens of its branch precede each token; -1 for padding
    forks: Int[Array, "batch seq"]  # the token that the branch follows; -1 if it starts a document
    most: int = field(metadata={"static": True})  # branches that follow a token, in a row

    @property
    def previous(self) -> Int[Array, "batch seq"]:
        """The token before each one in its sequence, or -1."""
        return jnp.where(self.offsets > 0, jnp.arange(self.offsets.shape[1])[None] - 1, self.forks)

    @property
    def heads(self) -> Bool[Array, "batch seq"]:
        return (self.offsets == 0) & (self.forks >= 0)


def recur_on_trees(axis: str, kernel: RecurrenceKernel, steps: Steps, branches: Branches) -> Values:
    """As one device runs it. `steps` has its contiguous shard, and a number of groups that the ranks divide."""
    tokens = steps.v.shape[1] * jax.lax.axis_size(axis)
    whole = jax.tree.map(lambda x: pad_axis(x, 1, tokens, -1), branches)
    after_forks = jnp.where(whole.heads, whole.previous + 1, tokens)
    begins = jax.vmap(lambda heads, at: heads.at[at].set(True, mode="drop"))(whole.heads, after_forks)
    blocks, places, sources = _in_blocks(axis, steps, begins, whole.previous, 2 * branches.most + 1)
    out = _moved(kernel.run(blocks).reshape(len(places), -1, *blocks.v.shape[2:]), places, sources)
    return jax.lax.all_to_all(out, axis, 1, 2, tiled=True)


def last_states(axis: str, kernel: XlaRecurrence, steps: Steps, ranges: Ranges) -> Array:
    """[batch, range, heads, value, key]: after each of these beginnings of documents, on every rank."""
    starts = jax.lax.all_gather(steps.starts, axis, axis=1, tiled=True)
    begins = jax.vmap(lambda none, at: none.at[at].set(True))(jnp.zeros_like(starts), ranges.end)
    previous = jnp.where(starts, -1, jnp.arange(starts.shape[1])[None] - 1)
    blocks, places, _ = _in_blocks(axis, steps, begins, previous, ranges.end.shape[1] + 1)
    states = kernel.last_states(blocks)
    block = jnp.take_along_axis(places, jnp.maximum(ranges.end - 1, 0), 1) // blocks.v.shape[1]
    found = jax.vmap(lambda row, at: row[at])(states.reshape(len(places), -1, *states.shape[1:]), block)
    found = jnp.where((ranges.start < ranges.end)[..., None, None, None], found, 0)
    return jax.lax.all_gather(found, axis, axis=2, tiled=True)


def _in_blocks(axis: str, steps: Steps, begins: Array, previous: Array, pieces: int) -> tuple[Steps, Array, Array]:
    """With this rank's heads. A block starts wherever a piece `begins`. The zeros that fill it change no state."""
    given = jax.tree.map(lambda x: jax.lax.all_to_all(x, axis, 2, 1, tiled=True), steps[:5])
    batch, tokens = begins.shape
    size = _CHUNK * -(-tokens // (_CHUNK * _BLOCKS_IN_A_PIECE * pieces))
    count = min(tokens // size + pieces, tokens)
    places, sources, follows = jax.vmap(partial(_blocks, size, count))(begins, previous)
    follows = jnp.where(follows < 0, -1, follows + count * jnp.arange(batch)[:, None]).reshape(-1)
    moved = jax.tree.map(lambda x: _moved(x, sources, places).reshape(-1, size, *x.shape[2:]), (*given, previous < 0))
    return Steps(*moved)._replace(follows=follows), places, sources


def _blocks(size: int, count: int, begins_piece: Array, previous: Array) -> tuple[Array, Array, Array]:
    """For one row: each token's place in the blocks, each place's token, and the block that each block follows."""
    tokens = len(previous)
    index = jnp.arange(tokens)
    within = (index - jax.lax.cummax(jnp.where(begins_piece, index, 0))) % size
    block = jnp.cumsum(within == 0) - 1
    places = block * size + within
    sources = jnp.full(count * size, tokens).at[places].set(index)
    before = previous.at[sources[::size]].get(mode="fill", fill_value=-1)
    return places, sources, jnp.where(before < 0, -1, block[before])


@jax.custom_vjp
def _moved(x: Array, at: Int[Array, "batch places"], back: Int[Array, "batch tokens"]) -> Array:
    """Those tokens of each row, or 0. None is taken twice, so the gradient is the same move `back`, and no scatter."""
    return jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(x, at)


_moved.defvjp(lambda x, at, back: (_moved(x, at, back), (back, at)), lambda way, dy: (_moved(dy, *way), None, None))


def across_forks(
    axis: str, x: Float[Array, "batch seq channels"], weight: Float[Array, "kernel channels"], branches: Branches
) -> tuple[Int[Array, "batch terms"], Float[Array, "batch terms channels"]]:
    """What the convolution adds to each branch's first tokens from before its fork, and where in this rank's shard."""
    reach, tokens, length = len(weight) - 1, x.shape[1], branches.offsets.shape[1]
    first = jax.lax.axis_index(axis) * tokens

    def own(at: Array) -> Array:
        return jnp.where((at >= first) & (at < first + tokens), at - first, tokens)

    def of_row(x: Array, offsets: Array, previous: Array, heads: Array) -> tuple[Array, Array]:
        before = [heads := jnp.flatnonzero(heads, size=branches.most, fill_value=length)]
        for _ in range(reach):
            before.append(previous.at[before[-1]].get(mode="fill", fill_value=-1, wrap_negative_indices=False))
        inputs = jax.lax.psum(x.at[own(jnp.stack(before[1:]))].get(mode="fill", fill_value=0), axis)
        # Token n of a branch sees the input that lies `back` tokens before the branch.
        terms = [
            sum(
                inputs[back - 1].astype(jnp.float32) * weight[reach - n - back][None]
                for back in range(1, reach - n + 1)
            )
            for n in range(reach)
        ]
        at = heads[None] + jnp.arange(reach)[:, None]
        exists = offsets.at[at].get(mode="fill", fill_value=-1) == jnp.arange(reach)[:, None]
        return jnp.where(exists, own(at), tokens).reshape(-1), jnp.concatenate(terms)

    return jax.vmap(of_row)(x, branches.offsets, branches.previous, branches.heads)
