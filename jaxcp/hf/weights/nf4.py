"""Rounding matrices to NF4 on the host, as bitsandbytes does: each 64 numbers share their largest magnitude."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Float, UInt8

from jaxcp.models.packing import NF4, Packing

Matrices = Float[np.ndarray, "*lead rows columns"]
_BLOCK = 64
_AT_A_TIME = 4096  # blocks, which stay in a core's cache
_BORDERS = (NF4[:-1] + NF4[1:]) / 2


def packed_as_nf4(values: Matrices) -> UInt8[np.ndarray, "*lead rows bytes"]:
    codes, scales = _quantize(values)
    packing = Packing.nf4(values.shape[-1])
    pairs = codes if packing.block == 1 else codes[..., ::2] | codes[..., 1::2] << 4
    return packing.pack(pairs, scales)


def rounded_to_nf4(values: Matrices) -> Matrices:
    codes, scales = _quantize(values)
    return NF4[codes] * scales.repeat(codes.shape[-1] // scales.shape[-1], -1)


def _quantize(values: Matrices) -> tuple[np.ndarray, np.ndarray]:
    """A code for each number, and a scale for each of `Packing.nf4`'s blocks."""
    size = values.shape[-2] * values.shape[-1]
    flat = values.reshape(-1, size)
    blocks = (np.pad(flat, ((0, 0), (0, -size % _BLOCK))) if size % _BLOCK else flat).reshape(-1, _BLOCK)
    codes, largest = np.zeros(blocks.shape, np.uint8), np.zeros((len(blocks), 1), np.float32)

    def some(first: int) -> None:
        here = slice(first, first + _AT_A_TIME)
        wide, own = blocks[here].astype(np.float32), codes[here]
        largest[here] = np.abs(wide).max(1, keepdims=True)
        wide *= 1 / np.maximum(largest[here], np.float32(1e-38))
        for border in _BORDERS:
            own += (wide > border).view(np.uint8)

    with ThreadPoolExecutor() as pool:
        list(pool.map(some, range(0, len(blocks), _AT_A_TIME)))
    block = Packing.nf4(values.shape[-1]).block
    scales = largest.reshape(len(flat), -1).repeat(_BLOCK // block, 1)[:, : size // block]
    return codes.reshape(len(flat), -1)[:, :size].reshape(values.shape), scales.reshape(*values.shape[:-1], -1)
