"""The safetensors files of a folder, apart from any model."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # it also teaches NumPy bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxcp.errors import UserError, brief, one_line
from jaxcp.hf.hub import read_json

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# safetensors can't give these to NumPy, so they are read from the file's bytes.
_EIGHT_BITS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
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


def to_save(tensor: Tensor) -> np.ndarray:
    values = tensor.read()
    return values.astype(DTYPES[tensor.dtype], copy=False) if tensor.dtype in DTYPES else values


def tensors_of(files: Files) -> Iterator[tuple[str, np.ndarray]]:
    return ((name, to_save(tensor)) for name, tensor in files.items())


def stored_tensors(folder: Path, stem: str) -> dict[str, Stored]:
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
    return found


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
