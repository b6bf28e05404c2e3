"""Reading safetensors straight into each device's shard."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from jaxcp.errors import UserError
from jaxcp.hf.hub import ADAPTER_FILES, WEIGHT_FILES, locate
from jaxcp.hf.names import EMBEDDING, HEAD, tensor_names
from jaxcp.hf.tensor_files import DTYPES, digest, index
from jaxcp.models.decoder import Decoder
from jaxcp.models.lora import is_adapter
from jaxcp.models.weights import Slot, fill, named_weights


class Pretrained:
    """A model's tensors, or an adapter's, checked against `model` from the files' headers."""

    def __init__(self, name: str, model: Decoder, adapter: bool = False) -> None:
        self._name, self._adapter = name, adapter
        if adapter:
            self._files = index(locate("model.lora.path", name, ADAPTER_FILES), "adapter_model")
        else:
            self._files = index(locate("model.path", name, WEIGHT_FILES))
        self.digest = digest(self._files)
        self._stored_as: dict[str, str] = {}
        if model.spec.tied and HEAD in self._files:
            self._tie()
        slots = {path: weight.slot for path, weight in named_weights(model).items() if self._has(path)}
        shapes = {tensor: slot.shape for path, slot in slots.items() for tensor in tensor_names(path, slot)}
        self._check_names(shapes)
        self.dtypes = {tensor: self._check_tensor(tensor, shape) for tensor, shape in shapes.items()}

    def load(self, model: Decoder) -> Decoder:
        """`model` may be on any mesh, or lack the last layers. Weights that are not in these files are None."""

        def value(path: str, slot: Slot) -> jax.Array | None:
            if not self._has(path):
                return None
            return jax.make_array_from_callback(slot.stored_shape, slot.sharding, partial(self._shard, path, slot))

        return fill(model, value)

    def _has(self, path: str) -> bool:
        return is_adapter(path) == self._adapter

    def _shard(self, path: str, slot: Slot, at: Any) -> np.ndarray:
        shard = np.zeros(slot.sharding.shard_shape(slot.stored_shape), jnp.dtype(slot.dtype))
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
        if header.get_dtype() not in DTYPES:
            raise UserError(
                f"In {self._name}, {tensor} is {header.get_dtype()}. It must be one of {', '.join(DTYPES)}."
            )
        if tuple(header.get_shape()) != shape:
            raise UserError(
                f"In {self._name}, {tensor} has the shape {tuple(header.get_shape())}, "
                f"and the config makes it {shape}. Check its config.json and model.config."
            )
        return DTYPES[header.get_dtype()]
