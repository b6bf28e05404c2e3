"""Adapters on routed experts, as PEFT's `target_parameters` stores them: each half is one matrix for all the experts.

    A   [experts, rank, in]    ⇄   [experts · rank, in]
    B   [experts, …, rank]     ⇄   [out, rank · experts]

PEFT wraps the experts' module once for each parameter, so with both, the first lies a `base_layer` further in.
"""

import re
from collections.abc import Iterable
from functools import partial

import numpy as np

from jaxcp.errors import UserError
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.hf.weights.names import PEFT_PREFIX
from jaxcp.hf.weights.tensor_files import Files, Rearranged, Tensor
from jaxcp.models.weights import ParameterSpec

_HALF = re.compile(r".*\.experts\.(base_layer\.)?lora_[AB]\.weight")


def is_of_experts(name: str) -> bool:
    return _HALF.fullmatch(name) is not None


def names_of_halves(parameter: str, is_inner: bool) -> tuple[str, str]:
    module = PEFT_PREFIX + parameter.rpartition(".")[0] + ".base_layer" * is_inner
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def flattened(name: str, half: np.ndarray, layout: CheckpointLayout) -> np.ndarray:
    if ".lora_A." in name:
        return half.reshape(-1, half.shape[-1])
    half = half.swapaxes(1, 2) if half.ndim == 4 and layout.experts == "interleaved" else half
    return np.moveaxis(half, 0, -1).reshape(-1, half.shape[-1] * len(half))


def by_expert(name: str, half: np.ndarray, shape: tuple[int, ...], layout: CheckpointLayout) -> np.ndarray:
    """The reverse. In `shape`, the rank may be -1."""
    if ".lora_A." in name:
        return half.reshape(shape)
    half = np.moveaxis(half.reshape(len(half), -1, shape[0]), -1, 0)
    if len(shape) == 4 and layout.experts == "interleaved":
        return half.reshape(shape[0], shape[2], shape[1], -1).swapaxes(1, 2)
    return half.reshape(shape)


def stacked_by_expert(files: Files, layout: CheckpointLayout, specs: Iterable[ParameterSpec]) -> Files:
    """Those of an adapter's tensors, in the shapes of the model's. One that doesn't fit is left, to be reported."""

    def read(name: str, stored: Tensor, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        return {name: by_expert(name, stored.read(), shape, layout)}

    if apart := next((name for name in files if re.search(r"\.experts\.\d+\.", name)), None):
        raise UserError(
            f"model.lora.path has {apart}, as adapters from before transformers 5 do. Load it in PEFT, which joins "
            "the experts, and save it again."
        )
    found: Files = {}
    for name, shape in (
        (layout.rename(x), spec.shape) for spec in specs if is_of_experts(spec.name) for x in spec.names
    ):
        if (stored := files.get(name)) and stored.shape == flattened(name, np.empty(shape, bool), layout).shape:
            found[name] = Rearranged(partial(read, name, stored, shape), name, shape, stored.dtype)
    return found
