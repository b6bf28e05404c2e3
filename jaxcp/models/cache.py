"""The layers that train also sample: they only get another `RowContext`.

Over the prompts it is `Recording`, which does what training does, and notes what later tokens will need. For each new
token it is `Continuing`, which answers the same calls, in the same order, from those notes. A note is of two kinds:

    `PromptKeys`    keys that attention may read however long ago they came. A slot adds its own beside them
    an array        a state at each prompt's end: a window, a convolution's inputs or a recurrence. A slot takes a copy
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxcp.cp import decoding
from jaxcp.cp.attention import Sinks
from jaxcp.cp.decoding import OwnKeys, PromptKeys
from jaxcp.cp.layout import Layout
from jaxcp.cp.pooling import Pooling
from jaxcp.cp.recurrence import states_before
from jaxcp.kernels.attention.interface import Keys, Partial, PerQuery, Queries, merge
from jaxcp.kernels.attention.latent import LatentQueries
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.base import pad_to_multiple
from jaxcp.kernels.recurrence.interface import Steps, Values
from jaxcp.kernels.sparse.interface import NONE, Chosen
from jaxcp.models.layers import Hidden, project_groups
from jaxcp.models.row import RowContext, SharedKeySet

Note = PromptKeys | Float[Array, "batch prompts heads count dim"]


@dataclass(frozen=True)
class _InPlaceOfARow(RowContext):
    @classmethod
    def of(cls, row: RowContext, **more: Any) -> Self:
        return cls(**{each.name: getattr(row, each.name) for each in fields(row)}, **more)

    def _for_each_rank(self, keys: Keys) -> Keys:
        return jnp.repeat(keys, self.cp.whole_kv_heads(keys.shape[2]) // keys.shape[2], axis=2)


@dataclass(frozen=True, kw_only=True)
class Recording(_InPlaceOfARow):
    """A prompt's last token is left to `Continuing`, which so needs no logits from here."""

    prompts: Ranges  # [batch, prompts], without their last tokens
    notes: list[Note] = field(default_factory=list)

    def keep(self, k: Keys, v: Keys) -> tuple[Any, Any]:
        for each in (k, v):
            self._note_tokens(self._for_each_rank(each))
        return k, v

    def attend(self, q: Queries | LatentQueries, k: Keys, v: Keys, scale: float, sinks: Sinks = None) -> Queries:
        if isinstance(q, LatentQueries):
            self._note_tokens(jnp.concatenate([k, v], 3))
        return super().attend(q, k, v, scale, sinks)

    def token_keys(self, keys: Hidden) -> SharedKeySet:
        self._note_tokens(keys[:, :, None])
        return super().token_keys(keys)

    def pooled_keys(self, pooling: Pooling, values: Hidden, gates: Hidden, bias: Array, finish: Any) -> SharedKeySet:
        for each in (values, gates):
            self._note_last(each[:, :, None], pooling.reach, self.cp.layout)
        found, ranks = super().pooled_keys(pooling, values, gates, bias, finish), self.cp.layout.ranks
        keys = pad_to_multiple(found.keys, 1, ranks)[:, :, None]
        self.notes.append(PromptKeys.of(self.cp, keys, _contiguous(keys.shape[1], ranks), pooling.size))
        return found

    def convolve(self, x: Hidden, weight: Array) -> Hidden:
        self._note_last(x[:, :, None], weight.shape[1], _contiguous(x.shape[1], self.cp.layout.ranks))
        return super().convolve(x, weight)

    def recur(self, steps: Steps) -> Values:
        self.notes.append(states_before(self.cp, steps, self.prompts))
        return super().recur(steps)

    def _note_tokens(self, keys: Keys) -> None:
        if self.window is None:
            self.notes.append(PromptKeys.of(self.cp, keys, self.cp.layout, 1))
        else:
            self._note_last(keys, self.window, self.cp.layout)

    def _note_last(self, x: Keys, count: int, layout: Layout) -> None:
        at = self.prompts.end[..., None] + jnp.arange(-count, 0)[None, None]
        at = jnp.where(at < self.prompts.start[..., None], -1, at)
        self.notes.append(decoding.take_tokens(self.cp.mesh, layout, x, at).swapaxes(2, 3))


class _Held(NamedTuple):
    """The keys that each slot sees: those of its prompt, unless a window bounds them, and its own."""

    own: OwnKeys
    seen: Ranges  # which of those
    prompt: PromptKeys | None = None
    in_prompt: Ranges | None = None


@dataclass(frozen=True, kw_only=True)
class Continuing(_InPlaceOfARow):
    """Its tokens are one from each slot. `offsets` are their positions, and -1 in a slot that is idle or waits."""

    prompt: Ranges  # each slot's
    cache: Iterator[tuple[PromptKeys | None, Array]]  # for each note: its shared keys, and what the slots hold
    updated: list[Array] = field(default_factory=list)

    def keep(self, k: Keys, v: Keys) -> tuple[Any, Any]:
        return self._hold_token(self._for_each_rank(k)), self._hold_token(self._for_each_rank(v))

    def attend(self, q: Queries | LatentQueries, k: Any, v: Any, scale: float, sinks: Sinks = None) -> Queries:
        if not isinstance(q, LatentQueries):
            return _with_sinks(self._attend(q, k, v, scale), sinks).astype(q.dtype)
        # Expanding every latent for one query would cost far more than applying `up` to that query and its output.
        unrotated, held = q.q.shape[3] - v.shape[3], self._hold_token(jnp.concatenate([k, v], 3))
        for_keys, for_values = jnp.split(q.up, [unrotated], axis=1)
        queries = jnp.concatenate([project_groups(q.q[..., :unrotated], for_keys.mT), q.q[..., unrotated:]], 3)
        out, _ = self._attend(queries, held, held, scale)
        return project_groups(out[..., : k.shape[3]].astype(q.dtype), for_values)

    def token_keys(self, keys: Hidden) -> Any:
        return self._hold_token(keys[:, :, None])

    def pooled_keys(
        self, pooling: Pooling, values: Hidden, gates: Hidden, bias: Array, finish: Callable[..., Array]
    ) -> Any:
        last = (self._last(each[:, :, None])[:, :, 0] for each in (values, gates))
        starts = self.offsets + 1 - pooling.size
        return self._hold(finish(pooling.pool_last(next(last), next(last), bias, starts), starts)[:, :, None])

    def choose(self, q: Queries, weights: PerQuery, keys: Any, top_k: int) -> Chosen:
        own = keys.own, keys.seen.end
        return decoding.choose_keys(self.cp.mesh, q, weights, keys.prompt, keys.in_prompt, *own, top_k)

    def first_numbers(self, pooling: Pooling) -> tuple[Array | int, Array | int]:
        return 0, 0

    def attend_shared(
        self,
        q: Queries,
        sets: tuple[Any, ...],
        chosen: Chosen | None,
        scale: float,
        value_dim: int,
        sinks: Sinks = None,
    ) -> Queries:
        found = None if chosen is None else self._attend_to_chosen(q, sets[-1], chosen, scale)
        for keys in sets if chosen is None else sets[:-1]:
            found = merge(found, self._attend(q, keys, keys, scale))
        assert found is not None
        return _with_sinks(found, sinks)[..., :value_dim].astype(q.dtype)

    def convolve(self, x: Hidden, weight: Array) -> Hidden:
        return (self._last(x[:, :, None])[:, :, 0].astype(jnp.float32) * weight.T[None, None]).sum(2)

    def recur(self, steps: Steps) -> Values:
        q, k = (x.astype(jnp.float32).repeat(steps.v.shape[2] // x.shape[2], 2)[..., None, :] for x in steps[:2])
        before = next(self.cache)[1]
        state, written = before * jnp.exp(steps.log_decay)[..., None, None], steps.v.astype(jnp.float32)
        if steps.beta is not None:
            written = steps.beta[..., None] * (written - (state * k).sum(-1))
        return (self._change(before, state + written[..., None] * k) * q).sum(-1).astype(steps.v.dtype)

    def _last(self, new: Keys) -> OwnKeys:
        """The last few tokens' values, which end with this one's."""
        before = next(self.cache)[1]
        return self._change(before, jnp.concatenate([before[:, :, :, 1:], new[:, :, :, None]], 3))

    def _change(self, before: Array, after: Array) -> Array:
        """A slot that waits for a tool keeps its state."""
        self.updated.append(jnp.where(self.offsets[..., None, None, None] < 0, before, after))
        return self.updated[-1]

    def _hold_token(self, new: Keys) -> _Held:
        if self.window is None:
            return self._hold(new)
        first = jnp.maximum(self.window - 1 - self.offsets, 0)
        return _Held(self._last(new), Ranges(first, jnp.full_like(first, self.window)))

    def _hold(self, new: Keys) -> _Held:
        """A key for a group of tokens is kept only if this token completes the group."""
        prompt, own = next(self.cache)
        assert prompt is not None
        (start, end), stride, room = self.prompt, prompt.stride, own.shape[3]
        first, known = -(-start // stride), (end - start) // stride
        count = (self.offsets + 1) // stride - known
        at = jnp.where(((self.offsets + 1) % stride == 0) & (count > 0), count - 1, room)
        self.updated.append(own := decoding.append(self.cp.mesh, own, new, at))
        return _Held(own, Ranges(jnp.zeros_like(count), jnp.clip(count, 0, room)), prompt, Ranges(first, first + known))

    def _attend(self, q: Queries, k: _Held, v: _Held, scale: float) -> Partial:
        found = decoding.attend_in_slots(self.cp, q, k.own, v.own, k.seen, scale)
        if k.prompt is None or v.prompt is None or k.in_prompt is None:
            return found
        return merge(found, decoding.attend_to_prompts(self.cp, q, k.prompt, v.prompt, k.in_prompt, scale))

    def _attend_to_chosen(self, q: Queries, k: _Held, chosen: Chosen, scale: float) -> Partial:
        assert k.prompt is not None and k.in_prompt is not None
        start, end = (bound[..., None] for bound in k.in_prompt)
        is_own = chosen >= end - start
        own = jnp.take_along_axis(k.own, jnp.maximum(chosen - (end - start), 0)[:, :, None, :, None], 3, mode="clip")
        in_row = jnp.where(is_own | (chosen == NONE), NONE, start + chosen)
        earlier = decoding.attend_to_chosen(self.cp.mesh, q, k.prompt, in_row, scale)
        return merge(earlier, decoding.attend_to_own(q, own, own, is_own, scale))


def _with_sinks(found: Partial, sinks: Sinks) -> Queries:
    out, lse = found
    return out if sinks is None else out * jax.nn.sigmoid(lse - sinks[None, None])[..., None]


def _contiguous(length: int, ranks: int) -> Layout:
    return Layout(length, ranks, length // ranks)


def slot_shape(note: Note, slots: int, new_tokens: int) -> tuple[int, ...]:
    """Of what the slots hold for a note."""
    if isinstance(note, PromptKeys):
        batch, heads, _, dim = note.keys.shape
        return batch, slots, heads, -(-new_tokens // note.stride), dim
    return note.shape[0], slots, *note.shape[2:]


def admitted(note: Note, held: Array, prompt: Int[Array, "batch slots"]) -> Array:
    """What the slots hold once those with a `prompt` of 0 or more have begun on it. Stale keys are never read."""
    if isinstance(note, PromptKeys):
        return held
    prompt = prompt[..., None, None, None]
    return jnp.where(prompt < 0, held, jnp.take_along_axis(note, prompt, 1, mode="clip"))
