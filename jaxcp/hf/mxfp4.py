"""MXFP4, in which gpt-oss's experts are published: blocks of 32 four-bit floats that share a power of two."""

import ml_dtypes
import numpy as np
from jaxtyping import Float, UInt8

BLOCKS, SCALES = "_blocks", "_scales"  # what the two tensors add to the name of the one that they stand for
BLOCK_BYTES = 16

_NUMBERS = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_BYTES = np.arange(256)
_PAIRS = np.stack([_NUMBERS[_BYTES % 16], _NUMBERS[_BYTES // 16]], axis=1)  # the low half of a byte comes first
_EXPONENT_BIAS = 127


def dequantize(
    blocks: UInt8[np.ndarray, "experts outputs blocks 16"], scales: UInt8[np.ndarray, "experts outputs blocks"]
) -> Float[np.ndarray, "experts inputs outputs"]:
    """In bfloat16, which holds every value exactly."""
    values = np.empty((*blocks.shape[:2], blocks.shape[2] * 2 * BLOCK_BYTES), ml_dtypes.bfloat16)
    for expert, its_blocks, its_scales in zip(values, blocks, scales, strict=True):
        exponents = its_scales.astype(np.int32)[..., None, None] - _EXPONENT_BIAS
        expert[:] = np.ldexp(_PAIRS[its_blocks], exponents).reshape(expert.shape)
    return values.swapaxes(1, 2)
