"""`model.freeze`: which tensors its patterns name, and a model in which whole stacks of them can be frozen."""

import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TypeVar

from jaxcp.errors import UserError, brief, did_you_mean
from jaxcp.hf.config.description import describe_vision, is_wrapped, whole_layout
from jaxcp.hf.source import ModelSource
from jaxcp.hf.weights.names import HEAD, name_weights
from jaxcp.models.decoder import Decoder
from jaxcp.models.spec import ModelSpec, VisionSpec
from jaxcp.models.weights import named_weights

Stacked = TypeVar("Stacked", ModelSpec, VisionSpec)


def frozen_tensors(patterns: list[str], model: Decoder, source: ModelSource) -> set[str]:
    """A tensor answers to its name in the language model, and to that in the whole model. A vision encoder with no
    images to learn from is frozen too."""
    own = [name for weight in named_weights(model).values() for name in weight.spec.names]
    frozen = set() if source.trains_vision else {name for name in own if name.startswith(source.vision_prefixes)}
    if not patterns:
        return frozen
    whole = whole_layout(source.fields)
    names = {whole.rename(name): name for name in own} | {name: name for name in (*own, *_not_in_model(model, source))}
    if model.spec.tied:  # the head is the embedding, as in PyTorch
        names[HEAD] = model.embedding.spec.name
    for pattern in patterns:
        found = next(filter(None, (list(filter(test, names)) for test in _readings(pattern))), None)
        if found is None:
            modules = {part for name in names for part in name.split(".") if not part.isdigit()}
            raise UserError(
                f"model.freeze has {brief(pattern)}, which names no tensor. They have names such as "
                f"{next(iter(names))}.{did_you_mean(pattern.strip('*.'), modules)}"
            )
        frozen.update(names[name] for name in found)
    return frozen.intersection(own)


def _not_in_model(model: Decoder, source: ModelSource) -> list[str]:
    """In a run on text, a pattern may name the vision encoder, which is then only copied."""
    names = [f"{prefix}weight" for prefix in source.family.checkpoint_layout.pass_through]
    if source.vision_names and is_wrapped(source.fields) and model.vision is None:
        with suppress(UserError):
            whole = Decoder(
                replace(model.spec, vision=describe_vision(source.fields)[1]), model.embedding.spec.placement
            )
            name_weights(whole, source.family.names, source.vision_names)
            names += [name for weight in named_weights(whole).values() for name in weight.spec.names]
    return names


def _readings(pattern: str) -> list[Callable[[str], object]]:
    """As the name of a module, as a glob, and as a regular expression."""
    if re.fullmatch(r"[\w.]+", pattern):
        return [lambda name: f".{pattern.strip('.')}." in f".{name}."]
    readings: list[Callable[[str], object]] = [
        lambda name: fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
    ]
    try:
        return [*readings, re.compile(pattern).search]
    except re.error:  # a glob that begins with a star is none
        return readings


def with_stacks_split(model: Decoder, marked: Mapping[str, Hashable]) -> ModelSpec:
    """The model's description, in which layers share a stack only if the same tensors have the same marks."""

    def split(spec: Stacked, path: str) -> Stacked:
        marks: list[set[Hashable]] = [set() for _ in spec.layers]
        for weight in (weight for at, weight in named_weights(model).items() if at.startswith(path)):
            for number, name in zip(weight.spec.layers or (), weight.spec.names, strict=True):
                marks[number] |= {(weight.spec.name, marked[name])} if name in marked else set()
        return replace(
            spec, layers=tuple(replace(x, marks=frozenset(y)) for x, y in zip(spec.layers, marks, strict=True))
        )

    vision = model.spec.vision
    return replace(split(model.spec, "layers."), vision=vision and split(vision, "vision.layers."))
