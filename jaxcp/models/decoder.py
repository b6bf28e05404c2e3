"""The decoder: embedding, a scanned stack of layers, and a final norm. The head is applied by the loss."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxcp.cp.attention import ATTENTION_OUTPUT
from jaxcp.cp.context import CPContext
from jaxcp.kernels.mask import Ranges, causal_ranges
from jaxcp.models.attention import Attention
from jaxcp.models.layers import PROJECTION, FeedForward, Hidden, RMSNorm
from jaxcp.models.rope import Rotation
from jaxcp.models.spec import ModelSpec
from jaxcp.models.weights import Shapes, Slot, Weight, fill, trained
from jaxcp.runtime.sharding import Placement, constrain

_LAYER_INPUT = "layer_input"


@dataclass(frozen=True)
class Execution:
    """How the decoder is computed, as opposed to what it computes."""

    dtype: DTypeLike = jnp.float32
    checkpointing: bool = False
    offload: bool = False  # what checkpointing keeps goes to host memory
    feed_forward_tokens: int = 16384  # on a device at a time, under checkpointing

    def remat_policy(self) -> Callable[..., Any]:
        """Norms, rotations and activations are always computed again: they cost little time and much memory."""
        if self.offload:
            return jax.checkpoint_policies.save_and_offload_only_these_names(
                names_which_can_be_saved=[],
                names_which_can_be_offloaded=[_LAYER_INPUT, ATTENTION_OUTPUT],
                offload_src="device",
                offload_dst="pinned_host",
            )
        kept = (ATTENTION_OUTPUT,) if self.checkpointing else (ATTENTION_OUTPUT, PROJECTION)
        return jax.checkpoint_policies.save_only_these_names(*kept)


class Layer(nnx.Module):
    def __init__(self, shapes: Shapes, spec: ModelSpec) -> None:
        self.mixer_norm = RMSNorm(shapes, spec.width, spec.norm_eps)
        self.mixer = Attention(shapes, spec.width, spec.mixer, spec.norm_eps)
        self.feed_forward_norm = RMSNorm(shapes, spec.width, spec.norm_eps)
        self.feed_forward = FeedForward(shapes, spec.width, spec.feed_forward)

    def __call__(self, x: Hidden, rotation: Rotation, ranges: Ranges, cp: CPContext, how: Execution) -> Hidden:
        def second_half(x: Hidden) -> Hidden:
            return x + self.feed_forward(self.feed_forward_norm(x))

        x = checkpoint_name(x, _LAYER_INPUT)
        x = x + self.mixer(self.mixer_norm(x), rotation, ranges, cp)
        # Its wide activations are computed again anyway under checkpointing, so doing that in pieces adds no work.
        return cp.in_pieces(second_half, x, how.feed_forward_tokens) if how.checkpointing else second_half(x)


class Decoder(nnx.Module):
    """It is built with shapes alone. `initialize` or `jaxcp.hf.weights_in.Pretrained` gives it values."""

    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        shapes, table = Shapes(placement), (("vocab", "embed"), (spec.vocab, spec.width))
        self.spec = spec
        self.embedding = shapes.weight(*table)
        self.layers = Layer(Shapes(placement, spec.layers), spec)
        self.norm = RMSNorm(shapes, spec.width, spec.norm_eps)
        self.untied_head = None if spec.tied else shapes.weight(*table)

    @property
    def head(self) -> Weight:
        return self.embedding if self.untied_head is None else self.untied_head

    def __call__(
        self, ids: Int[Array, "batch seq"], positions: Int[Array, "batch seq"], cp: CPContext, how: Execution
    ) -> Hidden:
        """The last hidden states of dealt tokens."""
        mixer = self.spec.mixer
        rotation, index = mixer.rope.rotation(positions, mixer.head_dim), cp.index()
        row = cp.layout.seq_len
        windows = jnp.array([min(window or row, row) for window in self.spec.windows])

        def apply(x: Hidden, scanned: tuple[Layer, Array]) -> tuple[Hidden, None]:
            layer, window = scanned
            return layer(x, rotation, causal_ranges(index, positions, window), cp, how), None

        body = jax.checkpoint(apply, policy=how.remat_policy(), prevent_cse=False)
        x = constrain(self._embed(ids).astype(how.dtype), cp.mesh, "batch", "seq", "embed")
        x, _ = jax.lax.scan(body, x, (self.layers, windows))
        return self.norm(x)

    def _embed(self, ids: Int[Array, "batch seq"]) -> Hidden:
        x = jnp.take(self.embedding.fetch(self.embedding.slot.dtype), ids, axis=0, mode="clip")
        if self.spec.pad_id is None:
            return x
        return jnp.where((ids == self.spec.pad_id)[..., None], jax.lax.stop_gradient(x), x)


def initialize(model: Decoder, seed: int, zeros: bool = True) -> Decoder:
    """Random values for the weights that are trained. They depend on the seed and not on the mesh."""

    def make(key: Array) -> Decoder:
        def value(path: str, slot: Slot) -> Array | None:
            if slot.frozen:
                return None
            if slot.init == "ones" or (zeros and slot.init == "zeros"):
                return slot.store(jnp.full(slot.full_shape, slot.init == "ones", jnp.float32))
            own = jax.random.fold_in(key, zlib.crc32(path.encode()))
            if slot.init == "uniform":  # torch's default for a linear layer
                return slot.store(jax.random.uniform(own, slot.full_shape, minval=-1) * slot.shape[-1] ** -0.5)
            values = jax.random.normal(own, slot.full_shape) * model.spec.init_std
            if path == "embedding" and model.spec.pad_id is not None:
                values = values.at[model.spec.pad_id].set(0)
            return slot.store(values)

        return fill(model, value)

    return jax.jit(make, out_shardings=trained(fill(model, lambda _, slot: slot.sharding)))(jax.random.key(seed))
