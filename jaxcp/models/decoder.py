"""The decoder: embedding, scanned stacks of layers, and a final norm. The objective applies the head."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxcp.cp.branches import Branches
from jaxcp.cp.context import CPContext
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.sparse.interface import NONE, Chosen
from jaxcp.models.adapters.dropout import Seeds
from jaxcp.models.adapters.lora import with_dropout
from jaxcp.models.decoder_layer import Carry, ExecutionConfig
from jaxcp.models.embedding import Head, TokenRows, look_up, without_gradient_at
from jaxcp.models.hyper_connections import Collapse, GatedStreams
from jaxcp.models.layer_embedding import LayerEmbeddings
from jaxcp.models.layers import Hidden, RMSNorm
from jaxcp.models.mixers.attention import KeptKeys
from jaxcp.models.moe.experts import imbalance
from jaxcp.models.row import RowContext, row_context
from jaxcp.models.spec import AttentionSpec, GatedStreamsSpec, LatentAttentionSpec, ModelSpec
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
        self.per_layer = LayerEmbeddings(params, spec, spec.layer_embedding) if spec.layer_embedding else None
        self.collapse: Collapse | GatedStreams | None
        if isinstance(spec.streams, GatedStreamsSpec):
            self.collapse, self.final_norm = GatedStreams(params, spec.width, spec.streams, spec.norm, adds=False), None
        else:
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
        return Head(self.head, self.embedding_rows if self.untied_head is None else self.head_rows, self.spec.logit_cap)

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
        return without_gradient_at(self.spec.pad_id, input_ids, x)

    def layer_embeddings(self, first: Carry, batch: Inputs) -> tuple[Hidden, ...]:
        """One for each layer, or none."""
        return (
            () if self.per_layer is None else with_dropout(self.per_layer, first.seeds)(first.hidden, batch.input_ids)
        )

    def __call__(self, batch: Inputs, context: Context) -> Output:
        """The last hidden states."""
        (carry, row), routers = self.begin(batch, context), self.spec.routers
        embeddings = self.layer_embeddings(carry, batch)
        for pattern in patterns(self.layers, self.periods):
            carry = run_pattern(self.spec, pattern, carry, row, context.execution, batch.added, embeddings)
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
        x = constrain(x, cp.mesh, "batch", "seq", "embed")
        return Carry(x, no_load, batch.seeds, self._none_chosen(row), self._no_keys(x)), row

    def finish(self, carry: Carry) -> Hidden:
        x = carry.hidden if self.collapse is None else with_dropout(self.collapse, carry.seeds)(carry.hidden)
        return x if self.final_norm is None else self.final_norm(x)

    def _no_keys(self, x: Hidden) -> KeptKeys:
        """A loop over layers can't change the form of what it carries, so the room is there from the start."""
        kept = {}
        for each in self.spec.attentions:
            if isinstance(each, AttentionSpec) and each.shared_keys is not None:
                zeros = jnp.zeros((*x.shape[:2], each.kv_heads, each.head_dim), x.dtype)
                kept[each.shared_keys] = (constrain(zeros, self.mesh, "batch", "seq"),) * 2
        return kept

    def _none_chosen(self, row: RowContext) -> Chosen | None:
        for each in self.spec.attentions:
            if isinstance(each, LatentAttentionSpec) and each.top_k and each.indexer is None:
                chosen = jnp.full((*row.offsets.shape, min(each.top_k, row.cp.seq_len)), NONE, jnp.int32)
                return constrain(chosen, row.cp.mesh, "batch", "seq", None)
        return None
