"""The vision encoder's part of a plan. It depends on the images, so `plan` reads data that has any."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import jax
import numpy as np

from jaxcp.config.schema import Config
from jaxcp.data.files.records import Reader
from jaxcp.data.files.sources import find_files
from jaxcp.data.images.rows import ImageRows
from jaxcp.data.images.store import tokens_of
from jaxcp.engine.engine import Engine
from jaxcp.engine.flops import Work, patch_pairs_work, total_flops
from jaxcp.engine.images import encode
from jaxcp.errors import UserError
from jaxcp.hf.source import ModelSource
from jaxcp.hf.vision.image_processor import ImageProcessor
from jaxcp.loop.reporting.console import Console
from jaxcp.loop.run import reader_for
from jaxcp.loop.vision import with_vision_if_needed
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import Weights, trainable, with_weights
from jaxcp.runtime.sharding import shard_count

ASSUMED_VIEW = 1024  # tokens in each image, where there is no data
_RECORDS_TO_SKIM = 1000


def source_with_images(config: Config, source: ModelSource, console: Console) -> tuple[ModelSource, list[int]]:
    """With the vision encoder if a run would use it, and the tokens of each view in the fullest row."""
    processor = ImageProcessor.of(source.fields, source.folder, config.data.image_processor)
    if processor is None or not _mentions_images(config):
        if processor and not config.data.image_tokens:
            console.say("images     none were found in the data, so this plan is for text. See data.image_tokens.")
        source = with_vision_if_needed(source, processor, config, {})
        whole, rest = divmod(source.image_tokens, ASSUMED_VIEW)
        return source, [ASSUMED_VIEW] * whole + [rest] * (rest > 0)
    reader, _, _ = reader_for(config, source, console)
    splits = {name: ImageRows(rows, processor) for name, rows in reader.read(("train", "eval")).items()}
    most = {name: int(split.tokens_by_row.max()) for name, split in splits.items()}
    fullest = splits[max(most, key=most.__getitem__)]
    views = fullest.placed(int(fullest.tokens_by_row.argmax()))[0]
    return with_vision_if_needed(source, processor, config, most), tokens_of(views).tolist()


def vision_work(engine: Engine, views: Sequence[int]) -> Work:
    """Of one row."""
    pairs = float(np.square(views, dtype=float).sum())
    return Work(0, 0, pairs * patch_pairs_work(engine.abstract_model), sum(views))


def vision_needs(engine: Engine, views: Sequence[int]) -> dict[str, float] | None:
    """What the busiest device does and holds for the vision encoder, in a step whose rows all have these views."""
    patches, images = engine.functions.patches, engine.functions.abstract_batch(engine.microbatch_size).images
    if patches is None or images is None or not views:
        return None
    layout, model = patches.layout, engine.abstract_model
    view_of_slot = np.pad(np.repeat(views, views), (0, images.starts.shape[1] - sum(views)))
    by_rank = layout.in_shard_order(view_of_slot[None]).reshape(layout.ranks, -1)
    work = (Work(0, 0, float(own.sum()) * patch_pairs_work(model), int((own > 0).sum())) for own in by_rank)
    rows = engine.batch_size / shard_count(engine.mesh, "batch") / shard_count(engine.mesh, "heads")

    def total(weights: Weights, model: Decoder, images: object) -> jax.Array:
        vision = with_weights(model, weights).vision
        return sum(x.astype("float32").sum() ** 2 for x in encode(vision, images, patches, engine.execution, None))  # type: ignore

    sizes = jax.jit(jax.value_and_grad(total)).lower(trainable(model), model, images).compile().memory_analysis()
    assert sizes is not None
    return {
        "image_tokens": sum(views),
        "flops_per_device": rows * max(total_flops(engine.flop_rates, each) for each in work),
        "activation_bytes": sizes.temp_size_in_bytes,
    }


def _mentions_images(config: Config) -> bool:
    """In the first records of each source that is on this machine."""
    for source in config.data.train or []:
        path = os.path.expanduser(source.path)
        with suppress(UserError):
            if os.path.exists(path) or any(sign in path for sign in "*?["):
                first = find_files("data.train", source, lambda _: None)[0]
                if any(_mentions(record) for _, record in islice(Reader(first).records(), _RECORDS_TO_SKIM)):
                    return True
    return False


def _mentions(value: object) -> bool:
    if isinstance(value, dict):
        named = any(str(key).lower() in ("image", "images", "image_url") and x for key, x in value.items())
        return named or value.get("type") == "image" or any(map(_mentions, value.values()))
    return isinstance(value, list) and any(_mentions(item) for item in value if isinstance(item, dict))
