"""The safetensors files of a folder, apart from any model."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # it also teaches NumPy bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxcp.errors import UserError, brief, one_line
from jaxcp.hf.hub import read_json
from jaxcp.hf.weights.mxfp4 import BLOCK_BYTES, BLOCKS, SCALES, dequantize, unpack

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# safetensors can't give these to NumPy, so they are read from the file's bytes.
_EIGHT_BITS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
_BLOCK_SCALES = "_scale_inv"
_FP4 = ("I8", "U8")  # two numbers in each byte
_MAPPED_BYTES = 2**27

Tensors = Iterable[tuple[str, np.ndarray]]


def read_header(file: Path) -> tuple[int, dict[str, dict[str, Any]]]:
    """Where the values start, and each tensor's entry. It is for a file that `index` has checked."""
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        header.pop("__metadata__", None)
        return opened.tell(), header


class _Reader:
    """Keeps one file mapped for a while. Its header is slow to parse, and the pages read pile up in the process."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._offsets: dict[Path, dict[str, int]] = {}

    def offset(self, file: Path, name: str) -> int:
        """Of a tensor's first byte."""
        if file not in self._offsets:
            start, header = read_header(file)
            self._offsets[file] = {key: start + entry["data_offsets"][0] for key, entry in header.items()}
        return self._offsets[file][name]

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
        if self.dtype not in _EIGHT_BITS:
            return self.reader.read(self.file, self.name, rows)
        stored = np.memmap(self.file, np.uint8, "r", self.reader.offset(self.file, self.name), self.shape)
        return np.array(stored[rows]).view(_EIGHT_BITS[self.dtype])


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


@dataclass(frozen=True)
class BlockScaled:
    """FP8 or FP4, with a scale for each block of the last two axes. It is read in float32, and saved in `dtype`."""

    values: Stored
    scales: Stored
    block: tuple[int, int]
    dtype: str = "BF16"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], self.values.shape[-1] * (1 + (self.values.dtype in _FP4))

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        values = self.values.read(rows)
        values = (unpack(values) if self.values.dtype in _FP4 else values).astype(np.float32)
        if len(self.shape) == 2:
            scales = self.scales.read()[np.arange(self.shape[0])[rows] // self.block[0]]
        else:
            scales = self.scales.read(rows)[..., np.arange(self.shape[-2]) // self.block[0], :]
        if self.scales.dtype == "U8":
            scales = scales.view(_EIGHT_BITS["F8_E8M0"])
        return values * scales.astype(np.float32).repeat(self.block[1], -1)[..., : self.shape[-1]]


@dataclass(frozen=True)
class Rearranged:
    """One of the `parts` into which another layout cuts a tensor."""

    parts: Callable[[], dict[str, np.ndarray]]
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        return self.parts()[self.name][rows]


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    def read(self, rows: slice = ...) -> np.ndarray: ...


Files = dict[str, Tensor]


def unrounded(tensor: Tensor) -> Tensor:
    """To be saved with exactly the values that are read. Under scales that are powers of 2, bfloat16 holds them."""
    return replace(tensor, dtype="F32") if isinstance(tensor, BlockScaled) and tensor.scales.dtype in DTYPES else tensor


def to_save(tensor: Tensor) -> np.ndarray:
    values = tensor.read()
    return values.astype(DTYPES[tensor.dtype], copy=False) if tensor.dtype in DTYPES else values


def tensors_of(files: Files) -> Iterator[tuple[str, np.ndarray]]:
    return ((name, to_save(tensor)) for name, tensor in files.items())


def index(folder: Path, stem: str = "model") -> Files:
    found: dict[str, Stored] = {}
    reader = _Reader()
    for file in shards(folder, stem):
        try:
            opened = safe_open(file, "numpy")
        except (OSError, SafetensorError) as error:
            raise UserError(f"Can't read {file}: {one_line(error)}. Download or copy it again.") from None
        for name in opened.keys():  # noqa: SIM118  (it is no mapping)
            if name in found:
                raise UserError(f"{name} is in both {found[name].file} and {file}. It must be in one.")
            header = opened.get_slice(name)
            found[name] = Stored(file, name, tuple(header.get_shape()), header.get_dtype(), reader)
    return _with_block_scales(folder, found, _with_quantized(found))


def shards(folder: Path, stem: str) -> list[Path]:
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


def _with_block_scales(folder: Path, found: dict[str, Stored], files: Files) -> Files:
    if not (scaled := dict(_block_scales(found))):
        return files
    fp8_block = _block_size(folder / "config.json")
    for name, scales in scaled.items():
        values = found.get(name)
        if values is None or values.dtype not in ("F8_E4M3", *_FP4) or len(values.shape) < 2:
            raise UserError(f"{scales.file} has {scales.name}, but {name} is no matrix of the type F8_E4M3, or of FP4.")
        block = (1, 2 * BLOCK_BYTES) if values.dtype in _FP4 else fp8_block
        files[name] = BlockScaled(values, scales, block)
        *lead, rows, columns = files[name].shape
        wanted = (*lead, -(-rows // block[0]), -(-columns // block[1]))
        if scales.shape != wanted or scales.dtype not in (*DTYPES, "F8_E8M0", "U8"):
            raise UserError(
                f"{scales.name} in {scales.file} is {scales.dtype} of the shape {scales.shape}. "
                f"Blocks of {block[0]} × {block[1]} need floats of the shape {wanted}."
            )
        del files[scales.name]
    return files


def _block_scales(found: dict[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """Each with the name of its matrix. That of `x.weight` is `x.weight_scale_inv`, or in DeepSeek-V4 `x.scale`."""
    for name, scales in found.items():
        if name.endswith(_BLOCK_SCALES):
            yield name.removesuffix(_BLOCK_SCALES), scales
        elif name.endswith(".scale") and (matrix := f"{name.removesuffix('scale')}weight") in found:
            yield matrix, scales


def _block_size(config: Path) -> tuple[int, int]:
    fields = read_json(config)
    settings = fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config")
    match settings.get("weight_block_size", [128, 128]) if isinstance(settings, dict) else None:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise UserError(f"The weights beside {config} are FP8, and its quantization_config has no weight_block_size.")
