from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu_parts.definitions import errors_by_definition
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.sparse.interface import NONE
from jaxcp.kernels.sparse.triton import TritonSparse
from jaxcp.kernels.sparse.workload import SparseSizes, _balance, sparse_workload
from jaxcp.kernels.sparse.xla import XlaSparse
from jaxcp.kernels.workload import TOLERANCE

KERNELS = {
    "xla": XlaSparse(tile=16, tiles_in_block=3, gathered=2**15),
    "triton": TritonSparse(Launcher(interpret=True), workspace=1),
}
# The widths of keys and values, and the queries, for the interpreter, which is slow.
SMALL_AND_ODD = {"float32": (40, 24, 2), "float16": (156, 140, 4)}


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("xla", "float32"), ("xla", "bfloat16"), ("triton", "float32"), ("triton", "float16")]
)
def test_the_choice_is_exact_and_attention_is_that_through_a_dense_mask(kernel, dtype):
    heads = 19 if dtype == "float32" else 3  # more than a tile of them, and fewer
    key_dim, value_dim, queries = (88, 72, 35) if kernel == "xla" else SMALL_AND_ODD[dtype]
    workload = sparse_workload(queries, 700, SparseSizes(heads, key_dim, value_dim, 3, 12, 70), dtype)

    errors = errors_by_definition(workload, KERNELS[kernel])

    assert max(errors.values()) < TOLERANCE[dtype], errors


@pytest.mark.parametrize("kernel", KERNELS)
def test_of_tied_keys_the_first_win_and_a_short_document_takes_all_of_its_own(kernel):
    keys = np.zeros((1, 600, 1), np.float32)
    keys[0, [310, 599], 0], keys[0, 302, 0] = 2, 1
    weights = jnp.array([[[1.0], [-1.0], [0.0], [1.0], [1.0]]])  # a negative weight makes the others' scores -0
    candidates = Ranges(jnp.array([[300, 300, 300, 598, 7]]), jnp.array([[600, 600, 600, 600, 7]]))

    chosen = jax.jit(KERNELS[kernel].choose, static_argnums=4)(jnp.ones((1, 5, 1, 1)), weights, keys, (candidates,), 4)

    assert np.sort(chosen[0]).tolist() == [
        [300, 302, 310, 599],
        [300, 301, 303, 304],
        [300, 301, 302, 303],
        [NONE, NONE, 598, 599],
        [NONE] * 4,
    ]


def test_queries_in_a_later_chunk_choose_by_their_own_scores_from_any_number_of_ranges():
    keys = jnp.arange(200.0).reshape(1, 200, 1)
    weights = jnp.ones((1, 130, 1)).at[0, 129].set(-1)
    bounds = np.zeros((3, 2, 1, 130), np.int32)
    bounds[:, :, 0, [0, 129]] = np.array([[1, 3], [120, 135], [198, 200]])[..., None]

    chosen = KERNELS["triton"].choose(jnp.ones((1, 130, 1, 1)), weights, keys, tuple(Ranges(*x) for x in bounds), 3)

    assert chosen[0, ::129].tolist() == [[134, 198, 199], [1, 2, 120]]
    assert (chosen[0, 1:129] == NONE).all()


def test_sinkhorn_finds_its_way_back_through_all_rounds_of_matrices_that_fill_no_tile():
    logits, dy = np.random.default_rng(0).standard_normal((2, 3, 3, 2, 75), np.float32)
    sample = partial(_balance, rounds=19), (np.exp(4 * logits) + 1e-6, dy)
    workload = sparse_workload(1, 1, SparseSizes(*[1] * 6), "float32")._replace(samples=lambda _: [sample])

    errors = errors_by_definition(workload, KERNELS["triton"])

    assert max(errors.values()) < TOLERANCE["float32"], errors
