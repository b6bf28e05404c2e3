"""Frozen weights in 8 or 4 bits. One array of bytes holds a weight, and has its axes, so it is sharded as any other.

Each row is a line of units, and a unit holds all that its numbers need:

    the numbers' codes │ a scale for each block of them │ under NVFP4, the whole matrix's scale

A scale that several rows share, as FP8's do, is repeated in each. So where the mesh cuts a matrix changes no number.
"""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxtyping import Array, Float, UInt8

# QLoRA's values (Dettmers et al., 2023), as bitsandbytes has them.
NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_FOUR_BITS = {"nf4": NF4, "fp4": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)}


@dataclass(frozen=True)
class Packing:
    code: Literal["fp8", "fp4", "nf4"]  # the low half of a byte comes first
    block: int  # numbers
    scale: Literal["float32", "e8m0", "e4m3"]  # with e4m3, a unit ends with a float32 too
    blocks: int = 1  # in a unit

    @classmethod
    def nf4(cls, columns: int) -> "Packing":
        """bitsandbytes' blocks of 64 run on from row to row. Then a row has several short ones with one scale."""
        return cls("nf4", math.gcd(columns, 64), "float32")

    @classmethod
    def nvfp4(cls, columns: int) -> "Packing":
        return cls("fp4", 16, "e4m3", math.gcd(-(-columns // 16), 16))

    @property
    def name(self) -> str:
        return {"e8m0": "MXFP4", "e4m3": "NVFP4"}.get(self.scale, "FP4") if self.code == "fp4" else self.code.upper()

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """The bytes of a unit's three parts."""
        codes = self.block * self.blocks if self.code == "fp8" else -(-self.block * self.blocks // 2)
        return codes, self.blocks * (4 if self.scale == "float32" else 1), 4 * (self.scale == "e4m3")

    def row_bytes(self, columns: int, shards: int = 1) -> int:
        """With whole units on each of the `shards`."""
        units = -(-columns // (self.block * self.blocks))
        return (units + -units % shards) * sum(self._sizes)

    def pack(self, codes: np.ndarray, scales: np.ndarray, factor: float = 1.0) -> UInt8[np.ndarray, "*rows bytes"]:
        """From each row's bytes of codes, and its scales in their stored type."""
        lead, (size, _, more) = codes.shape[:-1], self._sizes
        units = scales.shape[-1] // self.blocks
        codes = np.pad(codes.view(np.uint8), [*[(0, 0)] * len(lead), (0, units * size - codes.shape[-1])])
        parts = [x.view(np.uint8).reshape(*lead, units, -1) for x in (codes, np.ascontiguousarray(scales))]
        parts.append(np.broadcast_to(np.array([factor], np.float32).view(np.uint8)[:more], (*lead, units, more)))
        return np.concatenate(parts, -1).reshape(*lead, -1)

    def unpack(self, packed: UInt8[Array, "*rows bytes"]) -> Float[Array, "*rows numbers"]:
        """In float32. Bytes of 0 give 0."""
        lead = packed.shape[:-1]
        codes, scales, factor = jax.lax.split(packed.reshape(*lead, -1, sum(self._sizes)), self._sizes, len(lead) + 1)
        if self.code == "fp8":
            values = _e4m3(codes)
        else:
            halves = jnp.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
            values = jnp.take(_FOUR_BITS[self.code], halves[..., : self.block * self.blocks], mode="clip")
        if self.scale == "e8m0":
            scales = jax.lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
        else:
            scales = _float32(scales) if self.scale == "float32" else _e4m3(scales) * _float32(factor)
        return (values.reshape(*scales.shape, self.block) * scales[..., None]).reshape(*lead, -1)


def _e4m3(codes: Array) -> Array:
    return jax.lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)


def _float32(four_bytes: Array) -> Array:
    return jax.lax.bitcast_convert_type(four_bytes, jnp.float32)[..., None]
