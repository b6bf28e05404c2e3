"""Completions that follow one copy of their prompt, against a dense mask in which each directly follows it."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxcp import make_context, make_mesh
from jaxcp.cp.attention import attend
from jaxcp.cp.make import with_kernels
from jaxcp.kernels.attention.cudnn import CudnnKernel
from jaxcp.kernels.attention.mask import Ranges, causal_ranges, document_offsets, key_tiles, prompt_ranges
from jaxcp.kernels.attention.triton import TritonKernel
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.gpu.launcher import Launcher
from tests import cudnn_double
from tests.completions import rows_of
from tests.support import dense_attention, random_qkv, with_gradients

cudnn_double.install()


def row_of(folder, sizes, seq_len):
    records = [
        {"prompt_ids": [1] * p, "completion_ids": [[1] * n for n in each], "advantages": 0} for p, *each in sizes
    ]
    return rows_of(folder, records, f"objective.type=grpo data.seq_len={seq_len}").batch(np.arange(1))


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
    batch = row_of(tmp_path, [(150, 50, 3, 45), (2, 9, 1), (1, 20, 7)], 301)
    cp = make_context(make_mesh(**mesh), 301, style=style, ulysses=2 if style == "hybrid" else None)
    cp, half = with_kernels(cp, (kernel,)), kernel.name == "cudnn"
    inputs = [x.astype(np.float16 if half else np.float32) for x in random_qkv(1, 301, 4, 2)]

    def ours(*qkv):
        offsets = cp.shard_replicated(document_offsets(batch.segment_ids), -1)
        prompts = Ranges(*(cp.shard_replicated(x, 0) for x in (batch.records.prompt_starts, batch.records.prompt_ends)))
        return cp.unshard(attend(cp, *map(cp.shard, qkv), offsets, 8**-0.5, window, None, prompts))

    got = with_gradients(ours, *inputs)

    record, completion, position = (x[0] for x in (*batch.records[:2], batch.position_ids))
    related = (record[:, None] == record) & (record > 0) & ((completion[:, None] == completion) | (completion == 0))
    back = position[:, None] - position
    dense = partial(dense_attention, mask=(related & (back >= 0) & (back < (window or 301)))[None])
    for found, want in zip(got, with_gradients(dense, *(x.astype(np.float32) for x in inputs)), strict=True):
        np.testing.assert_allclose(found.astype(np.float32), want, atol=6e-3 if half else 2e-5)


def test_no_tile_between_two_completions_is_visited(tmp_path):
    batch = row_of(tmp_path, [(33, 15, 15, 15)], 80)
    offsets, prompts = (
        document_offsets(batch.segment_ids),
        Ranges(batch.records.prompt_starts, batch.records.prompt_ends),
    )

    masks = causal_ranges(np.arange(80)[None], offsets), prompt_ranges(prompts, offsets, None)

    own, prompt = (np.stack(jax.device_get(key_tiles(mask, 16, 16)), -1)[0].tolist() for mask in masks)
    assert own == [[0, 1], [0, 2], [2, 3], [3, 4], [4, 5]] and prompt[2:] == [[0, 2]] * 3
