"""The work on which the recurrence's kernel is tuned and checked."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcp.kernels.recurrence.interface import Ranks, RecurrenceKernel, Steps, Values
from jaxcp.kernels.workload import Results, Sample, Workload, random_array

_SHARDS, _SHARD = 3, 203  # no chunk divides a shard or the row, and a GPU cuts both into stretches
_GROUPS = 2
# The third document crosses the whole middle shard. Each token of the padding, from 580 on, starts a document.
_STARTS = np.r_[0, 64, 67, 430, 580 : _SHARDS * _SHARD]


def recurrence_workload(
    rows: int, tokens: int, groups: int,
    *, key_dim: int, value_dim: int, in_group: int, delta_rule: bool, dtype: str, ranks: int = 1,
) -> Workload:  # fmt: skip
    """It is timed on one rank's shard of rows of one document."""

    def inputs() -> tuple[Steps, Values]:
        q, k = random_array(0, dtype, 2, rows, tokens, groups, key_dim) * key_dim**-0.5
        v, dout = random_array(1, dtype, 2, rows, tokens, groups * in_group, value_dim)
        rate, beta = jax.random.uniform(jax.random.key(2), (2, *v.shape[:3]))
        return Steps(q, k, v, -rate, beta if delta_rule else None, jnp.zeros((rows, tokens), bool)), dout

    def samples(_: RecurrenceKernel) -> list[Sample]:
        """One packed row with padding runs whole, and then as shards that hand their states on as `cp` ranks do."""
        row = _random_row(key_dim, value_dim, in_group, delta_rule, dtype)
        cut = jax.tree.map(lambda x: x.reshape(_SHARDS, _SHARD, *x.shape[2:]), row)
        return [(_both_passes, row), (partial(_both_passes, ranks=_RowsAsRanks()), cut)]

    run = partial(_both_passes, ranks=_Copies(ranks) if ranks > 1 else None)
    return Workload("recurrence", dtype, run, inputs, samples, lambda it: it.unsupported_reason(key_dim))


def _both_passes(kernel: RecurrenceKernel, steps: Steps, dout: Values, ranks: Ranks | None = None) -> Results:
    out, pullback = jax.vjp(partial(kernel.run, ranks=ranks), steps)
    named = zip(("out", "dq", "dk", "dv", "dlog_decay", "dbeta"), (out, *pullback(dout)[0][:5]), strict=True)
    return {f"{name} with an incoming state" if ranks else name: x for name, x in named}


def _random_row(key_dim: int, value_dim: int, in_group: int, delta_rule: bool, dtype: str) -> tuple[Steps, Values]:
    """Keys resemble each other, as a text's do. Some heads forget within a few tokens, and some outlast the row."""
    random, tokens, heads = np.random.default_rng(0), _SHARDS * _SHARD, _GROUPS * in_group
    qk = random.standard_normal((2, 1, tokens, _GROUPS, key_dim)) + 0.5 * random.standard_normal((1, 1, 1, 1, key_dim))
    q, k = jnp.asarray(qk / np.linalg.norm(qk, axis=-1, keepdims=True), dtype)
    v, dout = jnp.asarray(random.standard_normal((2, 1, tokens, heads, value_dim)), dtype)
    log_decay = -np.geomspace(1e-3, 1, heads)[None, None] * random.exponential(size=(1, tokens, heads))
    beta = jnp.asarray(random.uniform(size=(1, tokens, heads)), jnp.float32) if delta_rule else None
    starts = jnp.asarray(np.isin(np.arange(tokens), _STARTS)[None])
    return Steps(q, k, v, jnp.asarray(log_decay, jnp.float32), beta, starts), dout


@dataclass(frozen=True)
class _RowsAsRanks:
    """The rows of a batch stand in for the ranks."""

    def gather(self, x: Array) -> Array:
        return jnp.repeat(x[:, None], len(x), axis=1)

    def own(self, batch: int) -> Array:
        return jnp.arange(batch)


@dataclass(frozen=True)
class _Copies:
    """Ranks that all have the same tokens, so that one device can run the programs that a mesh runs."""

    count: int

    def gather(self, x: Array) -> Array:
        return jnp.repeat(x[None], self.count, axis=0)

    def own(self, batch: int) -> Array:
        return jnp.full(batch, self.count // 2)
