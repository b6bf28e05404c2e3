"""Reading safetensors straight into each device's shard."""

import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxcp.errors import UserError, brief, one_line
from jaxcp.hf.hub import WEIGHT_FILES, locate, read_json
from jaxcp.hf.names import EMBEDDING, HEAD, tensor_names
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import Slot, fill, named_weights

_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_SAMPLE = 2**15  # values from each end of a tensor that its digest covers


class Pretrained:
    """A model's tensors, checked against `model` from the files' headers."""

    def __init__(self, name: str, model: Decoder) -> None:
        self._name, self._model = name, model
        self._files = _index(locate("model.path", name, WEIGHT_FILES))
        self._stored_as: dict[str, str] = {}
        if model.spec.tied and HEAD in self._files:
            self._tie()
        slots = {path: weight.slot for path, weight in named_weights(model).items()}
        shapes = {tensor: slot.shape for path, slot in slots.items() for tensor in tensor_names(path, slot)}
        self._check_names(shapes)
        self.dtypes = {tensor: self._check_tensor(tensor, shape) for tensor, shape in shapes.items()}

    def digest(self) -> str:
        """Of both ends of every tensor: enough to tell two models apart, without reading either whole."""
        digest = hashlib.sha256()
        for tensor in sorted(self.dtypes):
            values = self._open(tensor)
            rows, *rest = values.get_shape()
            some = min(rows, -(-_SAMPLE // math.prod(rest)))
            for end in (values[:some], values[rows - some :]):
                digest.update(end.astype("<f4").tobytes())
        return digest.hexdigest()[:16]

    def load(self) -> Decoder:
        def value(path: str, slot: Slot) -> jax.Array:
            return jax.make_array_from_callback(
                slot.stored_shape, slot.sharding, lambda at: self._shard(path, slot, at)
            )

        return fill(self._model, value)

    def _shard(self, path: str, slot: Slot, at: Any) -> np.ndarray:
        shard = np.zeros(slot.sharding.shard_shape(slot.stored_shape), np.float32)
        layers, at = (shard[None], at) if slot.layers is None else (shard, at[1:])
        part = tuple(slice(*bounds.indices(size)[:2]) for bounds, size in zip(at, slot.shape, strict=True))
        if all(bounds.start < bounds.stop for bounds in part):  # else the shard is all padding
            for layer, tensor in zip(layers, tensor_names(path, slot), strict=True):
                values = self._open(tensor)[part[0]][:, *part[1:]]  # only slices of rows are read lazily
                layer[tuple(map(slice, values.shape))] = values
        return shard

    def _open(self, tensor: str) -> Any:
        """The file is mapped anew each time, so that the pages read don't pile up in the process."""
        return safe_open(self._files[tensor], "numpy").get_slice(self._stored_as.get(tensor, tensor))

    def _tie(self) -> None:
        if EMBEDDING not in self._files:
            self._files[EMBEDDING], self._stored_as[EMBEDDING] = self._files[HEAD], HEAD
        elif not np.array_equal(self._open(HEAD)[:], self._open(EMBEDDING)[:]):
            raise UserError(
                f"{self._name} has tie_word_embeddings, but its {HEAD} differs from its {EMBEDDING}. "
                "Set model.config.tie_word_embeddings=false to train both."
            )
        del self._files[HEAD]

    def _check_names(self, shapes: dict[str, tuple[int, ...]]) -> None:
        # Old checkpoints store RoPE's frequencies, which transformers too computes anew from the config.
        extra = [
            tensor for tensor in self._files if tensor not in shapes and not tensor.endswith("rotary_emb.inv_freq")
        ]
        missing = [tensor for tensor in shapes if tensor not in self._files]
        for tensors, fault in ((extra, "has tensors that its config has no place for"), (missing, "lacks tensors")):
            if tensors:
                more = f" and {len(tensors) - 3} more" if len(tensors) > 3 else ""
                raise UserError(
                    f"{self._name} {fault}: {', '.join(tensors[:3])}{more}. "
                    "Its weights, its config.json and model.config must describe the same model."
                )

    def _check_tensor(self, tensor: str, shape: tuple[int, ...]) -> str:
        header = self._open(tensor)
        if header.get_dtype() not in _DTYPES:
            raise UserError(
                f"In {self._name}, {tensor} is {header.get_dtype()}. It must be one of {', '.join(_DTYPES)}."
            )
        if tuple(header.get_shape()) != shape:
            raise UserError(
                f"In {self._name}, {tensor} has the shape {tuple(header.get_shape())}, "
                f"and the config makes it {shape}. Check its config.json and model.config."
            )
        return _DTYPES[header.get_dtype()]


def stored_tensors(folder: Path) -> tuple[dict[str, str], Iterator[tuple[str, np.ndarray]]]:
    """The type of each tensor in a folder that jaxcp saved, and the tensors one at a time."""
    files = _index(folder)
    dtypes = {name: _DTYPES[safe_open(file, "numpy").get_slice(name).get_dtype()] for name, file in files.items()}
    return dtypes, ((name, safe_open(file, "numpy").get_tensor(name)) for name, file in files.items())


def _index(folder: Path) -> dict[str, Path]:
    """The file that holds each tensor."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        files = [single]
    elif index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or any(name != os.path.basename(str(name)) for name in names.values()):
            raise UserError(f"{index} has the weight_map {brief(names)}. It must map tensors to files beside it.")
        files = [folder / name for name in sorted(set(names.values()))]
    else:
        raise UserError(
            f"{folder} has no {single.name} or {index.name}. jaxcp loads no pickle, such as pytorch_model.bin: "
            "save the model again with transformers' save_pretrained."
        )
    found: dict[str, Path] = {}
    for file in files:
        try:
            tensors = safe_open(file, "numpy").keys()
        except (OSError, SafetensorError) as error:
            raise UserError(f"Can't read {file}: {one_line(error)}. Download or copy it again.") from None
        for tensor in tensors:
            if found.setdefault(tensor, file) != file:
                raise UserError(f"{tensor} is in both {found[tensor]} and {file}. It must be in one.")
    return found
