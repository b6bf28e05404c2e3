"""Attention on trees, against a dense mask."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxcp import make_context, make_mesh
from jaxcp.cp.attention import attend
from jaxcp.cp.make import with_kernels
from jaxcp.kernels.attention.cudnn import CudnnKernel
from jaxcp.kernels.attention.mask import causal_ranges, document_offsets, key_tiles
from jaxcp.kernels.attention.triton import TritonKernel
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.gpu.launcher import Launcher
from tests import cudnn_double
from tests.completions import rows_of
from tests.support import dense_attention, random_qkv, with_gradients
from tests.trees import random_sequences, seen_by

cudnn_double.install()


CASES = {
    "ring, with a window that reaches one rank": ("ring", {"cp": 6}, XlaKernel(8), 9),
    "ulysses": ("ulysses", {"cp": 2, "tp": 2}, XlaKernel(16), None),
    "hybrid": ("hybrid", {"cp": 4}, XlaKernel(16), 40),
    "allgather": ("allgather", {"cp": 3}, XlaKernel(16), 40),
    "the fused kernel": ("ring", {"cp": 2}, TritonKernel(Launcher(interpret=True)), 40),
    "cuDNN": ("ring", {"cp": 2}, CudnnKernel(XlaKernel()), 40),
}


@pytest.mark.parametrize(("style", "mesh", "kernel", "window"), CASES.values(), ids=CASES)
def test_each_style_and_kernel_matches_dense_attention(style, mesh, kernel, window, tmp_path):
    records = [{"sequences": random_sequences(*given)} for given in ((7, 9, 45), (1, 3, 9))]
    batch = rows_of(tmp_path, records, "data.seq_len=301 data.packing=true").batch(np.arange(1))
    assert len(batch.tree.earlier) > 1 and (batch.segment_ids > 0).sum() > 200
    cp = make_context(make_mesh(**mesh), 301, style=style, ulysses=2 if style == "hybrid" else None)
    cp, half = with_kernels(cp, (kernel,)), kernel.name == "cudnn"
    inputs = [x.astype(np.float16 if half else np.float32) for x in random_qkv(1, 301, 4, 2)]

    def ours(*qkv):
        offsets = cp.shard_replicated(document_offsets(batch.segment_ids), -1)
        earlier = jax.tree.map(partial(cp.shard_replicated, fill=0), batch.tree.earlier)
        return cp.unshard(attend(cp, *map(cp.shard, qkv), offsets, 8**-0.5, window, None, earlier))

    got = with_gradients(ours, *inputs)

    mask = np.zeros((1, 301, 301), bool)
    for token in np.flatnonzero(batch.segment_ids[0]):
        mask[0, token, seen_by(batch, 0, token)[-(window or 301) :]] = True
    dense = partial(dense_attention, mask=mask)
    for found, want in zip(got, with_gradients(dense, *(x.astype(np.float32) for x in inputs)), strict=True):
        np.testing.assert_allclose(found.astype(np.float32), want, atol=6e-3 if half else 2e-5)


def test_no_tile_between_two_branches_is_visited(tmp_path):
    sequences = [{"input_ids": [1] * 33 + [n] * 15} for n in (2, 3, 4)]
    batch = rows_of(tmp_path, [{"sequences": sequences}], "data.seq_len=80").batch(np.arange(1))

    masks = causal_ranges(np.arange(80)[None], document_offsets(batch.segment_ids)), *batch.tree.earlier

    own, trunk = (np.stack(jax.device_get(key_tiles(mask, 16, 16)), -1)[0].tolist() for mask in masks)
    assert own == [[0, 1], [0, 2], [0, 3], [3, 4], [4, 5]] and trunk == [[0, 0]] * 3 + [[0, 2]] * 2
