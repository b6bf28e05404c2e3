"""The safetensors files of a folder, apart from any model."""

import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxcp.errors import UserError, brief, one_line
from jaxcp.hf.hub import read_json

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_SAMPLE = 2**15  # values from each end of a tensor that its digest covers

Files = dict[str, Path]  # the one that holds each tensor


def digest(files: Files) -> str:
    """Of both ends of every tensor: enough to tell two models apart, without reading either whole."""
    found = hashlib.sha256()
    for tensor, file in sorted(files.items()):
        values = safe_open(file, "numpy").get_slice(tensor)
        if values.get_dtype() in DTYPES and math.prod(values.get_shape() or [0]):
            rows, *rest = values.get_shape()
            some = min(rows, -(-_SAMPLE // math.prod(rest)))
            for end in (values[:some], values[rows - some :]):
                found.update(end.astype("<f4").tobytes())
    return found.hexdigest()[:16]


def dtypes_of(files: Files) -> dict[str, str]:
    return {name: DTYPES[safe_open(file, "numpy").get_slice(name).get_dtype()] for name, file in files.items()}


def tensors_of(files: Files) -> Iterator[tuple[str, np.ndarray]]:
    return ((name, safe_open(file, "numpy").get_tensor(name)) for name, file in files.items())


def index(folder: Path, stem: str = "model") -> Files:
    single, listing = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        files = [single]
    elif listing.exists():
        names = read_json(listing).get("weight_map")
        if not isinstance(names, dict) or any(name != os.path.basename(str(name)) for name in names.values()):
            raise UserError(f"{listing} has the weight_map {brief(names)}. It must map tensors to files beside it.")
        files = [folder / name for name in sorted(set(names.values()))]
    else:
        raise UserError(
            f"{folder} has no {single.name} or {listing.name}. jaxcp loads no pickle, such as pytorch_model.bin: "
            "save the model again with transformers' save_pretrained."
        )
    found: Files = {}
    for file in files:
        try:
            tensors = safe_open(file, "numpy").keys()
        except (OSError, SafetensorError) as error:
            raise UserError(f"Can't read {file}: {one_line(error)}. Download or copy it again.") from None
        for tensor in tensors:
            if found.setdefault(tensor, file) != file:
                raise UserError(f"{tensor} is in both {found[tensor]} and {file}. It must be in one.")
    return found
