"""The step's images: from a batch's pixels to the embeddings of its image tokens."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxcp.cp.context import CPContext
from jaxcp.cp.patches import to_tokens
from jaxcp.data.batch import Images
from jaxcp.models.adapters.dropout import patch_seeds
from jaxcp.models.decoder import Decoder, Inputs
from jaxcp.models.decoder_layer import ExecutionConfig
from jaxcp.models.layers import Hidden
from jaxcp.models.vision.encoder import Patches, VisionEncoder


def encode(
    vision: VisionEncoder, images: Images, patches: CPContext, execution: ExecutionConfig, seeds: Array | None
) -> list[Hidden]:
    """The encoder's results for each slot, in the order of the shards. `seeds` are those of whole rows of tokens."""
    pixels, *views = map(patches.from_contiguous, (images.pixels, images.starts, images.heights, images.widths))
    seeds = None if seeds is None else patch_seeds(seeds[:, :1], patches.index())
    return vision(pixels, Patches.of(patches, vision.spec.merge_size, *views), patches, execution, seeds)


def with_images(
    text: Inputs, model: Decoder, images: Images, features: list[Hidden], cp: CPContext, patches: CPContext
) -> Inputs:
    slots = cp.shard_replicated(images.slots, -1)
    delivered = to_tokens(patches, jnp.concatenate(features, axis=2), slots)
    own, *added = jnp.split(delivered, len(features), axis=2)
    if model.spec.vision and model.spec.vision.sections:
        by_axis = cp.shard_replicated(jnp.moveaxis(images.positions, 2, 0), 0)
        text = text._replace(position_ids=jnp.moveaxis(by_axis, 0, 2))
    embeddings = jnp.where(slots[..., None] < 0, model.embed(text.input_ids).astype(own.dtype), own)
    return text._replace(embeddings=embeddings, added=tuple(added))
