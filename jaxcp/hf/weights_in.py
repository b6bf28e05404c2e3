"""Reading safetensors straight into each device's shard."""

import re
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxcp.errors import UserError
from jaxcp.hf.families import Family
from jaxcp.hf.hub import ADAPTER_FILES, WEIGHT_FILES, locate
from jaxcp.hf.names import EXPERT_TABLE, HEAD, PEFT_PREFIX
from jaxcp.hf.source import ModelSource
from jaxcp.hf.tensor_files import DTYPES, Files, digest, index
from jaxcp.hf.token_tables import with_token_tables
from jaxcp.models.decoder import Decoder
from jaxcp.models.lora import IS_ADAPTER
from jaxcp.models.weights import ParameterSpec, is_trainable, map_weights, named_weights, with_weights

Bounds = tuple[tuple[int, int], ...]  # of a shard along a tensor's other axes, without its padding


class Pretrained:
    """A model's tensors, or an adapter's, checked against `model` from the files' headers."""

    def __init__(
        self, name: str, model: Decoder, family: type[Family], adapter: bool = False, source: ModelSource | None = None
    ) -> None:
        """`source` is given if these are the weights that it describes, which may have fewer tokens than `model`."""
        self._name, self._filter = name, is_trainable if adapter else nnx.Not(IS_ADAPTER)
        self._prefix = PEFT_PREFIX if adapter else ""
        if adapter:
            self.folder = locate("model.lora.path", name, ADAPTER_FILES)
        else:
            self.folder = locate("model.path", name, WEIGHT_FILES, source.revision if source else None)
        self._files = index(self.folder, "adapter_model" if adapter else "model")
        self.digest = digest(self._files)
        self._layout = family.checkpoint_layout.as_in(self._files)
        passed = (*self._layout.pass_through, *_prediction_layers(self._files, len(model.spec.layers)))
        self.pass_through = {
            tensor: self._files.pop(tensor) for tensor in list(self._files) if tensor.startswith(passed)
        }
        embedding, head = (self._layout.rename(self._stored(table)) for table in (model.embedding.spec.name, HEAD))
        if model.spec.tied and head in self._files:
            self._tie(embedding, head)
        if source and (source.untied or source.stored_vocab < model.spec.vocab):
            self._files = with_token_tables(self._files, embedding, head, model.spec.vocab, model.spec.tied)
        specs = [weight.spec for weight in named_weights(nnx.state(model, self._filter)).values()]
        parts = {name: self._layout.parts(self._stored(name), spec.shape) for spec in specs for name in spec.names}
        self._check({part: shape for its_parts in parts.values() for part, shape in its_parts.items()})
        self._check_expert_tables(model)
        self.dtypes = {tensor: DTYPES.get(self._files[next(iter(parts[tensor]))].dtype, "float32") for tensor in parts}

    def load(self, model: Decoder) -> Decoder:
        """A copy of `model` with the weights of these files. It may be on any mesh, or lack the last layers."""
        return with_weights(model, map_weights(lambda _, spec: self._array(spec), nnx.state(model, self._filter)))

    def _array(self, spec: ParameterSpec) -> jax.Array:
        """Only slices of rows are read lazily, so shards that have the same rows are filled together."""
        shape, lead = spec.sharding.shard_shape(spec.stored_shape), int(spec.layers is not None)
        groups: dict[tuple[int, int], dict[Bounds, list[jax.Device]]] = defaultdict(lambda: defaultdict(list))
        for device, at in spec.sharding.addressable_devices_indices_map(spec.stored_shape).items():
            rows, *rest = (part.indices(size)[:2] for part, size in zip((at or ())[lead:], spec.shape, strict=True))
            groups[rows][tuple(rest)].append(device)
        placed = []
        for (start, stop), devices in groups.items():
            shards = {bounds: np.zeros(shape, jnp.dtype(spec.dtype)) for bounds in devices}
            for layer, tensor in enumerate(spec.names if start < stop else ()):  # else these are all padding
                values = self._layout.read(self._stored(tensor), spec.shape, slice(start, stop), self._read)
                for bounds, shard in shards.items():
                    part = values[:, *(slice(*ends) for ends in bounds)]
                    shard[(layer,) * lead + tuple(map(slice, part.shape))] = part
            placed += [jax.device_put(shards[bounds], device) for bounds in devices for device in devices[bounds]]
        return jax.make_array_from_single_device_arrays(spec.stored_shape, spec.sharding, placed)

    def _read(self, tensor: str, rows: slice) -> np.ndarray:
        return self._files[tensor].read(rows)

    def _stored(self, name: str) -> str:
        return self._prefix + name.removeprefix(self._prefix)

    def _tie(self, embedding: str, name_of_head: str) -> None:
        head = self._files.pop(name_of_head)
        other = self._files.setdefault(embedding, head)
        if other != head and not np.array_equal(head.read(), other.read()):
            raise UserError(
                f"{self._name} has tie_word_embeddings, but its {HEAD} differs from its {embedding}. "
                "Set model.config.tie_word_embeddings=false to train both."
            )

    def _check_expert_tables(self, model: Decoder) -> None:
        for name in [name for name in self._files if name.endswith(EXPERT_TABLE)]:
            experts = model.spec.routers[0].experts
            if not np.isin(self._files[name].read(), range(experts)).all():
                raise UserError(f"In {self._name}, {name} names experts other than 0 to {experts - 1}.")

    def _check(self, shapes: dict[str, tuple[int, ...]]) -> None:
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
        for tensor, shape in shapes.items():
            stored = self._files[tensor]
            if stored.dtype not in (types := ("I64", "I32") if tensor.endswith(EXPERT_TABLE) else DTYPES):
                raise UserError(f"In {self._name}, {tensor} is {stored.dtype}. It must be one of {', '.join(types)}.")
            if stored.shape != shape:
                raise UserError(
                    f"In {self._name}, {tensor} has the shape {stored.shape}, and the config makes it {shape}. "
                    "Check its config.json and model.config."
                )


def _prediction_layers(files: Files, layers: int) -> list[str]:
    """The prefixes of the layers after the last, which predict further tokens for speculative decoding."""
    found = (re.fullmatch(r"(model\.layers\.(\d+)\.)eh_proj\.weight", name) for name in files)
    return [match[1] for match in found if match and int(match[2]) >= layers]
