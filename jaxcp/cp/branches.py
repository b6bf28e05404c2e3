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

from jaxcp.kernels.base import pad_axis
from jaxcp.kernels.recurrence.interface import RecurrenceKernel, Steps, Values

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
    trade = partial(jax.lax.all_to_all, axis_name=axis, tiled=True)
    given = jax.tree.map(partial(trade, split_axis=2, concat_axis=1), steps[:5])
    batch, tokens = given[0].shape[:2]
    pieces = 2 * branches.most + 1
    size = _CHUNK * -(-tokens // (_CHUNK * _BLOCKS_IN_A_PIECE * pieces))
    count = min(tokens // size + pieces, tokens)
    whole = jax.tree.map(lambda x: pad_axis(x, 1, tokens, -1), branches)
    places, sources, follows = jax.vmap(partial(_blocks, size, count))(whole.heads, whole.previous)

    def in_blocks(x: Array) -> Array:
        """The zeros that fill a block leave the state as it is."""
        return _moved(x, sources, places).reshape(batch * count, size, *x.shape[2:])

    follows = jnp.where(follows < 0, -1, follows + count * jnp.arange(batch)[:, None]).reshape(-1)
    out = kernel.run(Steps(*jax.tree.map(in_blocks, (*given, whole.previous < 0)))._replace(follows=follows))
    return trade(_moved(out.reshape(batch, -1, *out.shape[2:]), places, sources), split_axis=1, concat_axis=2)


def _blocks(size: int, count: int, heads: Array, previous: Array) -> tuple[Array, Array, Array]:
    """For one row: each token's place in the blocks, each place's token, and the block that each block follows."""
    tokens = len(heads)
    index = jnp.arange(tokens)
    begins_piece = heads.at[jnp.where(heads, previous + 1, tokens)].set(True, mode="drop")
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
