"""Writing a Hugging Face model folder, from tensors that come one at a time."""

import shutil
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxcp.errors import one_line
from jaxcp.hf.config.description import language_fields, published_layout
from jaxcp.hf.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, write_json
from jaxcp.hf.weights.adapter_files import as_adapter
from jaxcp.hf.weights.names import CORRECTION_BIAS, EXPERT_TABLE
from jaxcp.hf.weights.tensor_files import DTYPES, Files, Tensors, tensors_of

SHARD_BYTES = 2**30  # the most that is in host memory at once, unless one tensor is larger
BASE_CONFIG = "base_config.json"  # under its own name, transformers would take the adapter for a whole model


def cast(tensors: Tensors, dtype: Callable[[str], str]) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor in `dtype(its name)`."""
    for name, values in tensors:
        if name.endswith(EXPERT_TABLE):  # a model holds it in float32
            values = values.astype(np.int64)
        yield name, values if _keeps_its_type(name, values) else values.astype(jnp.dtype(dtype(name)), copy=False)


def _keeps_its_type(name: str, values: np.ndarray) -> bool:
    """A router's correction bias stays exact, or it would choose other experts. `transformers` loads it so too."""
    return name.endswith((CORRECTION_BIAS, ".ffn.gate.bias")) or not jnp.issubdtype(values.dtype, jnp.floating)


def as_published(description: Path, tensors: Tensors, pass_through: Files) -> Tensors:
    """From a model's own tensors to those of its files. `description` is a folder as for `write_weights`."""
    fields = read_json(description / "config.json")
    if (description / ADAPTER_CONFIG).exists():
        return as_adapter(tensors, fields, read_json(description / ADAPTER_CONFIG))
    return chain(published_layout(fields).write(tensors), tensors_of(pass_through))


def write_weights(folder: Path, tensors: Tensors, dtype: str = "auto", shard_bytes: int = SHARD_BYTES) -> None:
    """Add the weights to a folder that has config.json, and for an adapter its config. `auto` keeps each one's type."""
    if dtype != "auto":
        tensors = cast(tensors, lambda _: dtype)
    if (folder / ADAPTER_CONFIG).exists():
        (folder / "config.json").rename(folder / BASE_CONFIG)
        return _save(dict(tensors), folder / ADAPTER_WEIGHTS)
    types = write_shards(folder, "model", tensors, shard_bytes) & set(DTYPES.values())
    loaded = types.pop() if len(types) == 1 else "float32"  # transformers casts every tensor to the config's type
    fields = read_json(folder / "config.json")
    for config in (fields, language_fields(fields)):
        config |= {"dtype": loaded, "torch_dtype": loaded}
        if config.get("output_router_logits"):  # transformers would add the balancing loss in evaluation too
            config["output_router_logits"] = False
    write_json(folder / "config.json", fields)


def write_shards(folder: Path, stem: str, tensors: Tensors, shard_bytes: int = SHARD_BYTES) -> set[str]:
    """Returns the types of the tensors that `cast` could change."""
    written: list[list[str]] = []
    types: set[str] = set()
    size = 0
    for shard in _shards(tensors, shard_bytes):
        _save(shard, folder / f"{len(written)}.partial")
        written.append(list(shard))
        types |= {values.dtype.name for name, values in shard.items() if not _keeps_its_type(name, values)}
        size += sum(values.nbytes for values in shard.values())
        shard.clear()
    count = len(written)
    files = [f"{stem}{f'-{n + 1:05}-of-{count:05}' * (count > 1)}.safetensors" for n in range(count)]
    for n, file in enumerate(files):
        (folder / f"{n}.partial").rename(folder / file)
    if count > 1:
        places = {tensor: file for file, tensors in zip(files, written, strict=True) for tensor in tensors}
        listing = {"metadata": {"total_size": size}, "weight_map": places}
        write_json(folder / f"{stem}.safetensors.index.json", listing)
    return types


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
