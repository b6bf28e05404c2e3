"""What a model's weights are recognised by: all of their values, whatever files and types they are stored in.

Each tensor is hashed with its name and shape, and the hashes are added up. So any process can take a file's sum for all
the others. It is remembered while the file stays unchanged, and later commands don't read the weights for it again.
"""

import hashlib
import math
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxcp.errors import UserError
from jaxcp.hf.weights.quantized import BlockScaled, Mxfp4Experts, index
from jaxcp.hf.weights.tensor_files import read_header, shards
from jaxcp.runtime.cache import cache_folder

_VALUES_AT_ONCE = 2**20  # digests depend on it, and checkpoints record them
_END = 2**15  # values
_WIDTHS = {"BF16": 2, "F16": 2, "F32": 4}
_SETTLED_NS = 2 * 10**9  # some file systems count whole seconds, so a newer file could change and keep its times

Sums = Mapping[str, int | None]  # by the identity of a file; None where it isn't known


class WeightFiles:
    """The safetensors files of a model or an adapter, as they are now."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self._files = {_identity(file): file for file in shards(folder, stem)}
        self.remembered: Sums = {key: _remembered(key) for key in self._files}
        self._ends = _of_ends(folder, stem)

    def share_of(self, process: int, everyone: list[Sums]) -> dict[str, int]:
        """The sums that fall to this process, given each one's `remembered`. A file that several see is read by one."""
        sums = {}
        for turn, (key, file) in enumerate(self._files.items()):
            found = {number: theirs[key] for number, theirs in enumerate(everyone) if key in theirs}
            if list(found)[turn % len(found)] == process:
                known = next((total for total in found.values() if total is not None), None)
                sums[key] = _read_and_remember(key, file) if known is None else known
        return sums

    def digest(self, shares: list[dict[str, int]] | None = None) -> str:
        """From every process's `share_of`, or else by this one alone."""
        sums = {key: x for share in shares or [self.share_of(0, [self.remembered])] for key, x in share.items()}
        return f"{self._ends}-{sum(sums[key] for key in self._files) % 2**128:032x}"


def _of_ends(folder: Path, stem: str) -> str:
    """A digest's first part, of both ends of every tensor. It is all that a run in format 1 knows of its weights."""
    found, files = hashlib.sha256(), index(folder, stem)
    for _, tensor in sorted(files.items()):
        parts = [tensor.values, tensor.scales] if isinstance(tensor, BlockScaled) else [tensor]
        for part in [tensor.blocks] if isinstance(tensor, Mxfp4Experts) else parts:
            if part.dtype in (*_WIDTHS, "F8_E4M3", "F8_E8M0", "U8") and part.shape and all(part.shape):
                rows, *rest = part.shape
                some = min(rows, -(-_END // math.prod(rest)))
                for end in (slice(0, some), slice(rows - some, rows)):
                    found.update(part.read(end).astype("<f4").tobytes())
    return found.hexdigest()[:16]


def _identity(file: Path) -> str:
    """The same on hosts that share the file. A program can put the time of writing back, but not that of the change."""
    status = file.stat()
    facts = os.path.realpath(file), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _note(key: str) -> Path:
    return cache_folder() / "weight-digests" / key


def _remembered(key: str) -> int | None:
    with suppress(OSError, ValueError):
        if len(text := _note(key).read_text(encoding="ascii")) == 32:  # or its writer has not finished
            return int(text, 16)
    return None


def _read_and_remember(key: str, file: Path) -> int:
    settled = time.time_ns() - file.stat().st_ctime_ns > _SETTLED_NS
    start, header = read_header(file)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        total = sum(pool.map(partial(_of_tensor, file, start), header, header.values())) % 2**128
    if _identity(file) != key:
        raise UserError(f"{file} changed while it was being read. Try again when it is complete.")
    if settled:
        with suppress(OSError):  # with a read-only cache, the file is read again the next time
            _note(key).parent.mkdir(parents=True, exist_ok=True)
            _note(key).write_text(f"{total:032x}", encoding="ascii")
    return total


def _of_tensor(file: Path, start: int, name: str, entry: dict[str, Any]) -> int:
    kind, (first, last) = entry["dtype"], entry["data_offsets"]
    found = hashlib.sha256(f"{name} {entry['shape']} {'float' if kind in _WIDTHS else kind} ".encode())
    step = _VALUES_AT_ONCE * _WIDTHS.get(kind, 1)
    with file.open("rb") as opened:
        opened.seek(start + first)
        for at in range(first, last, step):
            found.update(_shortest(opened.read(min(step, last - at)), kind))
    return int.from_bytes(found.digest()[:16])


def _shortest(stored: bytes, kind: str) -> bytes:
    """Floats as bfloat16 if that holds them all, and otherwise as float32, so that equal values give equal bytes."""
    if kind not in ("F16", "F32"):
        return stored
    whole = np.frombuffer(stored, "<f2").astype("<f4").tobytes() if kind == "F16" else stored
    halves = np.frombuffer(whole, "<u2")
    return whole if halves[::2].any() else halves[1::2].tobytes()
