"""The Hugging Face folder that a run leaves: a model or an adapter, with its config and tokenizer."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxcp.config.fields import listed
from jaxcp.config.schema import ModelConfig
from jaxcp.hf.config.description import language_fields, published_layout
from jaxcp.hf.config.rope import ROPE_KEYS, full_attention_settings
from jaxcp.hf.hub import ADAPTER_CONFIG, IN_NF4, PASSED_ON, copy_files, read_json, write_json
from jaxcp.hf.source import ModelSource
from jaxcp.hf.tokenizer.saving import save_tokenizer
from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from jaxcp.hf.vision.image_processor import ImageProcessor
from jaxcp.hf.weights.adapter_files import adapter_config
from jaxcp.hf.weights.reading import Pretrained
from jaxcp.hf.weights.tensor_files import Files, Tensors
from jaxcp.hf.weights.writing import as_published, cast, write_weights


@dataclass(frozen=True)
class SavedModel:
    config: ModelConfig
    source: ModelSource
    tokenizer: Tokenizer | None
    pretrained: Pretrained | None
    stops: Sequence[int] = ()  # the tokens that end the replies which it was trained on, the usual one first
    processor: ImageProcessor | None = None
    in_nf4: Sequence[str] = ()  # the base model's tensors that the run rounds

    def dtype(self, tensor: str) -> str:
        """Of a trained tensor. It is rounded only as the run rounds it, and only if the source has that type too."""
        config, source = self.config, self.pretrained
        if config.save_dtype != "auto":
            return config.save_dtype
        if config.lora or source is None or tensor not in source.used_in_compute_type:
            return "float32"
        return config.dtype if config.dtype == source.dtypes[tensor] else "float32"

    @property
    def pass_through(self) -> Files:
        """The source's tensors that are not trained, such as a vision encoder. An adapter leaves them in its base."""
        return (
            self.pretrained.untrained(published_layout(self.source.fields))
            if self.pretrained and not self.config.lora
            else {}
        )

    def write(self, folder: Path, tensors: Tensors) -> None:
        self.write_description(folder)
        published = as_published(folder, cast(tensors, self.dtype), self.pass_through)
        write_weights(folder, published, self.config.save_dtype)

    def write_description(self, folder: Path) -> None:
        """All of the folder but the weights."""
        source, tokenizer, fields = self.source, self.tokenizer, copy.deepcopy(self.source.fields)
        if tokenizer and not self.pretrained:  # or generation would stop at the family's usual EOS, not the one learned
            fields = tokenizer.special_ids() | fields
        folder.mkdir(exist_ok=True)
        if source.folder is not None:
            copy_files(source.folder, folder, PASSED_ON)
        if self.processor:
            self.processor.save(folder)
        if tokenizer:
            save_tokenizer(tokenizer, folder, next(iter(self.stops), None), self._extended_length())
        if tokenizer and self.stops:
            _stop_at(self.stops, folder / "generation_config.json", fields, tokenizer)
        write_json(folder / "config.json", fields)
        if self.config.lora:
            write_json(folder / ADAPTER_CONFIG, adapter_config(self.config.lora, source))
        if self.in_nf4:
            write_json(folder / IN_NF4, {"tensors": list(self.in_nf4)})

    def loading_warnings(self, folder: Path) -> Iterator[str]:
        fields, tokenizer = self.source.fields, self.tokenizer
        if self.config.lora and set(self.stops) - set(self.source.stops()):
            yield (
                "With the adapter, PEFT stops where the base model does. Give generate "
                f"eos_token_id={list(self.stops)}, or use jaxcp export --merge."
            )
        if tokenizer and self.config.tokenizer and not tokenizer.reads_like(Tokenizer("the saved model", folder)):
            yield (
                f"transformers gives a {fields['model_type']} model a tokenizer class that reads text "
                "unlike model.tokenizer. Load the saved one with PreTrainedTokenizerFast, not AutoTokenizer."
            )

    def _extended_length(self) -> int | None:
        """The positions that the model has, if the run has changed its RoPE or their number."""
        overrides = self.config.config | (self.config.config.get("text_config") or {})
        if not overrides.keys() & {"max_position_embeddings", *ROPE_KEYS}:
            return None
        rope = full_attention_settings(self.source.language_fields) if self.source.family.rope else {}
        by_yarn = rope["factor"] * rope["original_max_position_embeddings"] if rope.get("rope_type") == "yarn" else 0
        return max(self.source.spec.max_positions, int(by_yarn))


def _stop_at(ends: Sequence[int], generation: Path, fields: dict[str, Any], tokenizer: Tokenizer) -> None:
    """A base model stops only at its EOS, which the template may never write. Servers read either config."""
    settings = read_json(generation) if generation.exists() else {}
    before = settings.get("eos_token_id", language_fields(fields).get("eos_token_id"))
    if before is None:
        before = tokenizer.special_ids()["eos_token_id"]
    stops = [stop for stop in listed(before) if stop is not None]
    if new := [end for end in ends if end not in stops]:
        write_json(generation, settings | {"eos_token_id": [*new, *stops]})
    elif generation.exists() and "eos_token_id" not in settings:
        write_json(generation, settings | {"eos_token_id": stops})
    for config in (fields, language_fields(fields)):
        if ends[0] not in listed(config.get("eos_token_id")):
            config["eos_token_id"] = ends[0]  # some converters take no list here
