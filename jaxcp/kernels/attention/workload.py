"""The work on which attention kernels are timed and checked."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcp.kernels.attention.interface import Kernel, Problem, delta_of, nothing_seen
from jaxcp.kernels.attention.mask import Mask, Ranges, TreeRanges, causal_ranges
from jaxcp.kernels.workload import Results, Sample, Workload, random_array


def attention_workload(p: Problem) -> Workload:
    """It is timed on rows whose documents take a half, a quarter, an eighth… of the tokens."""
    window = p.window and -(-p.window // p.ring)

    def inputs() -> tuple[Any, ...]:
        starts = jnp.asarray(p.keys - (p.keys >> np.arange(8)))
        own = jnp.broadcast_to(jnp.arange(p.queries) * (p.keys // p.queries), (p.batch, p.queries))
        offsets = own - starts[jnp.searchsorted(starts, own, side="right") - 1]
        queries, keys = (p.batch, p.queries, p.heads), (p.batch, p.keys, p.kv_heads)
        q, dout = random_array(0, p.dtype, *queries, p.key_dim), random_array(3, p.dtype, *queries, p.value_dim)
        k, v = random_array(1, p.dtype, *keys, p.key_dim), random_array(2, p.dtype, *keys, p.value_dim)
        return q, k, v, dout, causal_ranges(own, offsets, window)

    run = partial(_both_passes, window=window, in_ring=p.ring > 1)
    return Workload("attention", p.dtype, run, inputs, partial(_samples, p), lambda it: it.unsupported_reason(p))


def _both_passes(
    kernel: Kernel, q: Array, k: Array, v: Array, dout: Array, mask: Mask, window: int | None = None,
    in_ring: bool = False,
) -> Results:  # fmt: skip
    into, sums = (nothing_seen(q, v), jnp.zeros(q.shape)) if in_ring else (None, None)
    given = q, k, v, mask, q.shape[3] ** -0.5
    options: dict[str, Any] = {"window": window, "rounded": not in_ring}
    out, lse = kernel.forward(*given, into=into, **options)
    dq, dk, dv = kernel.backward(*given, dout, lse, delta_of(dout, out), into=(sums, None, None), **options)
    return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


def decoding(kernel: Kernel, q: Array, k: Array, v: Array, seen: Ranges) -> Results:
    out, lse = kernel.decode(q, k, v, seen, q.shape[2] ** -0.5)
    return {"out": out, "lse": lse}


def _samples(p: Problem, kernel: Kernel) -> Iterator[Sample]:
    """The rows have long and short documents, padding and grouped queries, at a length that no tile divides."""
    packed = np.r_[0:150, 0:3, np.tile(np.arange(5), 8), 0:200, [-1] * 28]
    index, offsets = jnp.arange(421)[None], jnp.asarray(np.stack([np.arange(421), packed]))
    whole, heads, random = causal_ranges(index, offsets), 2 * max(p.heads // p.kv_heads, 2), np.random.default_rng(0)
    sizes = (heads, p.key_dim), (2, p.key_dim), (2, p.value_dim), (heads, p.value_dim)
    inputs = [jnp.asarray(random.standard_normal((2, 421, *size)), p.dtype) for size in sizes]
    yield _both_passes, (*inputs, whole)
    # Like a hop of the ring: it has a window, its keys lag its queries by one, and it adds to running sums.
    yield partial(_both_passes, window=130, in_ring=True), (*inputs, causal_ranges(index - 1, offsets - 1, 130))
    for first_row in (True, False):  # one document, and none, since cuDNN is then given documents of no tokens
        yield _both_passes, (*inputs, whole.only(jnp.array([[first_row], [False]])))
    prompt = Ranges(jnp.zeros_like(offsets), jnp.where(whole.start >= 150, 150, 0)).only(offsets >= 0)
    yield _both_passes, (*inputs, TreeRanges(whole, (prompt,)))  # later documents share the first as their prompt
    if kernel.for_any_ranges is kernel:  # tokens see those after them too, as an image's patches do
        same_document = whole.start[:, :, None] == whole.start[:, None]
        yield _both_passes, (*inputs, Ranges(whole.start, whole.start + same_document.sum(-1)).only(offsets >= 0))
        q, k, v, _ = (x[:, :, 0] for x in inputs)
        yield decoding, (q[:, ::20], k, v, Ranges(whole.start[:, ::20], whole.end[:, ::20]))
