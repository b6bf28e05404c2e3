"""How checkpoint files lay out a model's tensors: under which prefix, and with the experts in which arrangement.

A model holds a layer's experts as [expert, input of the activation, inner, width] and [expert, width, inner]. Files:

    apart         a matrix for each expert and projection    experts.7.gate_proj.weight
    fused         gate above up, for all experts             experts.gate_up_proj    [expert, 2 · inner, width]
    transposed    the same, transposed unless it is square   experts.gate_up_proj    [expert, width, 2 · inner]
    interleaved   gate and up in turns, and transposed       experts.gate_up_proj    [expert, width, 2 · inner]
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from jaxcp.hf.weights.names import HEAD, PEFT_PREFIX
from jaxcp.hf.weights.tensor_files import Tensors

WRAPPED, TEXT_MODEL = "model.language_model.", "model.text_model."
LLAVA_VISION = ("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector.")
_OWN = "model."
_NESTED = "language_model.model."  # here the head is under language_model too
_PREFIXES = (WRAPPED, TEXT_MODEL, _NESTED, "backbone.", _OWN)
_EXPERTS = re.compile(r"(.*\.experts\.)((?:gate_up|up|down)_proj)(_bias)?")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class CheckpointLayout:
    prefix: str = _OWN
    experts: Literal["apart", "fused", "transposed", "interleaved"] = "apart"
    pass_through: tuple[str, ...] = ()  # how the names start of tensors that are no part of the language model
    modules: tuple[tuple[str, str], ...] = ()  # (a module's name in the model, its name in the files)
    variants: tuple[tuple[str, str], ...] = ()  # more of those, which some files have, but not the published ones

    def as_in(self, tensors: Collection[str]) -> "CheckpointLayout":
        """That of files which have these tensors. A family is published in one layout, and saved in several."""
        names = [name.removeprefix(PEFT_PREFIX) for name in tensors]
        names = [name for name in names if not name.startswith(self.pass_through)]
        prefix = next((prefix for prefix in _PREFIXES if any(name.startswith(prefix) for name in names)), self.prefix)
        pairs = (*self.modules, *self.variants)
        modules = tuple(pair for pair in pairs if any(f".{pair[1]}." in f".{name}." for name in names))
        if self.experts == "interleaved":
            return replace(self, prefix=prefix)
        layout = replace(self, prefix=prefix, modules=modules)
        if not any(map(_EXPERTS.fullmatch, names)):
            return replace(layout, experts="apart")
        return layout if self.experts == "transposed" else replace(layout, experts="fused")

    def rename(self, name: str) -> str:
        outer = PEFT_PREFIX if name.startswith(PEFT_PREFIX) else ""
        if name.removeprefix(outer).startswith(self.pass_through):  # a vision encoder's names are the same everywhere
            return name
        inner = self._rename_modules(name.removeprefix(outer))
        if inner.startswith(HEAD.removesuffix("weight")) and self.prefix == _NESTED:
            return outer + _NESTED.removesuffix(_OWN) + inner
        return outer + (self.prefix + inner.removeprefix(_OWN) if inner.startswith(_OWN) else inner)

    def parts(self, name: str, shape: Shape) -> dict[str, Shape]:
        """The files' tensors that hold this one of the model's."""
        return {part: values.shape for part, values in self._split(name, np.broadcast_to(False, shape))}

    def write(self, tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
        return (part for name, values in tensors for part in self._split(name, values))

    def read(self, name: str, shape: Shape, rows: slice, read: Callable[[str, slice], np.ndarray]) -> np.ndarray:
        """Part of the model's tensor, from `read`, which gives part of a file's. Both cut along the first axis."""
        name = self.rename(name)
        if not (found := _EXPERTS.fullmatch(name)):
            return read(name, rows)
        if self.experts == "apart":
            values = np.stack([read(part, slice(None)) for part in self._apart(found, range(shape[0])[rows])])
        else:
            values = read(name, rows)
        if self.experts == "transposed":
            values = _transposed(values)
        if self.experts == "interleaved":
            values = values if found[3] else values.swapaxes(1, 2)
            if found[2] == "gate_up_proj":
                values = values.reshape(len(values), -1, 2, *values.shape[2:]).swapaxes(1, 2)
        return values.reshape(-1, *shape[1:])

    def _split(self, name: str, values: np.ndarray) -> Tensors:
        name = self.rename(name)
        if not (found := _EXPERTS.fullmatch(name)):
            return [(name, values)]
        if self.experts == "apart":
            return zip(self._apart(found, range(len(values))), values.reshape(-1, *values.shape[-2:]), strict=True)
        if found[2] != "down_proj":
            values = values.swapaxes(1, 2) if self.experts == "interleaved" else values
            values = values.reshape(len(values), -1, *values.shape[3:])
        values = _transposed(values) if self.experts == "transposed" else values
        return [(name, values.swapaxes(1, 2) if self.experts == "interleaved" and not found[3] else values)]

    def _apart(self, fused: re.Match[str], experts: range) -> list[str]:
        projections = fused[2].removesuffix("_proj").split("_")
        names = (f"{fused[1]}{expert}.{projection}_proj.weight" for expert in experts for projection in projections)
        return list(map(self._rename_modules, names))

    def _rename_modules(self, name: str) -> str:
        name = f".{name}" if _EXPERTS.fullmatch(name) else f".{name}."  # fused experts keep the last part
        for own, theirs in self.modules:
            name = name.replace(f".{own}.", f".{theirs}.")
        return name.strip(".")


def _transposed(experts: np.ndarray) -> np.ndarray:
    """`transformers` goes by the shape, and so takes a square matrix as it is."""
    return experts if experts.shape[1] == experts.shape[2] else experts.swapaxes(1, 2)


def own_name(name: str) -> str:
    """An adapter's tensor, without PEFT's prefix and with the model's own."""
    name = name.removeprefix(PEFT_PREFIX)
    return next((_OWN + name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix)), name)
