import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.attention.reference import TOLERANCE
from jaxcp.kernels.sparse.interface import NONE
from jaxcp.kernels.sparse.pallas import PallasSparse
from jaxcp.kernels.sparse.reference import sparse_errors
from jaxcp.kernels.sparse.xla import XlaSparse

KERNELS = {
    "xla": XlaSparse(tile=16, tiles_in_block=3, gathered=2**15),
    "pallas": PallasSparse(interpret=True, workspace=1),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_choice_is_exact_and_attention_is_that_through_a_dense_mask(kernel, dtype):
    heads = 19 if dtype == "float32" else 3  # more than a tile of them, and fewer

    errors = sparse_errors(KERNELS[kernel], heads, key_dim=88, value_dim=72, index_dim=12, dtype=dtype, queries=35)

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
