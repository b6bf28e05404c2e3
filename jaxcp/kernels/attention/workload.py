"""The work on which attention kernels are timed."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcp.kernels.attention.interface import Gradients, Kernel, Problem, nothing_seen
from jaxcp.kernels.attention.mask import Ranges, causal_ranges
from jaxcp.kernels.gpu.tuning import Workload


def attention_workload(p: Problem) -> Workload:
    """One call forward and one backward, on rows whose documents take a half, a quarter, an eighth… of the tokens."""
    window, scale, in_ring = p.window and -(-p.window // p.ring), p.key_dim**-0.5, p.ring > 1

    def inputs() -> tuple[Array, Array, Array, Ranges]:
        starts = jnp.asarray(p.keys - (p.keys >> np.arange(8)))
        own = jnp.broadcast_to(jnp.arange(p.queries) * (p.keys // p.queries), (p.batch, p.queries))
        offsets = own - starts[jnp.searchsorted(starts, own, side="right") - 1]
        shapes = (p.queries, p.heads, p.key_dim), (p.keys, p.kv_heads, p.key_dim), (p.keys, p.kv_heads, p.value_dim)
        q, k, v = (jax.random.normal(jax.random.key(n), (p.batch, *shape), p.dtype) for n, shape in enumerate(shapes))
        return q, k, v, causal_ranges(own, offsets, window)

    def run(kernel: Kernel, q: Array, k: Array, v: Array, ranges: Ranges) -> Gradients:
        into, sums = (nothing_seen(q, v), jnp.zeros(q.shape)) if in_ring else (None, None)
        out, lse = kernel.forward(q, k, v, ranges, scale, window=window, into=into, rounded=not in_ring)
        rest = out.astype(q.dtype), lse, jnp.square(out.astype(jnp.float32)).sum(-1)
        return kernel.backward(
            q, k, v, ranges, scale, *rest, window=window, into=(sums, None, None), rounded=not in_ring
        )

    return Workload(run, inputs)
