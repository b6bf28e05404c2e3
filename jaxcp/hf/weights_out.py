"""Writing a Hugging Face model folder."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxcp.hf.names import tensor_names
from jaxcp.hf.source import ModelSource
from jaxcp.models.decoder import Decoder
from jaxcp.models.weights import named_weights

SHARD_BYTES = 4 * 2**30  # the most that is in host memory at once, unless one tensor is larger


def save_model(
    folder: Path, model: Decoder, source: ModelSource, dtypes: Mapping[str, str], shard_bytes: int = SHARD_BYTES
) -> None:
    """Write the weights, each in `dtypes[its name]`, with the config and the source's generation config."""
    folder.mkdir(parents=True, exist_ok=True)
    dtype = Counter(dtypes.values()).most_common(1)[0][0]
    _write_json(folder / "config.json", source.fields | {"dtype": dtype, "torch_dtype": dtype})
    if source.folder is not None and (generation := source.folder / "generation_config.json").exists():
        shutil.copyfile(generation, folder / generation.name)

    written: list[list[str]] = []
    total = 0
    for shard in _shards(_tensors(model, dtypes), shard_bytes):
        save_file(shard, folder / f"{len(written)}.partial", metadata={"format": "pt"})
        written.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    count = len(written)
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    for n, file in enumerate(files):
        shutil.copymode(folder / "config.json", folder / f"{n}.partial")  # safetensors writes for the owner alone
        (folder / f"{n}.partial").rename(folder / file)
    if count > 1:
        places = {tensor: file for file, tensors in zip(files, written, strict=True) for tensor in tensors}
        _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})


def _tensors(model: Decoder, dtypes: Mapping[str, str]) -> Iterator[tuple[str, np.ndarray]]:
    for path, weight in named_weights(model).items():
        slot, stored = weight.slot, weight.get_value()
        for layer, name in enumerate(tensor_names(path, slot)):
            padded = np.asarray(stored.copy() if slot.layers is None else stored[layer])  # an array keeps its host copy
            # safetensors writes a view's memory as it lies, so the tensor must be contiguous.
            yield name, np.ascontiguousarray(padded[tuple(map(slice, slot.shape))], jnp.dtype(dtypes[name]))


def _shards(tensors: Iterator[tuple[str, np.ndarray]], limit: int) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
