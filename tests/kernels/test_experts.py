import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp.kernels.experts.interface import Activation, ExpertWeights
from jaxcp.kernels.experts.xla import GroupedProducts
from tests.support import relative_error

TOKENS, EXPERTS = 45, 4
ROUTINGS = {
    "spread": np.argsort(np.random.default_rng(0).random((TOKENS, EXPERTS)))[:, :2],
    "all to the same two": np.tile([3, 1], (TOKENS, 1)),
    "all padding": np.full((TOKENS, 2), EXPERTS),
}


def every_expert_on_every_token(x, routing, weights, choices):
    gate, up = jnp.einsum("tw,egiw->gtei", x, weights.up) + weights.up_bias.swapaxes(0, 1)[:, None]
    chosen = (choices[:, :, None] == np.arange(EXPERTS)[None, None]).any(1)
    return jnp.einsum("tei,ewi,te->tw", jax.nn.silu(gate) * up, weights.down, routing * chosen)


@pytest.mark.parametrize("choices", ROUTINGS.values(), ids=ROUTINGS)
def test_grouped_products_drop_no_token_however_they_are_routed(choices):
    random, products = np.random.default_rng(1), GroupedProducts(Activation(), (16, 4))
    shapes = (TOKENS, 6), (TOKENS, 6), (TOKENS, EXPERTS), (EXPERTS, 2, 5, 6), (EXPERTS, 2, 5), (EXPERTS, 6, 5)
    x, dy, routing, *weights = (random.standard_normal(shape, np.float32) for shape in shapes)
    inputs = x, routing, choices, ExpertWeights(*weights)

    got = jax.jit(products.forward)(*inputs), jax.jit(products.backward, static_argnums=5)(*inputs, dy, False)

    y, pullback = jax.vjp(
        lambda *given: every_expert_on_every_token(*given, choices), x, routing, ExpertWeights(*weights)
    )
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves((y, pullback(dy))), strict=True):
        assert relative_error(ours, theirs) < 1e-5 if theirs.any() else not ours.any()
