"""The error of bfloat16 against float32, as `cp` grows. It runs on emulated CPU devices.

python benchmarks/precision.py
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp import make_context, make_mesh, ring_attention

SEQ_LEN = 4096


def attention(inputs: list[np.ndarray], cp: int) -> list[np.ndarray]:
    """(out, dq, dk, dv)"""

    def both(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> tuple[jax.Array, ...]:
        out, pullback = jax.vjp(partial(ring_attention, cp=context), q, k, v)
        return out, *pullback(dout)

    context = make_context(make_mesh(dp=1, cp=cp), SEQ_LEN)
    return [np.asarray(x, np.float64) for x in jax.jit(both)(*inputs)]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    random = np.random.default_rng(0)
    inputs = [random.standard_normal((1, SEQ_LEN, heads, 64)).astype(jnp.bfloat16) for heads in (4, 2, 2, 4)]
    exact = attention([x.astype(np.float32) for x in inputs], cp=1)
    print("| `cp` | out | dq | dk | dv |\n|---|---|---|---|---|")
    for cp in (1, 2, 4, 8):
        errors = (np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(attention(inputs, cp), exact, strict=True))
        print(f"| {cp} |", *(f"{error:.2e} |" for error in errors))


if __name__ == "__main__":
    main()
