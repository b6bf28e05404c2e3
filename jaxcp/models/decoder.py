"""The decoder: embedding, scanned stacks of layers, and a final norm. The objective applies the head."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxcp.cp.context import CPContext
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.sparse.interface import NONE, Chosen
from jaxcp.models.decoder_layer import Carry, ExecutionConfig, Layer
from jaxcp.models.dropout import Seeds
from jaxcp.models.experts import imbalance
from jaxcp.models.hyper_connections import Collapse
from jaxcp.models.layers import Hidden, RMSNorm
from jaxcp.models.pattern import find_runs
from jaxcp.models.row import RowContext, row_context
from jaxcp.models.spec import LatentAttentionSpec, ModelSpec
from jaxcp.models.token_rows import Head, TokenRows
from jaxcp.models.weights import ParameterFactory, Weight
from jaxcp.runtime.sharding import Placement, constrain


class Output(NamedTuple):
    hidden: Hidden
    balance_loss: Float[Array, " batch"] | None  # each row's, times its coefficient


class Decoder(nnx.Module):
    """It is built with shapes alone. `initialize` or `jaxcp.hf.weights_in.Pretrained` gives it values."""

    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        params, table = ParameterFactory(placement), (("vocab", "embed"), (spec.vocab, spec.width))
        runs = find_runs([layer.without_window() for layer in spec.layers])
        self.spec, self.periods = spec, tuple(map(len, runs))
        self.embedding = params.weight(*table)
        self.layers = nnx.List(
            [Layer(ParameterFactory(placement, at), spec, spec.layers[at[0]]) for run in runs for at in run]
        )
        self.collapse = Collapse(params, spec.width, spec.streams, spec.norm) if spec.streams else None
        self.final_norm = RMSNorm(params, spec.width, spec.norm)
        self.untied_head = None if spec.tied else params.weight(*table)
        self.embedding_rows: TokenRows | None = nnx.data(None)
        self.head_rows: TokenRows | None = nnx.data(None)

    @property
    def head(self) -> Weight:
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def output(self) -> Head:
        return Head(self.head, self.embedding_rows if self.untied_head is None else self.head_rows)

    def train_rows(self, table: Weight, rows: TokenRows) -> None:
        setattr(self, "embedding_rows" if table is self.embedding else "head_rows", nnx.data(rows))

    @property
    def mesh(self) -> Mesh:
        return self.embedding.spec.mesh

    def embed(self, input_ids: Int[Array, "batch seq"]) -> Hidden:
        x = jnp.take(self.embedding.fetch(self.embedding.spec.dtype), input_ids, axis=0, mode="clip")
        if self.embedding_rows is not None:
            x = self.embedding_rows.substitute(x, input_ids)
        if self.spec.embedding_scale != 1:
            x = x.astype(jnp.float32) * self.spec.embedding_scale
        if self.spec.pad_id is None:
            return x
        return jnp.where((input_ids == self.spec.pad_id)[..., None], jax.lax.stop_gradient(x), x)

    def __call__(
        self, embeddings: Hidden, offsets: Int[Array, "batch seq"], position_ids: Int[Array, "batch seq"],
        cp: CPContext, execution: ExecutionConfig, seeds: Seeds | None = None, prompts: Ranges | None = None,
        input_ids: Int[Array, "batch seq"] | None = None,
    ) -> Output:  # fmt: skip
        """The last hidden states. All arrays are in the order of the shards. `embeddings` need not be `embed`'s."""
        row = row_context(self.spec, cp, offsets, position_ids)
        row = replace(
            row, recurrence=execution.recurrence, sparse=execution.sparse, prompts=prompts, input_ids=input_ids
        )
        routers, stacks = self.spec.routers, iter(self.layers)
        no_load = jnp.zeros((2, len(offsets), routers[0].experts)) if self.spec.balance and routers else None
        x = jnp.tile(embeddings.astype(execution.dtype), self.spec.streams.count if self.spec.streams else 1)
        carry = Carry(constrain(x, cp.mesh, "batch", "seq", "embed"), no_load, seeds, self._none_chosen(row))
        for period in self.periods:
            carry = self._run([next(stacks) for _ in range(period)], carry, row, execution)
        hidden = self.final_norm(carry.hidden if self.collapse is None else self.collapse(carry.hidden))
        if carry.load is None:
            return Output(hidden, None)
        return Output(hidden, self.spec.balance * imbalance(carry.load / len(routers), (offsets >= 0).sum(1)))

    def _none_chosen(self, row: RowContext) -> Chosen | None:
        for each in self.spec.attentions:
            if isinstance(each, LatentAttentionSpec) and each.top_k and each.indexer is None:
                chosen = jnp.full((*row.offsets.shape, min(each.top_k, row.cp.seq_len)), NONE, jnp.int32)
                return constrain(chosen, row.cp.mesh, "batch", "seq", None)
        return None

    def _run(self, pattern: list[Layer], carry: Carry, row: RowContext, execution: ExecutionConfig) -> Carry:
        """Go through all repeats of a pattern of layers. Each of `pattern` stacks the weights of its repeats.

        Layers that differ only in their window share a stack, but kernels and the ring need the window as a constant.
        So the repeats are grouped again, by their windows: gpt-oss's 24 layers become 12 iterations of two repeats.
        """
        repeats = zip(*(layer.numbers for layer in pattern), strict=True)
        windows = [tuple(row.cp.short_window(self.spec.layers[n].window) for n in repeat) for repeat in repeats]
        for run in find_runs(windows):
            stacks = jax.tree.map(partial(_by_iteration, run), pattern)
            carry = _scan(stacks, [windows[place[0]] for place in run], carry, row, execution)
        return carry


def _by_iteration(run: list[range], stack: Array) -> Array:
    """The run's part of a stack, as [iteration, repeat within it, …]."""
    return stack[run[0].start : run[0].stop].reshape(len(run[0]), len(run), *stack.shape[1:])


def _scan(
    pattern: list[Layer],
    windows: list[tuple[int | None, ...]],
    carry: Carry,
    row: RowContext,
    execution: ExecutionConfig,
) -> Carry:
    """`windows[repeat][place]` is the window of `pattern[place]` in that repeat of every iteration."""
    iterations = len(jax.tree.leaves(pattern)[0])
    is_whole_body = len(pattern) * len(windows) == 1 and iterations > 1

    # Unless a layer is the whole body of a loop, XLA would recompute it early, or keep what the forward pass made.
    @partial(jax.checkpoint, policy=execution.remat_policy(), prevent_cse=not is_whole_body, static_argnums=(2, 3))
    def apply(repeats: Layer, carry: Carry, repeat: int, window: int | None) -> Carry:
        layer = jax.tree.map(lambda weight: weight[repeat], repeats)
        return layer(carry, replace(row, window=window), execution)

    def iterate(carry: Carry, pattern: list[Layer]) -> tuple[Carry, None]:
        for repeat, its_windows in enumerate(windows):
            for repeats, window in zip(pattern, its_windows, strict=True):
                carry = apply(repeats, carry, repeat, window)
        return carry, None

    return jax.lax.scan(iterate, carry, pattern)[0]
