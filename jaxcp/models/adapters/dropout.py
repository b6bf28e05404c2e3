"""Dropout whose mask doesn't depend on the mesh.

Each token gets a seed from the run's seed, the step, its row in the step and its place in the row. The seeds are
sharded with the tokens. A mask is a hash of the token's seed, the module and the feature, so no mask is ever stored.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

Seeds = UInt32[Array, "batch seq 1"]
_GOLDEN = np.uint32(0x9E3779B9)  # 2³² ÷ the golden ratio: its multiples are spread evenly


def token_seeds(seed: int, step: Int[Array, ""], shape: tuple[int, ...]) -> UInt32[Array, "*rows seq"]:
    """The rows are numbered through the microbatches, so accumulation changes nothing either."""
    bits = jax.random.bits(
        jax.random.fold_in(jax.random.key(seed), step), (int(np.prod(shape[:-1])), shape[-1]), jnp.uint32
    )
    return bits.reshape(shape)


def patch_seeds(row_seeds: UInt32[Array, "batch 1"], index: Int[Array, "1 patches"]) -> Seeds:
    """From the seed of each row's first token, and each patch's place among the row's."""
    return _hash(_hash(~row_seeds) + index.astype(jnp.uint32) * _GOLDEN)[..., None]


def next_seeds(seeds: Seeds) -> Seeds:
    """For the next layer."""
    return _hash(seeds + _GOLDEN)


def dropout(x: Float[Array, "batch seq features"], rate: float, seeds: Seeds, module: str) -> Array:
    features = jnp.arange(x.shape[-1], dtype=jnp.uint32)[None, None]
    bits = _hash(_hash(seeds ^ np.uint32(zlib.crc32(module.encode()))) + features * _GOLDEN)
    return jnp.where(bits >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def _hash(x: Array) -> Array:
    """MurmurHash3's finalizer, in which each bit of the input flips about half of the output's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
