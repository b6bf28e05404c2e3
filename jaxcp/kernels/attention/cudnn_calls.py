"""cuDNN's packed causal attention, through JAX's private primitives. No other file may import those.

The public call takes no packed documents, rounds `lse` to bfloat16, and gives its backward pass no `lse` of ours. These
are the inner primitives, below the wrappers that scale the keys' offsets wrongly under GQA before jax 0.12.1.
"""

import inspect
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as private
from jaxtyping import Array, Float, Int

from jaxcp.kernels.attention.interface import Gradients, Keys, Queries
from jaxcp.kernels.base import lasting

Stats = Float[Array, "documents heads queries"]  # each document's `lse`, from its first token on


class Documents(NamedTuple):
    """Causal blocks, in the order of the text. Unused ones come last, with a length of 0.

    Tokens are counted through all the rows. There are at least two documents for each row, or cuDNN ignores offsets.
    """

    first_query: Int[Array, " documents"]
    first_key: Int[Array, " documents"]
    length: Int[Array, " documents"]


def version() -> int:
    return int(private.check_cudnn_version())


def version_unsupported_reason() -> str | None:
    """Most calls have unused documents. Before 9.25, cuDNN doesn't support those, and may give NaN."""
    try:
        major, minor = divmod(version() // 100, 100)
    except RuntimeError as error:
        return f"needs cuDNN, which JAX can't load ({str(error).rstrip('.')})"
    if (major, minor) < (9, 25):
        return f"needs cuDNN 9.25 or later for documents of length 0, and this is {major}.{minor}"
    return None


def forward(
    q: Queries, k: Keys, v: Keys, documents: Documents, scale: float, window: int | None
) -> tuple[Array, Stats]:
    """What lies outside the documents is never written, and may hold anything."""
    operands, settings = _operands(q, k, v, documents), _settings(scale, window)
    with lasting(2 * q.size * k.shape[1]):
        out, stats = private._dot_product_attention_fwd_p.bind(*operands, **settings, is_training=True)
    return out, stats


def backward(
    q: Queries, k: Keys, v: Keys, documents: Documents, scale: float, window: int | None,
    stats: Stats, out: Queries, dout: Queries,
) -> Gradients:  # fmt: skip
    operands, settings = _operands(q, k, v, documents), _settings(scale, window)
    with lasting(5 * q.size * k.shape[1]):
        dq, dk, dv = private._dot_product_attention_bwd_p.bind(*operands, stats, out, dout, **settings)
    return dq, dk, dv


def _operands(q: Queries, k: Keys, v: Keys, documents: Documents) -> list[Array]:
    """q, k, v, a bias, the lengths and offsets of queries and keys, and two page tables."""
    batch, unused = len(q), jnp.zeros(0, q.dtype)

    def offsets(first: Array, x: Array) -> Array:
        """In elements. The shape tells JAX the documents of a row, and cuDNN reads the numbers as one flat list."""
        ends = jnp.full(batch, x.size, jnp.int32)
        return jnp.concatenate([first * (x.shape[2] * x.shape[3]), ends]).reshape(batch, -1)

    lengths = documents.length.reshape(batch, -1)
    starts = offsets(documents.first_query, q), offsets(documents.first_key, k)
    return [q, k, v, unused, lengths, lengths, *starts, unused, unused]


def _settings(scale: float, window: int | None) -> dict[str, Any]:
    taken = inspect.signature(private._dot_product_attention_fwd_cuda_lowering).parameters
    return {
        "scale": float(scale),
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # no bias, and no gradient of one
        "mask_type": private.MaskType.PADDING_CAUSAL,
        "layout": private.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    } | {name: None for name in ("score_mod_name", "score_mod_jaxpr") if name in taken}  # from jax 0.12.1 on
