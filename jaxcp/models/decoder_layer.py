"""One layer of the decoder: its two halves, their norms, and the residual path round them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxcp.kernels.base import ALWAYS_KEPT, ATTENTION, PROJECTION
from jaxcp.kernels.experts.interface import ExpertKernel
from jaxcp.kernels.experts.xla import XlaExperts
from jaxcp.kernels.recurrence.interface import RecurrenceKernel
from jaxcp.kernels.recurrence.xla import XlaRecurrence
from jaxcp.kernels.sparse.interface import Chosen, SparseKernel
from jaxcp.kernels.sparse.xla import XlaSparse
from jaxcp.models.adapters.dropout import Seeds, next_seeds
from jaxcp.models.adapters.lora import with_dropout
from jaxcp.models.hyper_connections import GatedStreams, HyperConnection, Streams
from jaxcp.models.layer_embedding import EmbeddingGate
from jaxcp.models.layers import FeedForward, Hidden, LayerNorm, RMSNorm
from jaxcp.models.mixers.attention import Attention, KeptKeys
from jaxcp.models.mixers.compressed_attention import CompressedAttention
from jaxcp.models.mixers.latent_attention import LatentAttention
from jaxcp.models.mixers.recurrent import DeltaNet, Mamba
from jaxcp.models.moe.experts import Experts, Load
from jaxcp.models.row import RowContext
from jaxcp.models.spec import (
    AttentionSpec,
    CompressedAttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    FeedForwardSpec,
    GatedStreamsSpec,
    LatentAttentionSpec,
    LayerSpec,
    MambaSpec,
    ModelSpec,
    StreamsSpec,
    VisionSpec,
)
from jaxcp.models.weights import ParameterFactory

_MODULES: dict[type, Callable[..., Any]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    CompressedAttentionSpec: CompressedAttention,
    DeltaNetSpec: DeltaNet,
    MambaSpec: Mamba,
    FeedForwardSpec: FeedForward,
    ExpertsSpec: Experts,
}
_LAYER_INPUT = "layer_input"
Norm = RMSNorm | LayerNorm


@dataclass(frozen=True)
class ExecutionConfig:
    """How the decoder is computed, as opposed to what it computes."""

    dtype: DTypeLike = jnp.float32
    checkpointing: bool = False
    kept_layers: int = 0  # the last so many of the decoder are left out of checkpointing
    offload: bool = False  # what checkpointing keeps goes to host memory
    recompute_attention: bool = False  # checkpointing doesn't keep attention's output
    feed_forward_tokens: int = 16384  # on a device at a time, under checkpointing
    experts: ExpertKernel = field(default_factory=XlaExperts)
    recurrence: RecurrenceKernel = field(default_factory=XlaRecurrence)
    sparse: SparseKernel = field(default_factory=XlaSparse)

    def remat_policy(self) -> Callable[..., Any]:
        """Norms, rotations and activations are always computed again: they cost little time and much memory."""
        kept = [ALWAYS_KEPT] if self.recompute_attention else [ALWAYS_KEPT, ATTENTION]
        if self.offload:
            return jax.checkpoint_policies.save_and_offload_only_these_names(
                names_which_can_be_saved=[],
                names_which_can_be_offloaded=[_LAYER_INPUT, *kept],
                offload_src="device",
                offload_dst="pinned_host",
            )
        return jax.checkpoint_policies.save_only_these_names(*(kept if self.checkpointing else [*kept, PROJECTION]))


class Carry(NamedTuple):
    """What one layer passes to the next."""

    hidden: Hidden
    load: Load | None  # the sum of the routers' loads so far, if the load-balancing loss is on
    seeds: Seeds | None  # for this layer's dropout, if there is any
    chosen: Chosen | None = None  # the last indexer's keys, if later layers reuse them
    keys: KeptKeys = {}  # that later layers attend to

    @property
    def floats(self) -> dict[str, Any]:
        """The fields that have a gradient."""
        return {"hidden": self.hidden, "load": self.load, "keys": self.keys}


class Layer(nnx.Module):
    def __init__(self, params: ParameterFactory, model: ModelSpec | VisionSpec, spec: LayerSpec) -> None:
        mixer, feed_forward = spec.mixer, spec.feed_forward

        def norm(present: object) -> Norm | None:
            if present and model.norm.centered:
                return LayerNorm(params, model.width, model.norm.eps)
            return RMSNorm(params, model.width, model.norm) if present else None

        def streams(present: object) -> Streams | None:
            if present and isinstance(model.streams, GatedStreamsSpec):
                return GatedStreams(params, model.width, model.streams, model.norm, adds=True)
            return (
                HyperConnection(params, model.width, model.streams, model.norm)
                if present and isinstance(model.streams, StreamsSpec)
                else None
            )

        self.mixer_norm, self.mixer_out_norm = norm(mixer and spec.norm_inputs), norm(mixer and spec.norm_outputs)
        self.mixer = _MODULES[type(mixer)](params, model.width, mixer, model.norm) if mixer else None
        norms_itself = isinstance(feed_forward, ExpertsSpec) and feed_forward.norm
        self.feed_forward_norm = norm(feed_forward and spec.norm_inputs and not norms_itself)
        self.feed_forward_out_norm = norm(feed_forward and spec.norm_outputs)
        self.feed_forward = _MODULES[type(feed_forward)](params, model.width, feed_forward) if feed_forward else None
        self.mixer_streams, self.feed_forward_streams = streams(mixer), streams(feed_forward)
        dim = spec.embedding_dim
        self.embedding_gate = EmbeddingGate(params, model.width, dim, model.norm) if dim else None
        self.layer_scalar = params.weight((None,), (1,), "ones", buffer=True) if spec.scaled else None
        self.numbers: range = params.layers or range(0)

    def __call__(
        self, carry: Carry, row: RowContext, execution: ExecutionConfig, embedding: Hidden | None = None
    ) -> Carry:
        carry = carry._replace(hidden=checkpoint_name(carry.hidden, _LAYER_INPUT))
        if self.mixer is not None:
            carry = self._mix(self.mixer, carry, row)
        if self.feed_forward is not None:
            carry = self._feed_forward(self.feed_forward, carry, row, execution)
        hidden = carry.hidden
        if self.embedding_gate is not None and embedding is not None:
            hidden += with_dropout(self.embedding_gate, carry.seeds)(hidden, embedding)
        if self.layer_scalar is not None:
            hidden = (hidden * jax.lax.stop_gradient(self.layer_scalar.fetch()[0])).astype(hidden.dtype)
        return carry._replace(hidden=hidden, seeds=None if carry.seeds is None else next_seeds(carry.seeds))

    def _mix(self, mixer: Any, carry: Carry, row: RowContext) -> Carry:
        x, join = _branch(self.mixer_streams, self.mixer_norm, self.mixer_out_norm, row, carry.hidden, carry.seeds)
        seeds = carry.seeds
        recurrent = isinstance(mixer, DeltaNet | Mamba)  # these take the tokens in the order of the text
        mixer = with_dropout(mixer, row.cp.to_contiguous(seeds) if recurrent and seeds is not None else seeds)
        if isinstance(mixer, Attention):
            y, keys = mixer(x, row, carry.keys)
            return carry._replace(hidden=join(y), keys=keys)
        if not isinstance(mixer, LatentAttention):
            return carry._replace(hidden=join(mixer(x, row)))
        y, chosen = mixer(x, row, checkpoint_name(carry.chosen, _LAYER_INPUT))
        return carry._replace(hidden=join(y), chosen=None if carry.chosen is None else chosen)

    def _feed_forward(self, feed_forward: Any, carry: Carry, row: RowContext, execution: ExecutionConfig) -> Carry:
        branch = partial(_branch, self.feed_forward_streams, self.feed_forward_norm, self.feed_forward_out_norm, row)
        if isinstance(feed_forward, Experts):  # they take their tokens in tiles anyway
            x, join = branch(carry.hidden, carry.seeds)
            y, load = with_dropout(feed_forward, carry.seeds)(x, row.offsets >= 0, execution.experts, row.input_ids)
            return carry._replace(hidden=join(y), load=None if carry.load is None else carry.load + load)

        def dense(hidden: Hidden, seeds: Seeds | None) -> Hidden:
            x, join = branch(hidden, seeds)
            return join(with_dropout(feed_forward, seeds)(x))

        # Its wide activations are computed again anyway under checkpointing, so doing that in pieces adds no work.
        if execution.checkpointing:
            dense = partial(row.cp.in_pieces, dense, execution.feed_forward_tokens)
        return carry._replace(hidden=dense(carry.hidden, carry.seeds))


def _branch(
    streams: Streams | None,
    before: Norm | None,
    after: Norm | None,
    row: RowContext,
    hidden: Hidden,
    seeds: Seeds | None,
) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
    """The input of one half of a layer, and the function that joins its output to the residual path."""
    if streams is None:
        return _through(before, hidden), lambda y: hidden + _through(after, y)
    x, mixing = with_dropout(streams, seeds).branch(hidden, row.sparse)
    return _through(before, x), lambda y: mixing.add(_through(after, y))


def _through(norm: Norm | None, x: Hidden) -> Hidden:
    return x if norm is None else norm(x)
