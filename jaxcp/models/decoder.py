"""The decoder: embedding, scanned stacks of layers, and a final norm. The objective applies the head."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxcp.cp.branches import Branches
from jaxcp.cp.context import CPContext
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.sparse.interface import NONE, Chosen
from jaxcp.models.adapters.dropout import Seeds
from jaxcp.models.decoder_layer import Carry, ExecutionConfig
from jaxcp.models.embedding import Head, TokenRows, look_up
from jaxcp.models.hyper_connections import Collapse
from jaxcp.models.layers import Hidden, RMSNorm
from jaxcp.models.moe.experts import imbalance
from jaxcp.models.row import RowContext, row_context
from jaxcp.models.spec import LatentAttentionSpec, ModelSpec
from jaxcp.models.stacks import build_stacks, patterns, run_pattern
from jaxcp.models.vision.encoder import VisionEncoder
from jaxcp.models.weights import ParameterFactory, Weight
from jaxcp.runtime.sharding import Placement, constrain


class Inputs(NamedTuple):
    """A batch as the decoder takes it. All arrays are in the order of the shards."""

    input_ids: Int[Array, "batch seq"]
    offsets: Int[Array, "batch seq"]  # how many tokens of its document precede each token; -1 for padding
    position_ids: Int[Array, "batch seq *axes"]
    earlier: tuple[Ranges, ...] = ()  # in a tree, what each token sees beside its own branch
    seeds: Seeds | None = None  # for dropout
    embeddings: Hidden | None = None  # in place of those of `input_ids`, where there are images
    added: tuple[Hidden, ...] = ()  # to the output of each of the first layers
    branches: Branches | None = None  # of a tree, for recurrent layers. It has whole rows


class Context(NamedTuple):
    cp: CPContext
    execution: ExecutionConfig


class Output(NamedTuple):
    hidden: Hidden
    balance_loss: Float[Array, " batch"] | None  # each row's, times its coefficient


class Decoder(nnx.Module):
    """It is built with shapes alone. `initialize` or `jaxcp.hf.weights.reading.Pretrained` gives it values."""

    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        params, table = ParameterFactory(placement), (("vocab", "embed"), (spec.vocab, spec.width))
        self.spec, fed = spec, len(spec.vision.taps) if spec.vision else 0
        self.embedding = params.weight(*table)
        self.layers, self.periods = build_stacks(spec, placement, lambda number: number < fed)
        self.vision = VisionEncoder(spec.vision, spec.width, placement) if spec.vision else None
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
        x = look_up(self.embedding, input_ids)
        if self.embedding_rows is not None:
            x = self.embedding_rows.substitute(x, input_ids)
        if self.spec.embedding_scale != 1:
            x = x.astype(jnp.float32) * self.spec.embedding_scale
        if self.spec.pad_id is None:
            return x
        return jnp.where((input_ids == self.spec.pad_id)[..., None], jax.lax.stop_gradient(x), x)

    def __call__(self, batch: Inputs, context: Context) -> Output:
        """The last hidden states."""
        (carry, row), routers = self.begin(batch, context), self.spec.routers
        for pattern in patterns(self.layers, self.periods):
            carry = run_pattern(self.spec, pattern, carry, row, context.execution, batch.added)
        if carry.load is None:
            return Output(self.finish(carry), None)
        balance = imbalance(carry.load / len(routers), (batch.offsets >= 0).sum(1))
        return Output(self.finish(carry), self.spec.balance * balance)

    def begin(self, batch: Inputs, context: Context, lengths: Array | None = None) -> tuple[Carry, RowContext]:
        """What the first layer takes."""
        (cp, execution), routers = context, self.spec.routers
        embeddings = self.embed(batch.input_ids) if batch.embeddings is None else batch.embeddings
        row = row_context(self.spec, cp, batch.offsets, batch.position_ids, lengths)
        row = replace(row, recurrence=execution.recurrence, sparse=execution.sparse, input_ids=batch.input_ids)
        row = replace(row, earlier=batch.earlier, branches=batch.branches)
        no_load = jnp.zeros((2, len(row.offsets), routers[0].experts)) if self.spec.balance and routers else None
        x = jnp.tile(embeddings.astype(execution.dtype), self.spec.streams.count if self.spec.streams else 1)
        return Carry(constrain(x, cp.mesh, "batch", "seq", "embed"), no_load, batch.seeds, self._none_chosen(row)), row

    def finish(self, carry: Carry) -> Hidden:
        return self.final_norm(carry.hidden if self.collapse is None else self.collapse(carry.hidden))

    def _none_chosen(self, row: RowContext) -> Chosen | None:
        for each in self.spec.attentions:
            if isinstance(each, LatentAttentionSpec) and each.top_k and each.indexer is None:
                chosen = jnp.full((*row.offsets.shape, min(each.top_k, row.cp.seq_len)), NONE, jnp.int32)
                return constrain(chosen, row.cp.mesh, "batch", "seq", None)
        return None
