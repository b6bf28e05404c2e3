"""Dense latent attention, against attention on the expanded keys and values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp import make_context, make_mesh
from jaxcp.cp.attention import attend
from jaxcp.cp.make import with_kernels
from jaxcp.kernels.attention.latent import LatentQueries
from jaxcp.kernels.attention.mask import document_offsets
from jaxcp.kernels.attention.triton import TritonKernel
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.gpu.launcher import Launcher
from tests.support import dense_attention, dense_mask, segments_of

SEQ, HEADS, RANK, UNROTATED, ROTATED, VALUE = 77, 6, 7, 5, 4, 3
SEGMENTS = segments_of([[40, 1, 30], [77]], SEQ)
CASES = {
    "the ring, with the fused kernel": ("ring", {"cp": 3}, TritonKernel(Launcher(interpret=True))),
    "ulysses, with more ranks than heads": ("ulysses", {"cp": 4, "tp": 2}, XlaKernel(16)),
    "hybrid": ("hybrid", {"dp": 2, "cp": 4}, XlaKernel(16)),
    "allgather": ("allgather", {"cp": 3}, XlaKernel(16)),
}


def dense(q, up, latents, rotated):
    k, v = jnp.split(jnp.einsum("btr,hor->btho", latents[:, :, 0], up), [UNROTATED], axis=3)
    return dense_attention(q, jnp.concatenate([k, rotated.repeat(HEADS, 2)], axis=3), v, dense_mask(SEGMENTS))


@pytest.mark.parametrize(("style", "mesh", "kernel"), CASES.values(), ids=CASES)
def test_each_style_gives_the_output_and_gradients_of_expanded_keys(style, mesh, kernel):
    cp = with_kernels(
        make_context(make_mesh(**mesh), SEQ, style=style, ulysses=2 if style == "hybrid" else None), (kernel,)
    )
    shapes = [(2, SEQ, *shape) for shape in ((HEADS, UNROTATED + ROTATED), (1, RANK), (1, ROTATED), (HEADS, VALUE))]
    random = np.random.default_rng(0)
    q, *keys, dout, up = (random.standard_normal(each, "f") for each in (*shapes, (HEADS, UNROTATED + VALUE, RANK)))

    def ours(q, up, *keys):
        offsets, scale = cp.shard_replicated(document_offsets(SEGMENTS), -1), (UNROTATED + ROTATED) ** -0.5
        return cp.unshard(attend(cp, LatentQueries(cp.shard(q), up), *map(cp.shard, keys), offsets, scale))

    def both_passes(attention, *inputs):
        out, pullback = jax.vjp(attention, *inputs)
        return out, *pullback(dout)

    run = jax.jit(both_passes, static_argnums=0)
    program = run.lower(ours, q, up, *keys)

    for got, want in zip(program.compile()(q, up, *keys), run(dense, q, up, *keys), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-4)
    if style == "ring":  # latents, and their gradients, travel with one head
        sent = re.findall(r"collective_permute.*tensor<2x\d+x(\d+)x(\d+)xui32>", program.as_text())
        assert set(sent) == {("1", str(RANK + ROTATED)), ("1", str(2 * (RANK + ROTATED)))}
