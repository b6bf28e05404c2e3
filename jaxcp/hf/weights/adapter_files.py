"""An adapter as PEFT stores it: its config, and its tensors' names."""

import math
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcp.config.schema import LoraConfig
from jaxcp.errors import UserError, brief
from jaxcp.hf.config.description import describe_saved, family_of, is_wrapped, whole_layout
from jaxcp.hf.source import ModelSource
from jaxcp.hf.weights.expert_adapters import flattened, is_of_experts
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.hf.weights.names import HEAD, PEFT_PREFIX, embedding_name
from jaxcp.hf.weights.tensor_files import Tensors

THEIR_NAMES = {"alpha": "lora_alpha"} | {
    key: key
    for key in (
        "r",
        "target_modules",
        "target_parameters",
        "rank_pattern",
        "alpha_pattern",
        "use_rslora",
        "modules_to_save",
        "trainable_token_indices",
        "ensure_weight_tying",
    )
}
VISION_MODULES = (
    ".*vision_tower.*",
    ".*vision_model.*",
    ".*(vision|audio)_tower.*",
)  # these have projections of the same names as the language model's
WHOLE_CLASS = "auto_mapping"  # under this key, an adapter's config names a class that AutoModelForCausalLM doesn't load


def has_vision_in_peft(fields: dict[str, Any], adapter: dict[str, Any]) -> bool:
    """Whether the model that PEFT puts the adapter on has a vision encoder."""
    wrapper = family_of(fields).wrapper
    return WHOLE_CLASS in adapter or (wrapper is not None and wrapper.loads_whole and is_wrapped(fields))


def rank_and_scale(name: str, r: int, alpha: float, ranks: Any, alphas: Any, rslora: bool) -> tuple[int, float]:
    """For a module or a parameter. The first of the patterns that its name ends with counts."""
    rank, alpha = (
        next((x for pattern, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", name)), usual)
        for patterns, usual in ((ranks, r), (alphas, alpha))
    )
    return int(rank), alpha / (math.sqrt(rank) if rslora else rank)


def token_ids(indices: list[int] | dict[str, list[int]] | None, embedding: str) -> tuple[list[int], list[int]]:
    """`trainable_token_indices`, as the rows of the embedding, which has this module name, and those of the head."""
    if not isinstance(indices, dict):
        return indices or [], []
    by_module = {module.rpartition(".")[2]: ids for module, ids in indices.items()}
    for module in by_module.keys() - {embedding, "lm_head"}:
        raise UserError(f"model.lora.trainable_token_indices has {brief(module)}. Give {embedding} or lm_head.")
    return by_module.get(embedding, []), by_module.get("lm_head", [])


def adapter_config(lora: LoraConfig, source: ModelSource) -> dict[str, Any]:
    """Settings that are off are left out, since an older PEFT warns of keys that it doesn't know."""
    base = os.path.expanduser(source.name or "")
    settings = {their: getattr(lora, ours) for ours, their in THEIR_NAMES.items()}
    wrapper = source.family.wrapper if is_wrapped(source.fields) else None
    if wrapper and (wrapper.inseparable or source.spec.vision):
        settings[WHOLE_CLASS] = {"base_model_class": wrapper.architecture, "parent_library": "transformers"}
    if has_vision_in_peft(source.fields, settings) and isinstance(lora.target_modules, list):
        encoders = source.family.checkpoint_layout.pass_through
        matches = {each: sum(bool(re.fullmatch(each, x)) for x in encoders) for each in VISION_MODULES}
        settings["exclude_modules"] = max(matches, key=matches.__getitem__) if any(matches.values()) else None
    settings["revision"] = source.revision
    return {key: value for key, value in settings.items() if value} | {
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "peft_type": "LORA",
        "task_type": None if WHOLE_CLASS in settings else "CAUSAL_LM",
        "base_model_name_or_path": os.path.abspath(base) if os.path.isdir(base) else base,
        "target_modules": lora.target_modules,
        "lora_dropout": 0.0 if lora.target_parameters else lora.dropout,  # PEFT refuses to load the two together
        "bias": "none",
    }


def as_adapter(tensors: Tensors, fields: dict[str, Any], config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """From a model's trained tensors to those of an adapter's file. `fields` is the model's config.json.

    Where the base can be loaded with or without its vision encoder, a tensor gets its name in both classes. PEFT
    passes over the names that a model lacks, so with only one it would apply none of the adapter to the other class.
    """
    layouts = (
        [whole_layout(fields)] if has_vision_in_peft(fields, config) else [CheckpointLayout(), whole_layout(fields)]
    )
    for name, values in tensors:
        values = flattened(name, values, family_of(fields).checkpoint_layout) if is_of_experts(name) else values
        yield from {layout.rename(PEFT_PREFIX + name.removeprefix(PEFT_PREFIX)): values for layout in layouts}.items()
        if name == embedding_name(family_of(fields).names) and describe_saved(fields).tied:  # PEFT wants both
            yield PEFT_PREFIX + HEAD, values
