"""The layout, offsets and merging round cuDNN, with a double in its place. float16 keeps its rounding small."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu_parts.definitions import errors_by_definition
from jaxcp import UserError, make_context, make_mesh, ring_attention
from jaxcp.cp.layout import Stripes
from jaxcp.cp.make import with_kernels
from jaxcp.kernels.attention import cudnn_calls
from jaxcp.kernels.attention.cudnn import CudnnKernel, longest_documents
from jaxcp.kernels.attention.interface import Problem
from jaxcp.kernels.attention.mask import causal_ranges
from jaxcp.kernels.attention.workload import attention_workload
from jaxcp.kernels.attention.xla import XlaKernel
from tests import cudnn_double
from tests.support import dense_attention, dense_mask, random_qkv, segments_of, with_gradients

cudnn_double.install()


class Nothing(XlaKernel):
    """As the kernel for short documents, it shows that cuDNN was given all the work."""

    def forward(self, *_, window, into):
        return into

    def backward(self, *_, window, into):
        return into


def test_the_longest_documents_are_found_in_the_order_of_the_text():
    positions = jnp.array([[0, 1, 0, 1, 2, 3, 4, -1], [0, 0, 1, 2, 0, 1, 2, 3]])
    ranges = causal_ranges(jnp.arange(8)[None], positions, window=2)

    assert [x.tolist() for x in longest_documents(ranges, 2, 3)] == [[2, 9, 12], [2, 9, 12], [5, 3, 4]]
    assert [x.tolist()[3:] for x in longest_documents(ranges, 2, 6)] == [[9, 12, 16], [9, 12, 16], [3, 4, 0]]


@pytest.mark.parametrize("heads_at_a_time", [1, 8])
def test_the_start_up_check_passes_however_the_heads_are_split(heads_at_a_time):
    kernel = CudnnKernel(XlaKernel(), most_elements=2 * 421 * 16 * heads_at_a_time)
    workload = attention_workload(Problem(1, 64, 64, 3, 1, 16, 16, "bfloat16"))

    assert max(errors_by_definition(workload, kernel).values()) < 2**-8


FEW, MANY = [[131], [1, 70, 2, 50]], [[7] * 9 + [60], [1, 1, 1, 90, 3, 2, 9, 20]]
CASES = {
    "ulysses": ({"cp": 2, "tp": 2}, "ulysses", FEW, 17),
    "ring": ({"cp": 3}, "ring", FEW, None),
    "ring with a window": ({"dp": 2, "cp": 4}, "ring", FEW, 24),
    "hybrid": ({"cp": 6}, "hybrid", FEW, 9),
    "more documents than cuDNN takes": ({"cp": 4}, "hybrid", MANY, None),
    "a window that goes to the spare kernel": ({"cp": 4}, "ring", FEW, 10),
}


@pytest.mark.parametrize(("mesh", "style", "rows", "window"), CASES.values(), ids=CASES)
def test_each_style_matches_dense_attention(mesh, style, rows, window):
    segments, inputs = segments_of(rows, 131), [x.astype(np.float16) for x in random_qkv(2, 131, 8, 2)]
    cp = make_context(make_mesh(**mesh), 131, style=style, ulysses=2 if style == "hybrid" else None)
    spares = (XlaKernel(),) if window == 10 else ()
    cp = with_kernels(cp, (CudnnKernel(XlaKernel() if rows is MANY else Nothing()), *spares))

    got = with_gradients(partial(ring_attention, cp=cp, segment_ids=segments, window=window), *inputs)

    assert isinstance(cp.layout, Stripes) == (style != "ulysses")
    dense = partial(dense_attention, mask=dense_mask(segments, window))
    for ours, want in zip(got, with_gradients(dense, *(x.astype(np.float32) for x in inputs)), strict=True):
        np.testing.assert_allclose(ours.astype(np.float32), want, atol=4e-3, rtol=2e-3)


def test_gradients_too_small_to_square_are_right():
    q, k, v, dout = (x.astype(jnp.bfloat16) for x in random_qkv(1, 40, 2, 1))
    attention = partial(ring_attention, cp=with_kernels(make_context(make_mesh(), 40), (CudnnKernel(Nothing()),)))

    small, plain = (with_gradients(attention, q, k, v, dout * jnp.bfloat16(size))[1] for size in (2.0**-80, 1))

    np.testing.assert_array_equal(small.astype(np.float32) * 2.0**80, plain.astype(np.float32))


@pytest.mark.parametrize(
    ("style", "dtype", "window", "words"),
    [("ring", "float32", None, "float32"), ("ring", "bfloat16", 7, "2 ranks"), ("allgather", "bfloat16", None, "keys")],
)
def test_what_cudnn_cannot_do_is_named(style, dtype, window, words):
    cp = with_kernels(make_context(make_mesh(cp=2), 32, style=style), (CudnnKernel(XlaKernel()),))
    q = jax.ShapeDtypeStruct((1, 32, 2, 8), dtype)

    with pytest.raises(UserError, match=words):
        jax.eval_shape(partial(ring_attention, cp=cp, window=window), q, q, q)


@pytest.mark.parametrize(("version", "found"), [(91200, "9.12"), (92401, "9.24"), (92500, None), (100000, None)])
def test_a_cudnn_that_cannot_take_empty_documents_is_not_used(monkeypatch, version, found):
    monkeypatch.setattr(cudnn_calls, "version", lambda: version)

    reason = cudnn_calls.version_unsupported_reason()

    assert reason.endswith(f"this is {found}") if found else reason is None
