from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu_parts.definitions import errors_by_definition
from jaxcp.kernels.attention.interface import NO_KEYS, Problem
from jaxcp.kernels.attention.mask import Ranges, TreeRanges, causal_ranges, key_tiles, query_plan
from jaxcp.kernels.attention.triton import TritonKernel
from jaxcp.kernels.attention.workload import attention_workload
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.gpu.launcher import Launcher
from tests.support import dense_attention, dense_mask, random_qkv, relative_error, segments_of, with_gradients


def run_kernel(kernel, q, k, v, dout, ranges):
    @jax.jit
    def both(q, k, v, dout, ranges):
        scale = q.shape[-1] ** -0.5
        out, lse = kernel.forward(q, k, v, ranges, scale)
        return lse, out, *kernel.backward(q, k, v, ranges, scale, dout, lse, (dout * out).sum(-1))

    return both(q, k, v, dout, ranges)


KERNELS = pytest.mark.parametrize(
    "kernel", [XlaKernel(tile=32), TritonKernel(Launcher(interpret=True))], ids=lambda k: k.name
)


@KERNELS
@pytest.mark.parametrize(("queries", "keys"), [(150, 77), (5, 1)])
def test_any_ranges_on_any_lengths_match_dense_attention(kernel, queries, keys):
    q, _, _, dout = random_qkv(2, queries, 6, 2)
    _, k, v, _ = random_qkv(2, keys, 6, 2, seed=1)
    start, end = np.random.default_rng(0).integers(keys + 1, size=(2, 2, queries))
    mask = (start[..., None] <= np.arange(keys)) & (np.arange(keys) < end[..., None])

    lse, *got = run_kernel(kernel, q, k, v, dout, Ranges(start, end))

    for ours, dense in zip(got, with_gradients(lambda *qkv: dense_attention(*qkv, mask), q, k, v, dout), strict=True):
        np.testing.assert_allclose(ours, dense, atol=1e-5)
    assert (np.asarray(lse)[start >= end] == np.float32(NO_KEYS)).all()


@KERNELS
def test_results_join_running_sums_and_values_have_their_own_width(kernel):
    q, k, _, _ = random_qkv(1, 300, 4, 2, dim=24)
    _, _, v, dout = random_qkv(1, 300, 4, 2, dim=40, seed=1)
    positions = np.r_[0:100, 0:190, [-1] * 10][None]  # no query of the last tile sees a key before 90
    whole = causal_ranges(jnp.arange(300)[None], positions)
    early, late = (Ranges(*(jnp.clip(bound, *part) for bound in whole)) for part in ((0, 90), (90, 300)))

    @jax.jit
    def in_two_parts(q, k, v, dout):
        out, lse = kernel.forward(q, k, v, early, 24**-0.5, into=kernel.forward(q, k, v, late, 24**-0.5))
        rest = 24**-0.5, dout, lse, (dout * out).sum(-1)
        return out, *kernel.backward(q, k, v, early, *rest, into=kernel.backward(q, k, v, late, *rest))

    mask = dense_mask(segments_of([[100, 190]], 300))
    want = with_gradients(lambda *qkv: dense_attention(*qkv, mask), q, k, v, dout)
    for ours, dense in zip(in_two_parts(q, k, v, dout), want, strict=True):
        np.testing.assert_allclose(ours, dense, atol=1e-5)


@KERNELS
def test_a_tile_that_no_range_touches_is_never_read(kernel):
    q, k, v, dout = random_qkv(1, 384, 2, 1)
    k[:, 128:256] = v[:, 128:256] = np.nan  # a mask alone would multiply these by 0, and get NaN
    positions = np.r_[0:128, [-1] * 128, 0:128][None]

    results = run_kernel(kernel, q, k, v, dout, causal_ranges(jnp.arange(384)[None], positions))

    assert all(np.isfinite(result).all() for result in results)


def random_tree(tokens, seed):
    """Each token's parent, depth first with the heaviest child first, and the ranges that its ancestors make."""
    random = np.random.default_rng(seed)

    def grow(first, size, parent):
        trunk = size if size < 8 else int(random.integers(1, size // 4 + 1))
        parents, rest = [parent, *range(first, first + trunk - 1)], size - trunk
        for part in filter(None, sorted(np.diff([0, *np.sort(random.integers(rest + 1, size=2)), rest]), reverse=True)):
            parents += grow(first + len(parents), part, first + trunk - 1)
        return parents

    parents, runs = grow(0, tokens, -1), []
    for token, parent in enumerate(parents):
        *earlier, (start, end) = runs[parent] if parent >= 0 else [(token, token)]
        runs.append([*earlier, (start, token + 1)] if end == token else [*earlier, (start, end), (token, token + 1)])
    most = max(map(len, runs))
    bounds = np.array([[*each[:-1], *[(0, 0)] * (most - len(each)), each[-1]] for each in runs])
    *earlier, own = (Ranges(*bounds[:, number].T[:, None]) for number in range(most))
    return parents, TreeRanges(own, tuple(earlier))


@KERNELS
def test_in_a_prefix_tree_each_token_sees_its_ancestors_and_itself(kernel):
    parents, ranges = random_tree(260, seed=0)
    q, k, v, dout = random_qkv(1, 260, 2, 1)
    mask = np.eye(260, dtype=bool)
    for token, parent in enumerate(parents[1:], 1):
        mask[token] |= mask[parent]

    _, *got = run_kernel(kernel, q, k, v, dout, ranges)

    assert len(ranges.earlier) >= 3
    want = with_gradients(lambda *qkv: dense_attention(*qkv, mask[None]), q, k, v, dout)
    for ours, dense in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, dense, atol=1e-5)


@pytest.mark.parametrize(
    ("key_dim", "value_dim", "gpu"), [(128, 128, 80), (128, 128, 90), (192, 128, 90), (512, 512, 90)]
)
def test_each_choice_of_tiles_gives_the_xla_kernels_results_in_16_bits(key_dim, value_dim, gpu):
    problem, launcher = Problem(1, 150, 150, 2, 1, key_dim, value_dim, "float16"), Launcher(gpu, interpret=True)
    workload = attention_workload(problem)
    inputs = workload.inputs()
    counts = {launch.key: len(launch.candidates) for launch, _ in workload.launches(TritonKernel, launcher)}
    want = jax.jit(partial(workload.run, XlaKernel()))(*inputs)

    for number in range(max(counts.values())):
        kernel = TritonKernel(launcher.with_tiles({key: min(number, count - 1) for key, count in counts.items()}))
        got = jax.jit(partial(workload.run, kernel))(*inputs)

        assert got["dq"].dtype == jnp.float16
        assert max(relative_error(np.float32(got[name]), want[name]) for name in want) < 2**-10


def test_the_fused_kernel_passes_the_check_that_a_run_starts_with():
    workload = attention_workload(Problem(1, 64, 64, 1, 1, 20, 20, "float16"))

    errors = errors_by_definition(workload, TritonKernel(Launcher(interpret=True)))

    assert errors.pop("lse") < 1e-6
    assert max(errors.values()) < 2**-11


def test_a_key_tile_is_visited_by_the_query_tiles_that_touch_it_and_masked_unless_all_see_it_whole():
    ranges = Ranges(jnp.array([[0, 0, 0, 0, 0, 0, 0, 0, 8, 8]]), jnp.array([[1, 2, 3, 4, 5, 6, 2, 2, 9, 10]]))

    assert query_plan(ranges, 2, 2, 5).tolist() == [[[0, 1, 4, 4], [1, 2, 3, 3], [2, 2, 2, 3], [0] * 4, [4, 4, 4, 5]]]


def test_ranges_say_causality_documents_windows_and_padding():
    ranges = causal_ranges(jnp.arange(8)[None], jnp.array([[0, 1, 2, 0, 1, 2, 3, -1]]), window=3)

    assert ranges.start.tolist() == [[0, 0, 0, 3, 3, 3, 4, 8]]
    assert ranges.end.tolist() == [[1, 2, 3, 4, 5, 6, 7, 8]]
    assert [bound.tolist() for bound in key_tiles(ranges, 2, 2)] == [[[0, 0, 1, 2]], [[1, 2, 3, 4]]]
