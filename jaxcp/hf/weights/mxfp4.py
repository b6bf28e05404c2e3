"""MXFP4, in which some experts are published: blocks of 32 four-bit floats that share a power of two."""

from functools import cache

import ml_dtypes
import numpy as np
from jaxtyping import Float, UInt8, UInt32

BLOCKS, SCALES = "_blocks", "_scales"  # what the two tensors add to the name of the one that they stand for
BLOCK_BYTES = 16

_EXPONENT_BIAS = 127


@cache
def _pairs() -> UInt32[np.ndarray, "scales bytes"]:
    """The two bfloat16 values of each byte under each scale. The low half of a byte comes first."""
    numbers, byte = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32), np.arange(256)
    unscaled = np.stack([numbers[byte % 16], numbers[byte // 16]], axis=1)
    with np.errstate(over="ignore"):  # under the largest scales
        return (
            np.ldexp(unscaled, byte[:, None, None] - _EXPONENT_BIAS).astype(ml_dtypes.bfloat16).view(np.uint32)[..., 0]
        )


def unpack(packed: np.ndarray) -> Float[np.ndarray, "*lead numbers"]:
    """The two numbers in each byte, without a scale."""
    return _pairs()[_EXPONENT_BIAS][packed.view(np.uint8)].view(ml_dtypes.bfloat16)


def dequantize(
    blocks: UInt8[np.ndarray, "experts outputs blocks 16"], scales: UInt8[np.ndarray, "experts outputs blocks"]
) -> Float[np.ndarray, "experts inputs outputs"]:
    """In bfloat16, which holds the values exactly."""
    values = np.empty(blocks.shape, np.uint32)
    for expert, its_blocks, its_scales in zip(values, blocks, scales, strict=True):
        _pairs().take(its_scales.astype(np.uint16)[..., None] << 8 | its_blocks, out=expert, mode="clip")
    return values.view(ml_dtypes.bfloat16).reshape(*blocks.shape[:2], -1).swapaxes(1, 2)
