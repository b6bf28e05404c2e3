"""The safetensors files of a folder, apart from any model."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxcp.errors import UserError, brief, one_line
from jaxcp.hf.hub import read_json
from jaxcp.hf.mxfp4 import BLOCK_BYTES, BLOCKS, SCALES, dequantize

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_SAMPLE = 2**15  # values from each end of a tensor that its digest covers
_MAPPED_BYTES = 2**27

Tensors = Iterable[tuple[str, np.ndarray]]


class _Reader:
    """Keeps one file mapped for a while. Its header is slow to parse, and the pages read pile up in the process."""

    def __init__(self) -> None:
        self._file: Path | None = None

    def read(self, file: Path, name: str, rows: slice) -> np.ndarray:
        if file != self._file:
            self._opened, self._file, self._bytes = safe_open(file, "numpy"), file, 0
        values = self._opened.get_tensor(name) if rows == slice(None) else self._opened.get_slice(name)[rows]
        self._bytes += values.nbytes
        if self._bytes > _MAPPED_BYTES:
            self._file = None
            del self._opened
        return values


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors writes it
    reader: _Reader

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        return self.reader.read(self.file, self.name, rows)

    def samples(self) -> Iterator[np.ndarray]:
        if self.dtype in (*DTYPES, "U8") and self.shape and all(self.shape):
            rows, *rest = self.shape
            some = min(rows, -(-_SAMPLE // math.prod(rest)))
            yield from (self.read(slice(0, some)), self.read(slice(rows - some, rows)))


@dataclass(frozen=True)
class Quantized:
    """Two tensors of MXFP4, read as the one that they stand for."""

    blocks: Stored
    scales: Stored
    dtype = "BF16"

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks = self.scales.shape
        return experts, blocks * 2 * BLOCK_BYTES, outputs

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        return dequantize(self.blocks.read(rows), self.scales.read(rows))

    def samples(self) -> Iterator[np.ndarray]:
        return self.blocks.samples()


Files = dict[str, Stored | Quantized]


def digest(files: Files) -> str:
    """Of both ends of every tensor: enough to tell two models apart, without reading either whole."""
    found = hashlib.sha256()
    for name in sorted(files):
        for end in files[name].samples():
            found.update(end.astype("<f4").tobytes())
    return found.hexdigest()[:16]


def tensors_of(files: Files) -> Iterator[tuple[str, np.ndarray]]:
    return ((name, tensor.read()) for name, tensor in files.items())


def index(folder: Path, stem: str = "model") -> Files:
    found: dict[str, Stored] = {}
    reader = _Reader()
    for file in _shards(folder, stem):
        try:
            opened = safe_open(file, "numpy")
        except (OSError, SafetensorError) as error:
            raise UserError(f"Can't read {file}: {one_line(error)}. Download or copy it again.") from None
        for name in opened.keys():  # noqa: SIM118  (it is no mapping)
            if name in found:
                raise UserError(f"{name} is in both {found[name].file} and {file}. It must be in one.")
            header = opened.get_slice(name)
            found[name] = Stored(file, name, tuple(header.get_shape()), header.get_dtype(), reader)
    return _with_quantized(found)


def _shards(folder: Path, stem: str) -> list[Path]:
    single, listing = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        return [single]
    if not listing.exists():
        raise UserError(
            f"{folder} has no {single.name} or {listing.name}. jaxcp loads no pickle, such as pytorch_model.bin: "
            "save the model again with transformers' save_pretrained."
        )
    names = read_json(listing).get("weight_map")
    if not isinstance(names, dict) or any(name != os.path.basename(str(name)) for name in names.values()):
        raise UserError(f"{listing} has the weight_map {brief(names)}. It must map tensors to files beside it.")
    return [folder / name for name in sorted(set(names.values()))]


def _with_quantized(found: dict[str, Stored]) -> Files:
    files: Files = dict(found)
    for name in [name.removesuffix(BLOCKS) for name in found if name.endswith(BLOCKS)]:
        blocks, scales = found[name + BLOCKS], found.get(name + SCALES)
        fits = scales and len(scales.shape) == 3 and blocks.shape == (*scales.shape, BLOCK_BYTES)
        if scales is None or not fits or {blocks.dtype, scales.dtype} != {"U8"}:
            raise UserError(
                f"{blocks.name} in {blocks.file} is not MXFP4. That is U8 of the shape [experts, outputs, blocks, "
                f"{BLOCK_BYTES}], with {name + SCALES}, which is U8 of the shape [experts, outputs, blocks]."
            )
        del files[blocks.name], files[scales.name]
        files[name] = Quantized(blocks, scales)
    return files
