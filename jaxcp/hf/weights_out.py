"""Writing a Hugging Face model folder, from tensors that come one at a time."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxcp.errors import one_line
from jaxcp.hf.adapter_files import as_adapter
from jaxcp.hf.description import language_fields, published_layout
from jaxcp.hf.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, write_json
from jaxcp.hf.names import CORRECTION_BIAS, EXPERT_TABLE
from jaxcp.hf.tensor_files import Files, Tensors, tensors_of

SHARD_BYTES = 2**30  # the most that is in host memory at once, unless one tensor is larger
BASE_CONFIG = "base_config.json"  # under its own name, transformers would take the adapter for a whole model


def cast(tensors: Tensors, dtype: Callable[[str], str]) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor in `dtype(its name)`. A router's correction bias stays exact, or it would choose other experts."""
    for name, values in tensors:
        if name.endswith(EXPERT_TABLE):  # a model holds it in float32
            values = values.astype(np.int64)
        exact = name.endswith((CORRECTION_BIAS, ".ffn.gate.bias")) or not jnp.issubdtype(values.dtype, jnp.floating)
        yield name, values if exact else values.astype(jnp.dtype(dtype(name)), copy=False)


def as_published(description: Path, tensors: Tensors, pass_through: Files) -> Tensors:
    """From a model's own tensors to those of its files. `description` is a folder as for `write_weights`."""
    fields = read_json(description / "config.json")
    if (description / ADAPTER_CONFIG).exists():
        return as_adapter(tensors, fields, read_json(description / ADAPTER_CONFIG))
    return chain(published_layout(fields).write(tensors), tensors_of(pass_through))


def write_weights(folder: Path, tensors: Tensors, shard_bytes: int = SHARD_BYTES) -> None:
    """Add the weights to a folder that has config.json, and for an adapter its config."""
    if (folder / ADAPTER_CONFIG).exists():
        (folder / "config.json").rename(folder / BASE_CONFIG)
        return _save(dict(tensors), folder / ADAPTER_WEIGHTS)
    dtype = write_shards(folder, "model", tensors, shard_bytes).most_common(1)[0][0]
    fields = read_json(folder / "config.json")
    for config in (fields, language_fields(fields)):
        config |= {"dtype": dtype, "torch_dtype": dtype}
        if config.get("output_router_logits"):  # transformers would add the balancing loss in evaluation too
            config["output_router_logits"] = False
    write_json(folder / "config.json", fields)


def write_shards(folder: Path, stem: str, tensors: Tensors, shard_bytes: int = SHARD_BYTES) -> Counter[str]:
    """Returns the bytes written in each type."""
    written: list[list[str]] = []
    sizes: Counter[str] = Counter()
    for shard in _shards(tensors, shard_bytes):
        _save(shard, folder / f"{len(written)}.partial")
        written.append(list(shard))
        for tensor in shard.values():
            sizes[tensor.dtype.name] += tensor.nbytes
        shard.clear()
    count = len(written)
    files = [f"{stem}{f'-{n + 1:05}-of-{count:05}' * (count > 1)}.safetensors" for n in range(count)]
    for n, file in enumerate(files):
        (folder / f"{n}.partial").rename(folder / file)
    if count > 1:
        places = {tensor: file for file, tensors in zip(files, written, strict=True) for tensor in tensors}
        listing = {"metadata": {"total_size": sizes.total()}, "weight_map": places}
        write_json(folder / f"{stem}.safetensors.index.json", listing)
    return sizes


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    try:
        # It writes a view's memory as it lies, so each tensor must be contiguous.
        save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, path, metadata={"format": "pt"})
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
