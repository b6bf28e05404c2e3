"""The recurrence token by token, and how far a kernel is from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxcp.kernels.base import relative_error
from jaxcp.kernels.recurrence.interface import RecurrenceKernel, Steps, Values

_SHARDS, _SHARD = 3, 203  # no chunk divides a shard or the row, and a GPU cuts both into stretches
_GROUPS = 2
# The third document crosses the whole middle shard. Each token of the padding, from 580 on, starts a document.
_STARTS = np.r_[0, 64, 67, 430, 580 : _SHARDS * _SHARD]


def token_by_token(steps: Steps) -> Values:
    """The definition, in float32. It shares no arithmetic with the kernels, and has no matrix product to round."""
    steps = jax.tree.map(lambda x: x.astype(jnp.float32), steps)
    batch, _, heads, values = steps.v.shape
    q, k = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in steps[:2])

    def step(state: Array, token: Steps) -> tuple[Array, Array]:
        state = state * jnp.where(token.starts[:, None] > 0, 0, jnp.exp(token.log_decay))[..., None, None]
        key, written = token.k[:, :, None], token.v
        if token.beta is not None:
            written = token.beta[..., None] * (written - (state * key).sum(-1))
        state = state + written[..., None] * key
        return state, (state * token.q[:, :, None]).sum(-1)

    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), steps._replace(q=q, k=k))
    zero = jnp.zeros((batch, heads, values, k.shape[3]), jnp.float32)
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), zero, tokens)[1].swapaxes(0, 1)


def recurrence_errors(
    kernel: RecurrenceKernel, *, key_dim: int, value_dim: int, in_group: int, delta_rule: bool, dtype: DTypeLike
) -> dict[str, float]:
    """The relative error of the kernel's output and of each gradient, against `token_by_token`.

    One packed row with padding runs whole, and then as three shards that hand their states on as `cp` ranks do.
    """
    steps, dout = _random_row(key_dim, value_dim, in_group, delta_rule, dtype)

    @jax.jit
    def errors(steps: Steps, dout: Values) -> list[dict[str, Array]]:
        want = _results(token_by_token, *jax.tree.map(lambda x: x.astype(jnp.float32), (steps, dout)))
        runs = (_results(run, steps, dout) for run in (kernel.run, partial(_in_shards, kernel)))
        return [jax.tree.map(relative_error, got, want) for got in runs]

    whole, cut = jax.device_get(errors(steps, dout))
    return {name: float(error) for name, error in whole.items()} | {
        f"{name} with an incoming state": float(error) for name, error in cut.items()
    }


def _random_row(
    key_dim: int, value_dim: int, in_group: int, delta_rule: bool, dtype: DTypeLike
) -> tuple[Steps, Values]:
    """Keys resemble each other, as a text's do. Some heads forget within a few tokens, and some outlast the row."""
    random, tokens, heads = np.random.default_rng(0), _SHARDS * _SHARD, _GROUPS * in_group
    qk = random.standard_normal((2, 1, tokens, _GROUPS, key_dim)) + 0.5 * random.standard_normal((1, 1, 1, 1, key_dim))
    q, k = jnp.asarray(qk / np.linalg.norm(qk, axis=-1, keepdims=True), dtype)
    v, dout = jnp.asarray(random.standard_normal((2, 1, tokens, heads, value_dim)), dtype)
    log_decay = -np.geomspace(1e-3, 1, heads)[None, None] * random.exponential(size=(1, tokens, heads))
    beta = jnp.asarray(random.uniform(size=(1, tokens, heads)), jnp.float32) if delta_rule else None
    starts = jnp.asarray(np.isin(np.arange(tokens), _STARTS)[None])
    return Steps(q, k, v, jnp.asarray(log_decay, jnp.float32), beta, starts), dout


def _results(run: Callable[[Steps], Values], steps: Steps, dout: Values) -> dict[str, Array]:
    out, pullback = jax.vjp(lambda inputs: run(Steps(*inputs, steps.starts)), steps[:5])  # type: ignore[call-arg]
    named = zip(("out", "dq", "dk", "dv", "dlog_decay", "dbeta"), (out, *pullback(dout)[0]), strict=True)
    return {name: x for name, x in named if x is not None}


def _in_shards(kernel: RecurrenceKernel, steps: Steps) -> Values:
    cut = jax.tree.map(lambda x: x.reshape(_SHARDS, _SHARD, *x.shape[2:]), steps)
    return kernel.run(cut, _RowsAsRanks()).reshape(steps.v.shape)


@dataclass(frozen=True)
class _RowsAsRanks:
    """The rows of a batch stand in for the ranks."""

    def gather(self, x: Array) -> Array:
        return jnp.repeat(x[:, None], len(x), axis=1)

    def own(self, batch: int) -> Array:
        return jnp.arange(batch)
