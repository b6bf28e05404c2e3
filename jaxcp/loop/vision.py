"""Whether a command uses the model's vision encoder, and whether it trains it. The data decides."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxcp.checkpoints.manifest import read_manifest
from jaxcp.checkpoints.names import MANIFEST
from jaxcp.config.schema import Config
from jaxcp.hf.hub import ADAPTER_CONFIG, ADAPTER_FILES, locate
from jaxcp.hf.source import ModelSource
from jaxcp.hf.vision.image_processor import ImageProcessor
from jaxcp.hf.weights.names import PEFT_PREFIX
from jaxcp.hf.weights.quantized import index


def with_vision_if_needed(
    source: ModelSource, processor: ImageProcessor | None, config: Config, image_tokens: Mapping[str, int],
    weights: Path | None = None,
) -> ModelSource:  # fmt: skip
    """`image_tokens` are those of each split's fullest row. `weights` is a checkpoint or model that is to be scored.

    With no training data at hand, `data.image_tokens` says whether there will be images.
    """
    if processor is None:
        return source
    asked, most, lora = config.data.image_tokens or 0, max(image_tokens.values(), default=0), config.model.lora
    trained = bool(image_tokens.get("train", asked or most)) or source.folder is None
    if weights is not None and ((weights / MANIFEST).exists() or (weights / ADAPTER_CONFIG).exists()):
        trained = _has_vision(source, _tensors_of(weights))
    elif lora and lora.path:
        trained = _has_vision(source, _tensors_of(locate("model.lora.path", lora.path, ADAPTER_FILES)))
    room = most if "train" in image_tokens else max(asked, most)
    return source.with_vision(processor, min(room, config.data.seq_len), trained) if trained or room else source


def _tensors_of(folder: Path) -> Iterable[str]:
    return read_manifest(folder).stacks if (folder / MANIFEST).exists() else index(folder, "adapter_model")


def _has_vision(source: ModelSource, tensors: Iterable[str]) -> bool:
    return any(name.removeprefix(PEFT_PREFIX).startswith(source.vision_prefixes) for name in tensors)
