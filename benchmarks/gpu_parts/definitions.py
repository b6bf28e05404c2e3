"""Each kernel's operation as it is defined, for float32. These share no tiles, chunks or loops with any kernel."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.kernels.attention.interface import NO_KEYS, Gradients, Kernel, Keys, Partial, PerQuery, Queries
from jaxcp.kernels.attention.mask import Mask, Ranges, all_ranges
from jaxcp.kernels.base import contract
from jaxcp.kernels.experts.interface import Activation, Choices, ExpertWeights, RoutingWeights, Tokens
from jaxcp.kernels.recurrence.interface import Ranks, Steps, Values
from jaxcp.kernels.sparse.interface import NONE, Chosen, Matrices, Selection, SharedKeys
from jaxcp.kernels.workload import Workload


def errors_by_definition(workload: Workload, kernel: Any) -> dict[str, float]:
    return workload.errors(kernel, DEFINITIONS[workload.kind])


def _seen(mask: tuple[Ranges, ...], keys: int) -> Array:
    return jnp.stack([ranges.sees(jnp.arange(keys)) for ranges in mask]).any(0)


def _attention(q: Queries, k: Keys, v: Keys, seen: Array, scale: float) -> Partial:
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.where(seen[:, :, None], contract("bqhd,bkhd->bqhk", q, k) * scale, NO_KEYS)
    weights = jax.nn.softmax(scores) * seen[:, :, None]
    return contract("bqhk,bkhd->bqhd", weights, v), jax.nn.logsumexp(scores, axis=-1)


class DenseAttention(Kernel):
    """With every score in memory. It takes all of a query's keys in one call, so the running sums must be empty."""

    def forward(self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, **_: Any) -> Partial:
        return _attention(q, k, v, _seen(all_ranges(mask), k.shape[1]), scale)

    def backward(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, dout: Queries, *_: Any, **__: Any
    ) -> Gradients:
        return jax.vjp(partial(self.forward, mask=mask, scale=scale), q, k, v, has_aux=True)[1](dout)


class DenseExperts:
    """Every expert on every token."""

    def __init__(self, activation: Activation | None = None) -> None:
        self.activation = activation

    def products(self, activation: Activation, tokens_per_expert: int) -> "DenseExperts":
        return DenseExperts(activation)

    def forward(self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights) -> Tokens:
        wide = contract("tw,egiw->gtei", x, weights.up)
        if weights.up_bias is not None:
            wide += weights.up_bias.swapaxes(0, 1)[:, None]
        chosen = (choices[:, :, None] == jnp.arange(len(weights.up))[None, None]).any(1)
        return contract("tei,ewi->tw", self.activation(*wide) * jnp.where(chosen, routing, 0)[:, :, None], weights.down)

    def backward(
        self, x: Tokens, routing: RoutingWeights, choices: Choices, weights: ExpertWeights, dy: Tokens, frozen: bool
    ) -> tuple[Tokens, RoutingWeights, ExpertWeights]:
        dx, drouting, _, dweights = jax.vjp(self.forward, x, routing, choices, weights)[1](dy)
        return dx, drouting, dweights


class TokenByToken:
    """It has no matrix product to round. With `ranks`, the rows are taken to be the shards of one row."""

    def run(self, steps: Steps, ranks: Ranks | None = None) -> Values:
        if ranks is not None:
            return self.run(jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:]), steps)).reshape(steps.v.shape)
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


class DenseSparse:
    """Sparse attention through a dense mask."""

    def choose(
        self, q: Queries, weights: PerQuery, keys: SharedKeys, candidates: tuple[Ranges, ...], top_k: int
    ) -> Chosen:
        scores = (jax.nn.relu(contract("bqhd,bkd->bqhk", q, keys)) * weights[..., None]).sum(2)
        allowed = _seen(candidates, keys.shape[1])
        best = jnp.argsort(jnp.where(allowed, 0 - scores, jnp.inf), stable=True)[..., :top_k]
        return jnp.where(jnp.take_along_axis(allowed, best, 2), best, NONE)

    def forward(self, q: Queries, keys: SharedKeys, selection: Selection, scale: float, value_dim: int) -> Partial:
        chosen = (selection.chosen[..., None] == jnp.arange(keys.shape[1])[None, None, None]).any(2)
        seen = chosen | _seen(selection.ranges, keys.shape[1])
        return _attention(q, keys[:, :, None], keys[:, :, None, :value_dim], seen, scale)

    def backward(
        self, q: Queries, keys: SharedKeys, selection: Selection, scale: float, dout: Queries, *_: Any
    ) -> tuple[Queries, SharedKeys]:
        attend = partial(self.forward, selection=selection, scale=scale, value_dim=dout.shape[3])
        return jax.vjp(attend, q, keys, has_aux=True)[1](dout)

    def balance(self, matrices: Matrices, rounds: int, eps: float) -> Matrices:
        for axis in (1, 0) * rounds:
            matrices /= matrices.sum(axis, keepdims=True) + eps
        return matrices


DEFINITIONS = {
    "attention": DenseAttention(),
    "experts": DenseExperts(),
    "recurrence": TokenByToken(),
    "sparse": DenseSparse(),
}
