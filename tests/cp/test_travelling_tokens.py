from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxcp.cp.experts import Rounds, TravellingTokens, plan_rounds
from jaxcp.kernels.experts.interface import Activation, ExpertWeights
from jaxcp.kernels.experts.xla import GroupedProducts
from tests.support import relative_error

RANKS, TOKENS, EXPERTS, OWNED = 4, 19, 5, 2  # the ranks own two, two, one and none
SPREAD = np.argsort(np.random.default_rng(0).random((RANKS * TOKENS, EXPERTS)))[:, :2]
TOKEN = np.arange(RANKS * TOKENS)[:, None]
ROUTINGS = {
    "spread": SPREAD,
    "all to one rank": np.tile([3, 2], (len(TOKEN), 1)),
    "all twice to one expert": np.full(SPREAD.shape, 4),
    "only one rank has tokens": np.where(TOKEN // TOKENS == 2, [0, 4], EXPERTS),
    "some padding": np.where(TOKEN % 3 == 0, EXPERTS, SPREAD),
    "all padding": np.full(SPREAD.shape, EXPERTS),
}


def on_ranks(function, out_specs):
    mesh = Mesh(jax.devices()[:RANKS], "x")
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=PartitionSpec("x"), out_specs=out_specs, check_vma=False)
    )


def both_passes(products, dy, *inputs):
    return products.forward(*inputs), products.backward(*inputs, dy, False)


@pytest.mark.parametrize(
    ("rounds", "dtype", "limit"), [(Rounds(4, 2, 3), "float32", 1e-5), (Rounds(2, 10, 0), "float16", 1e-3)], ids=str
)
def test_any_routing_gives_what_one_device_does(rounds, dtype, limit):
    random, own = np.random.default_rng(1), GroupedProducts(Activation(), (8,))
    shapes = (len(TOKEN), 7), (len(TOKEN), 7), (RANKS * OWNED, 2, 5, 7), (RANKS * OWNED, 7, 5)
    x, dy, up, down = (random.standard_normal(shape).astype(dtype) for shape in shapes)
    routing = random.random((len(TOKEN), EXPERTS), np.float32)
    travelling = on_ranks(partial(both_passes, TravellingTokens(own, ("x",), rounds)), PartitionSpec("x"))
    alone = jax.jit(partial(both_passes, own))

    for name, choices in ROUTINGS.items():
        got = travelling(dy, x, routing, choices, ExpertWeights(up, None, down))

        want = alone(dy, x, routing, choices, ExpertWeights(up[:EXPERTS], None, down[:EXPERTS]))
        for ours, theirs in zip(jax.tree.leaves(jax.device_get(got)), jax.tree.leaves(want), strict=True):
            assert relative_error(ours[: len(theirs)], theirs) < limit if theirs.any() else not ours.any(), name
            assert not ours[len(theirs) :].any(), name


def test_a_token_visits_each_rank_of_its_experts_once_and_no_other():
    class Stamping:
        """Marks whatever arrives with its rank, and counts the rows that aren't empty."""

        def backward(self, x, routing, choices, weights, dy, frozen, into):
            stamped = x * jax.nn.one_hot(jax.lax.axis_index("x"), RANKS)[None]
            return stamped, routing, (x[:, 0] != 0).sum(keepdims=True) + (0 if into is None else into)

    def visits(x, routing, choices):
        products, weights = (
            TravellingTokens(Stamping(), ("x",), Rounds(3, 2, 4)),
            ExpertWeights(np.zeros(OWNED), *[0] * 2),
        )
        return products.backward(x, routing, choices, weights, x, False)[::2]

    choices = ROUTINGS["some padding"]
    stamps, arrivals = on_ranks(visits, PartitionSpec("x"))(
        jnp.ones((len(TOKEN), RANKS)), jnp.ones((len(TOKEN), EXPERTS)), choices
    )

    want = np.array(
        [[any(e < EXPERTS and e // OWNED == rank for e in row) for rank in range(RANKS)] for row in choices]
    )
    np.testing.assert_array_equal(stamps, want)
    np.testing.assert_array_equal(arrivals, want.sum(0))


def test_the_planned_rounds_hold_an_even_routing_and_not_much_more():
    rounds = plan_rounds(5462, 8, 256, 24, 16384)

    choices = np.argsort(np.random.default_rng(0).random((5462, 256)))[:, :8]
    longest = max((choices // 11 == rank).any(1).sum() for rank in range(24))
    assert longest < rounds.planned * rounds.size < 1.35 * longest
    assert 0 < rounds.overflow <= rounds.size <= 16384 // 24


def test_there_is_no_loop_where_nearly_every_token_goes_to_every_rank():
    assert plan_rounds(1000, 8, 128, 4, 2000) == Rounds(2, 500, 0)
