"""The one test of whether two models are the same. It goes by what they hold, and not by where they lie."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxcp.checkpoints.manifest import DESCRIPTION, Manifest
from jaxcp.checkpoints.migration import UNRECORDED, has_moved, same_weights
from jaxcp.config.schema import Config, ModelConfig
from jaxcp.errors import brief
from jaxcp.hf.config.description import describe_saved, language_fields
from jaxcp.hf.hub import ADAPTER_CONFIG, read_json
from jaxcp.hf.weights.adapter_files import THEIR_NAMES
from jaxcp.hf.weights.writing import BASE_CONFIG
from jaxcp.models.decoder import Decoder
from jaxcp.models.spec import ModelSpec
from jaxcp.models.weights import named_weights
from jaxcp.runtime.sharding import Placement

_LORA_KEYS = {f"model.lora.{ours}": theirs for ours, theirs in THEIR_NAMES.items()}


class Differences(NamedTuple):
    adapter: list[str]  # in words
    settings: list[str]  # of config.json, in words; empty if the two mean the same
    tensors: bool  # whether the settings give the two other tensors, as more layers do and a longer RoPE doesn't
    base_weights: bool


class ModelIdentity(NamedTuple):
    """The model that a run starts from."""

    path: str | None  # `model.path`
    fields: dict[str, Any]  # its config.json
    digest: str | None  # of its weights; None from scratch
    lora: dict[str, Any]  # by dotted key

    @staticmethod
    def of_config(config: ModelConfig, fields: dict[str, Any], digest: str | None) -> "ModelIdentity":
        lora = {key: getattr(config.lora, key.rpartition(".")[2], None) for key in _LORA_KEYS}
        return ModelIdentity(config.path, fields, digest, lora)

    @staticmethod
    def of_checkpoint(folder: Path, manifest: Manifest) -> "ModelIdentity":
        config, fields = manifest.origin.config, read_json(folder / DESCRIPTION / "config.json")
        lora = {key: config.get(key) for key in _LORA_KEYS}
        return ModelIdentity(config.get("model.path"), fields, manifest.origin.weights, lora)

    @staticmethod
    def of_saved_model(folder: Path, path: str | None, digest: str | None) -> "ModelIdentity":
        adapter = read_json(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).exists() else {}
        fields = read_json(folder / (BASE_CONFIG if adapter else "config.json"))
        return ModelIdentity(path, fields, digest, {key: adapter.get(name) for key, name in _LORA_KEYS.items()})

    def differences(self, now: "ModelIdentity") -> Differences:
        old, new = describe_saved(self.fields), describe_saved(now.fields)
        old_fields, new_fields = language_fields(self.fields), language_fields(now.fields)
        settings = [] if old == new else changed(sorted(old_fields | new_fields), old_fields, new_fields)
        tensors = old != new and _tensor_shapes(old) != _tensor_shapes(new)
        adapter = changed(_LORA_KEYS, _comparable(self.lora), _comparable(now.lora))
        if self.digest == UNRECORDED:
            same_base = self.lies_at(now.path) or has_moved(self.path, now.path)
        else:
            same_base = same_weights(self.digest, now.digest)
        return Differences(adapter, settings, tensors, not same_base)

    def keep_adapter(self, config: Config) -> Config:
        """What `config` leaves to jaxcp is as in this model: the token rows, and whether experts have no adapter."""
        lora, kept = config.model.lora, dict[str, Any]()
        if lora is None or lora.path or not self.lora["model.lora.r"]:
            return config
        rows = self.lora["model.lora.trainable_token_indices"]
        if lora.trainable_token_indices is None and (rows or not config.model.add_tokens):
            kept["trainable_token_indices"] = rows or []
        if lora.target_parameters is None and not self.lora["model.lora.target_parameters"]:
            kept["target_parameters"] = []
        return config.changed(model={"lora": lora.model_copy(update=kept)})

    def lies_at(self, path: str | None) -> bool:
        own, other = (name and os.path.realpath(os.path.expanduser(name)) for name in (self.path, path))
        return own == other


def changed(keys: Iterable[str], then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    differing = (key for key in keys if then.get(key) != now.get(key))
    return [f"{key} was {brief(then.get(key))} and is now {brief(now.get(key))}" for key in differing]


def _comparable(lora: dict[str, Any]) -> dict[str, Any]:
    """The order of patterns matters."""
    return {key: list(x.items()) if key.endswith("_pattern") else x for key, x in lora.items() if x}


def _tensor_shapes(spec: ModelSpec) -> dict[tuple[str, int | None], tuple[int, ...]]:
    """By path and layer. How the layers are stacked may differ, as it does when only some get another RoPE."""
    weights = named_weights(Decoder(spec, Placement.nowhere()))
    return {
        (re.sub(r"^layers\.\d+", "", path), layer): weight.spec.shape
        for path, weight in weights.items()
        for layer in weight.spec.layers or [None]
    }
