"""Reading safetensors straight into each device's shard."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxcp.errors import UserError
from jaxcp.hf.families import Family
from jaxcp.hf.hub import ADAPTER_FILES, WEIGHT_FILES, locate
from jaxcp.hf.source import ModelSource
from jaxcp.hf.weights.expert_adapters import stacked_by_expert
from jaxcp.hf.weights.layout import CheckpointLayout
from jaxcp.hf.weights.names import EXPERT_TABLE, HEAD, PEFT_PREFIX
from jaxcp.hf.weights.nf4 import packed_as_nf4
from jaxcp.hf.weights.quantized import Quantized, index, unrounded
from jaxcp.hf.weights.tensor_files import DTYPES, Files, Rearranged
from jaxcp.hf.weights.token_tables import with_token_tables
from jaxcp.models.adapters.lora import IS_ADAPTER
from jaxcp.models.decoder import Decoder
from jaxcp.models.packing import Packing
from jaxcp.models.spec import AttentionSpec, ModelSpec
from jaxcp.models.weights import ParameterSpec, is_trainable, map_weights, named_weights, with_weights

Bounds = tuple[tuple[int, int], ...]  # of a shard along a tensor's other axes, without its padding


class Pretrained:
    """A model's tensors, or an adapter's, checked against `model` from the files' headers."""

    digest: str  # `open_run` sets it, since the processes take it together
    _last_rearranged: tuple[str, dict[str, np.ndarray]] = "", {}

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
        self.stem = "adapter_model" if adapter else "model"
        self._files = index(self.folder, self.stem)
        self._layout = family.checkpoint_layout.as_in(self._files)
        if adapter:  # it may have each tensor under the names of two classes
            twins = {name: self._layout.rename(name) for name in self._files}
            self._files = {
                name: x for name, x in self._files.items() if twins[name] == name or twins[name] not in twins
            }
        passed = (*self._layout.pass_through, *_prediction_layers(self._files, len(model.spec.layers)))
        passed += tuple(map(self._layout.rename, _unused_keys(model.spec)))
        specs = [weight.spec for weight in named_weights(nnx.state(model, self._filter)).values()]
        self._frozen = {name: spec.shape for spec in specs if spec.frozen for name in spec.names}
        used = {name for spec in specs for name in spec.names}
        self.pass_through = {
            name: self._files.pop(name) for name in list(self._files) if name.startswith(passed) and name not in used
        }
        embedding, head = (self._layout.rename(self._stored(table)) for table in (model.embedding.spec.name, HEAD))
        if model.spec.tied and head in self._files:
            self._tie(embedding, head)
        if source and (source.untied or source.stored_vocab < model.spec.vocab):
            self._files = with_token_tables(self._files, embedding, head, model.spec.vocab, model.spec.tied)
        if adapter:
            self._leave_out_encoders(used)
            self._files |= stacked_by_expert(self._files, self._layout, specs)
        parts = self._parts(specs)
        if self._layout.experts == "transposed" and not self._has(parts):  # transformers takes either way round
            self._layout = replace(self._layout, experts="fused")
            parts = self._parts(specs)
        self._check({part: shape for its_parts in parts.values() for part, shape in its_parts.items()})
        self._check_expert_tables(model)
        in_float32 = (name for spec in specs if spec.frozen and spec.dtype == "float32" for name in spec.names)
        self._files |= {part: unrounded(self._files[part]) for name in in_float32 for part in parts[name]}
        self.packings = {name: packing for name, own in parts.items() if (packing := self._packing(own))}
        self.used_in_compute_type = {name for spec in specs if spec.is_large for name in spec.names}
        if model.spec.embedding_scale != 1:  # its rows are scaled before they are rounded
            self.used_in_compute_type.discard(model.embedding.spec.name)
        if model.per_layer is not None:
            self.used_in_compute_type.discard(model.per_layer.table.spec.name)
        self.dtypes = {tensor: DTYPES.get(self._files[next(iter(parts[tensor]))].dtype, "float32") for tensor in parts}

    def load(self, model: Decoder, only: Any = ...) -> Decoder:
        """A copy of `model` with the weights of these files, or `only` some. It may be on any mesh, or lack layers."""
        wanted = nnx.state(model, nnx.All(self._filter, only))
        return with_weights(model, map_weights(lambda _, spec: self._array(spec), wanted))

    def untrained(self, layout: CheckpointLayout) -> Files:
        """The pass-through tensors and the frozen ones, as files of that layout have them."""
        files = dict(self.pass_through)
        for name, shape in self._frozen.items():
            own, wanted = self._layout.parts(name, shape), layout.parts(name, shape)
            if list(own.values()) == list(wanted.values()):
                files |= {new: self._files[old] for old, new in zip(own, wanted, strict=True)}
            else:
                parts, dtype = partial(self._rearranged, layout, name, shape), self._files[next(iter(own))].dtype
                files |= {new: Rearranged(parts, new, size, dtype) for new, size in wanted.items()}
        return files

    def _rearranged(self, layout: CheckpointLayout, name: str, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """The parts of one tensor are asked for in turn, so the last one's are kept."""
        if self._last_rearranged[0] != name:
            values = self._layout.read(name, shape, slice(None), self._read).astype(jnp.dtype(self.dtypes[name]))
            self._last_rearranged = name, dict(layout.write([(name, values)]))
        return self._last_rearranged[1]

    def _parts(self, specs: list[ParameterSpec]) -> dict[str, dict[str, tuple[int, ...]]]:
        return {name: self._layout.parts(self._stored(name), spec.shape) for spec in specs for name in spec.names}

    def _has(self, parts: dict[str, dict[str, tuple[int, ...]]]) -> bool:
        shapes = (pair for each in parts.values() for pair in each.items())
        return all(name in self._files and self._files[name].shape == shape for name, shape in shapes)

    def _packing(self, parts: dict[str, tuple[int, ...]]) -> Packing | None:
        """Blocks run along the rows of the model's tensor, so it can't be packed if its file has it transposed."""
        found = {x.packing if isinstance(x, Quantized) else None for x in map(self._files.get, parts)}
        is_turned = self._layout.experts == "transposed" and len(next(iter(parts.values()))) > 2
        return found.pop() if len(found) == 1 and not is_turned else None

    def _rows(self, name: str, spec: ParameterSpec, rows: slice) -> np.ndarray:
        """As they are stored on the devices."""
        if spec.packing is None:
            return self._layout.read(self._stored(name), spec.shape, rows, self._read)
        if spec.packing.code != "nf4":
            shape = *spec.shape[:-1], spec.packing.row_bytes(spec.shape[-1])
            return self._layout.read(name, shape, rows, self._read_packed)
        if len(spec.shape) == 2 and spec.packing.block < 64:  # a block spans rows
            return packed_as_nf4(self._layout.read(name, spec.shape, slice(None), self._read))[rows]
        return packed_as_nf4(self._layout.read(name, spec.shape, rows, self._read))

    def _read_packed(self, name: str, rows: slice) -> np.ndarray:
        tensor = self._files[name]
        assert isinstance(tensor, Quantized)
        return tensor.packed(rows)

    def _array(self, spec: ParameterSpec) -> jax.Array:
        """Only slices of rows are read lazily, so shards that have the same rows are filled together."""
        shape, lead = spec.sharding.shard_shape(spec.stored_shape), int(spec.layers is not None)
        sizes = (*spec.shape[:-1], spec.packing.row_bytes(spec.shape[-1])) if spec.packing else spec.shape
        groups: dict[tuple[int, int], dict[Bounds, list[jax.Device]]] = defaultdict(lambda: defaultdict(list))
        for device, at in spec.sharding.addressable_devices_indices_map(spec.stored_shape).items():
            rows, *rest = (part.indices(size)[:2] for part, size in zip((at or ())[lead:], sizes, strict=True))
            groups[rows][tuple(rest)].append(device)
        placed = []
        for (start, stop), devices in groups.items():
            shards = {bounds: np.zeros(shape, jnp.dtype(spec.stored_dtype)) for bounds in devices}
            for layer, tensor in enumerate(spec.names if start < stop else ()):  # else these are all padding
                values = self._rows(tensor, spec, slice(start, stop))
                for bounds, shard in shards.items():
                    part = values[:, *(slice(*ends) for ends in bounds)]
                    shard[(layer,) * lead + tuple(map(slice, part.shape))] = part
            placed += [jax.device_put(shards[bounds], device) for bounds in devices for device in devices[bounds]]
        return jax.make_array_from_single_device_arrays(spec.stored_shape, spec.sharding, placed)

    def _read(self, tensor: str, rows: slice) -> np.ndarray:
        return self._files[tensor].read(rows)

    def _stored(self, name: str) -> str:
        return self._prefix + name.removeprefix(self._prefix)

    def _leave_out_encoders(self, used: set[str]) -> None:
        """PEFT adapts an encoder's projections too, and training on text leaves those adapters without effect."""
        for name in [name for name in self._files if name not in used]:
            if name.removeprefix(PEFT_PREFIX).startswith(self._layout.pass_through):
                values = self._files.pop(name)
                if ".lora_A." not in name and values.read().any():
                    raise UserError(f"{self._name} has trained {name}, in an encoder that this run doesn't train.")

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


def _unused_keys(model: ModelSpec) -> list[str]:
    """Gemma 4 is published with projections for the keys and values of layers that reuse another's."""
    mixers = enumerate(layer.mixer for layer in model.layers)
    numbers = [number for number, mixer in mixers if isinstance(mixer, AttentionSpec) and mixer.reuses_keys]
    return [f"model.layers.{number}.self_attn.{part}" for number in numbers for part in ("k_", "v_")]


def _prediction_layers(files: Files, layers: int) -> list[str]:
    """The prefixes of the layers after the last, which predict further tokens for speculative decoding."""
    found = (re.fullmatch(r"(model\.layers\.(\d+)\.)eh_proj\.weight", name) for name in files)
    return [match[1] for match in found if match and int(match[2]) >= layers]
