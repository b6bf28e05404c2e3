"""The FLOPs that a model needs, forward and backward. Padding, masked scores and recomputation count for nothing."""

import math
from collections import Counter
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxcp.data.batch import Batch
from jaxcp.data.tokenized import IGNORE
from jaxcp.kernels.attention.mask import document_offsets
from jaxcp.models.decoder import Decoder
from jaxcp.models.decoder_layer import Layer
from jaxcp.models.hyper_connections import Collapse
from jaxcp.models.layers import GroupedLinear, Linear
from jaxcp.models.mixers.recurrent import DeltaNet, Mamba, ShortConvolution
from jaxcp.models.moe.experts import Experts, Router
from jaxcp.models.spec import AnyAttention, AttentionSpec, LatentAttentionSpec, ModelSpec
from jaxcp.models.vision.encoder import VisionEncoder
from jaxcp.models.weights import Weight, named_weights


class Work(NamedTuple):
    """The size of a step, in arrays or in plain numbers."""

    tokens: Any
    labels: Any
    attention: Any  # pairs of a query and a key that it sees, times the queries' width, summed over the layers
    image_tokens: Any = 0


def count_work(batch: Batch, model: ModelSpec, for_patch_pairs: float = 0) -> Work:
    """A branch begins with a copy of a token, which doesn't count. One that copies the first token is a document."""
    offsets = document_offsets(batch.segment_ids)
    if batch.tree is not None:
        offsets = jnp.where((offsets < 0) | ((offsets == 0) & (batch.position_ids > 0)), -1, batch.position_ids)
    work = Work((offsets >= 0).sum(), (batch.targets != IGNORE).sum(), attention_work(offsets, model))
    if batch.images is None:
        return work
    in_view = (batch.images.heights * batch.images.widths).astype(jnp.float32)
    return work._replace(attention=work.attention + for_patch_pairs * in_view.sum(), image_tokens=(in_view > 0).sum())


def patch_pairs_work(model: Decoder) -> float:
    """The vision encoder's `Work.attention` for each pair of tokens in one view."""
    if (vision := model.vision) is None:
        return 0
    return len(vision.spec.layers) * vision.spec.width * vision.spec.merged**2 / (1 if _is_trained(vision) else 3)


def _is_trained(vision: VisionEncoder) -> bool:
    """Otherwise it has no backward pass."""
    return not all(weight.spec.frozen for weight in named_weights(vision).values())


def attention_work(offsets: Int[Array, "*rows seq"], model: ModelSpec) -> Float[Array, ""]:
    total = jnp.zeros(())
    for (spec, window), layers in Counter(model.attention_layers).items():
        total += float(layers) * _layer_work(offsets, spec, window)
    return total


def _layer_work(offsets: Int[Array, "*rows seq"], spec: AnyAttention, window: int | None) -> Float[Array, ""]:
    """A feature of an indexer takes 2 FLOPs for each candidate, a sixth of what one of attention takes."""
    if isinstance(spec, AttentionSpec) and spec.indexer and spec.group_size and spec.top_k:
        groups, rest = divmod(offsets + 1, spec.group_size)
        pairs = attended_pairs(groups - 1, spec.top_k) * spec.group_size + attended_pairs(rest - 1, None)
        choosing = attended_pairs(groups - 1, None) * (spec.indexer.heads * spec.indexer.head_dim / 6)
        return pairs * float(spec.heads * spec.head_dim) + choosing
    if isinstance(spec, AttentionSpec):
        return attended_pairs(offsets, window) * float(spec.heads * spec.head_dim)
    if isinstance(spec, LatentAttentionSpec):
        candidates, near, dim = offsets, 0.0, (spec.head_dim + spec.value_dim) / 2
    else:
        candidates = (offsets + 1) // spec.group_size - 1 if spec.group_size else jnp.full_like(offsets, -1)
        near, dim = attended_pairs(offsets, window), spec.head_dim  # type: ignore[assignment]
    scored = attended_pairs(candidates, None) * (spec.indexer.heads * spec.indexer.head_dim / 6) if spec.indexer else 0
    return (near + attended_pairs(candidates, spec.top_k)) * float(spec.heads * dim) + scored


def attended_pairs(offsets: Int[Array, "*rows seq"], window: int | None) -> Float[Array, ""]:
    """Documents of 3 and 5 tokens have 6 + 15. It is a float, since one long row has more than 2³¹."""
    return jnp.minimum((offsets + 1).astype(jnp.float32), float(window or math.inf)).sum()


def total_flops(rates: Work, work: Work) -> float:
    return sum(rate * amount for rate, amount in zip(rates, work, strict=True))


def flop_rates(model: Decoder) -> Work:
    """A weight takes 6 for each token that meets it, 4 if frozen or 2 in an indexer, and a pair 12 for each feature.

    Only labels meet the head, and a token meets only the experts that it chooses. A recurrence counts as it would run
    token by token: 6 for each number of its state, for each of writing, reading, and the delta rule's look-up.
    """

    def rate(weight: Weight) -> int:
        return (2 if weight.spec.constant else 4 if weight.spec.frozen else 6) * math.prod(weight.spec.full_shape)

    def per_token(module: object) -> int:
        match module:
            case Linear() | GroupedLinear() | Router() | ShortConvolution():
                return rate(module.weight)
            case Collapse():
                return rate(module.fn)
            case Experts(router=router, routed=routed):
                return (
                    sum(rate(weight) for weight in named_weights(routed).values() if weight.spec.is_matrix)
                    * router.spec.top_k
                    // router.spec.experts
                )
            case Layer(mixer=DeltaNet() | Mamba() as mixer):
                state = mixer.spec.values * mixer.spec.key_dim
                return (18 if isinstance(mixer, DeltaNet) else 12) * state * len(module.numbers)
        return 0

    def total(part: object) -> int:
        return sum(per_token(module) for _, module in nnx.iter_graph(part))

    if (vision := model.vision) is None:
        return Work(total((model.layers, model.collapse, model.per_layer)), rate(model.head), 12)
    per_patch = total(vision.layers) + rate(vision.patches.weight) // max(vision.spec.frames, 1)
    per_image_token = per_patch * vision.spec.merged + total((vision.merger, vision.taps))
    return Work(total(model.layers), rate(model.head), 12, per_image_token // (1 if _is_trained(vision) else 2))
