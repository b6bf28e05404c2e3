"""The model that a config asks for: its `config.json` under the user's overrides, and what that means."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxcp.config.fields import listed
from jaxcp.config.schema import ModelConfig
from jaxcp.errors import UserError, explaining_os_errors
from jaxcp.hf.config.description import describe, family_of, language_fields
from jaxcp.hf.families import Family
from jaxcp.hf.hub import ADAPTER_CONFIG, DESCRIPTION_FILES, locate, read_json
from jaxcp.hf.tokenizer.tokenizer import find_tokenizer
from jaxcp.hf.vision.image_processor import ImageProcessor
from jaxcp.models.packing import Packing
from jaxcp.models.spec import ModelSpec


@dataclass(frozen=True)
class ModelSource:
    name: str | None  # `model.path`; None from scratch
    folder: Path | None
    fields: dict[str, Any]  # the config.json to save
    spec: ModelSpec
    revision: str | None
    stored_vocab: int  # the rows of the stored embedding, before tokens are added
    untied: bool = False  # the stored model is tied, and this one's head starts as a copy of the embedding
    untrained_tokens: tuple[int, ...] = ()  # that the run is to teach: added ones, and an unused end-of-turn token
    image_tokens: int = 0  # that a row has room for
    trains_vision: bool = True  # if the spec has one, and `model.freeze` leaves it
    quantization: dict[str, Any] = field(default_factory=dict)  # of the stored model
    packings: dict[str, Packing] | None = None  # of its tensors, once its files have been opened

    @property
    def language_fields(self) -> dict[str, Any]:
        return language_fields(self.fields)

    @property
    def family(self) -> type[Family]:
        return family_of(self.fields)

    @property
    def vision_names(self) -> dict[str, str]:
        wrapper = self.family.wrapper
        return wrapper.vision.names if wrapper and wrapper.vision else {}

    @property
    def vision_prefixes(self) -> tuple[str, ...]:
        """How the names of the vision encoder's tensors start."""
        return tuple({name.partition("{}")[0] for name in self.vision_names.values() if name.startswith("model.")})

    def with_vision(self, processor: ImageProcessor, image_tokens: int, trained: bool) -> "ModelSource":
        vision = (
            replace(processor.vision, normalization=processor.normalization()) if image_tokens else processor.vision
        )
        return replace(self, spec=replace(self.spec, vision=vision), image_tokens=image_tokens, trains_vision=trained)

    def overridden(self, **fields: Any) -> "ModelSource":
        saved, spec = describe(self.fields, fields)
        return replace(self, fields=saved, spec=replace(spec, vision=self.spec.vision))

    def stops(self) -> list[int]:
        """The tokens at which the stored model stops generating."""
        generation = self.folder / "generation_config.json" if self.folder else None
        configs = [read_json(generation)] if generation and generation.exists() else []
        found = (listed(config.get("eos_token_id")) for config in (*configs, self.language_fields, self.fields))
        return list(dict.fromkeys(token for tokens in found for token in tokens if type(token) is int))


@explaining_os_errors()
def open_source(config: ModelConfig) -> ModelSource:
    """Read and check the model's description. No weights are downloaded or read."""
    folder = None if config.path is None else locate("model.path", config.path, DESCRIPTION_FILES, config.revision)
    if folder is not None and (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        raise UserError(f"model.path is an adapter. Set it to the base model, and model.lora.path={config.path}.")
    own = None if folder is None else read_json(folder / "config.json")
    try:
        fields, spec = describe(own, config.config)
    except UserError as error:
        places = (folder and f"the config.json of {config.path}", config.config and "model.config")
        raise UserError(f"In {' with '.join(str(place) for place in places if place)}: {error}.") from None
    source = ModelSource(config.path, folder, fields, spec, config.revision, spec.vocab)
    given = language_fields(own or {}) | (own or {}) | config.config
    if isinstance(settings := given.get("quantization_config"), dict):
        source = replace(source, quantization=settings | {"expert_dtype": given.get("expert_dtype")})
    return _with_added_tokens(source, config) if config.add_tokens else source


def _with_added_tokens(source: ModelSource, config: ModelConfig) -> ModelSource:
    if (tokenizer := find_tokenizer(config, source.folder)) is None:
        raise UserError("model.add_tokens needs a tokenizer. Set model.tokenizer to a folder or a hub name.")
    ids = tokenizer.ids_of_added()
    source = replace(source, untrained_tokens=tuple(ids))
    if max(ids) < source.spec.vocab:
        return source
    if source.folder and any(router.hashed for router in source.spec.routers):
        raise UserError(
            f"model.add_tokens needs the id {max(ids)}, but the model's table of experts has only {source.spec.vocab} "
            "tokens. Use tokens that the vocabulary has reserved."
        )
    if (per_layer := source.spec.layer_embedding) and max(ids) >= per_layer.vocab:
        raise UserError(
            f"model.add_tokens needs the id {max(ids)}, but the model's per-layer embeddings have only "
            f"{per_layer.vocab} tokens. Use tokens that the vocabulary has reserved."
        )
    return source.overridden(vocab_size=max(ids) + 1)
