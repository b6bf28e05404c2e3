"""Writing a Hugging Face model folder, from tensors that come one at a time."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxcp.errors import one_line
from jaxcp.hf.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json

SHARD_BYTES = 2**30  # the most that is in host memory at once, unless one tensor is larger
BASE_CONFIG = "base_config.json"  # under its own name, transformers would take the adapter for a whole model

Tensors = Iterable[tuple[str, np.ndarray]]


def write_weights(folder: Path, tensors: Tensors, dtypes: Mapping[str, str], shard_bytes: int = SHARD_BYTES) -> None:
    """Add the weights, each in `dtypes[its name]`, to a folder that has config.json, and for an adapter its config."""
    # safetensors writes a view's memory as it lies, so each tensor must be contiguous.
    cast = ((name, np.ascontiguousarray(values, jnp.dtype(dtypes[name]))) for name, values in tensors)
    if (folder / ADAPTER_CONFIG).exists():
        (folder / "config.json").rename(folder / BASE_CONFIG)
        return _save(dict(cast), folder / ADAPTER_WEIGHTS)
    dtype = Counter(dtypes.values()).most_common(1)[0][0]
    write_json(folder / "config.json", read_json(folder / "config.json") | {"dtype": dtype, "torch_dtype": dtype})
    written: list[list[str]] = []
    total = 0
    for shard in _shards(cast, shard_bytes):
        _save(shard, folder / f"{len(written)}.partial")
        written.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    count = len(written)
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    for n, file in enumerate(files):
        (folder / f"{n}.partial").rename(folder / file)
    if count > 1:
        places = {tensor: file for file, tensors in zip(files, written, strict=True) for tensor in tensors}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(None, one_line(error)) from None
    shutil.copymode(next(path.parent.glob("*config.json")), path)  # safetensors writes for the owner alone


def _shards(tensors: Tensors, limit: int) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
