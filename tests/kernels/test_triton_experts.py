"""The interpreter fills a program's results with NaN first, so these tests also see any use of what was not written."""

from dataclasses import dataclass
from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl

from benchmarks.gpu_parts.definitions import errors_by_definition
from jaxcp.kernels.experts import triton_routes
from jaxcp.kernels.experts.interface import Activation, ExpertWeights
from jaxcp.kernels.experts.triton import TritonExperts
from jaxcp.kernels.experts.triton_activations import activation
from jaxcp.kernels.experts.workload import expert_workload
from jaxcp.kernels.experts.xla import GroupedProducts, XlaExperts
from jaxcp.kernels.gpu.launcher import Launcher, Tiles
from jaxcp.kernels.workload import TOLERANCE
from tests.support import relative_error

INTERPRETED = Launcher(interpret=True)
TOKENS, EXPERTS, WIDTH, INNER = 70, 3, 38, 35
SPREAD = np.argsort(np.random.default_rng(0).random((TOKENS, EXPERTS)))[:, :2]
ROUTINGS = {
    "some padding": np.where(np.arange(TOKENS)[:, None] % 3 == 0, EXPERTS, SPREAD),
    "all twice to one": np.full((TOKENS, 2), 1),
    "a whole tile and a single token": np.repeat([[0, 0], [EXPERTS, 2], [EXPERTS] * 2], [64, 1, 5], axis=0),
    "all padding": np.full((TOKENS, 2), EXPERTS),
}
ACTIVATIONS = (
    Activation(),
    Activation("gelu_tanh"),
    Activation(sharpness=1.702, limit=7.0, offset=1.0),
    Activation(limit=2.0),
    Activation("gelu_tanh", inputs=1),
    Activation("gelu", inputs=1),
    Activation("relu_squared", inputs=1),
)


@partial(jax.jit, static_argnums=(0, 1))
def both_passes(products, frozen, into, dy, *inputs):
    return products.forward(*inputs), products.backward(*inputs, dy, frozen, into)


def expert_errors(kernel, activation, **sizes):
    return errors_by_definition(expert_workload(activation, TOKENS, EXPERTS, 2, **sizes), kernel)


def compare(kernel, activation, dtype, routings, *, bias=False, frozen=False, add=False, width=WIDTH, inner=INNER):
    random, wide = np.random.default_rng(1), (EXPERTS, activation.inputs, inner)
    shapes = (TOKENS, width), (TOKENS, width), (*wide, width), wide, (EXPERTS, width, inner)
    x, dy, up, up_bias, down = ((0.4 * random.standard_normal(shape)).astype(dtype) for shape in shapes)
    routing, weights = random.random((TOKENS, EXPERTS), np.float32), ExpertWeights(up, up_bias if bias else None, down)
    into = jax.tree.map(np.float32, weights) if add else None
    both = kernel.products(activation, TOKENS), GroupedProducts(activation, (16,))

    for name in routings:
        unread = np.where((ROUTINGS[name] == EXPERTS).all(1, keepdims=True), np.nan, 0).astype(dtype)
        inputs = into, dy + unread, x + unread, routing, ROUTINGS[name], weights
        got, want = (both_passes(products, frozen, *inputs) for products in both)

        assert jax.tree.structure(got) == jax.tree.structure(want)
        for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
            assert ours.shape == theirs.shape
            limit = 1e-5 if dtype == "float32" else 1e-3
            assert relative_error(ours, theirs) < limit if theirs.any() else not ours.any(), name


def test_the_kernel_agrees_with_the_loops_under_any_routing():
    compare(TritonExperts(INTERPRETED), Activation(), "float16", ROUTINGS, bias=True)


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"add": True}], ids=str)
def test_tokens_that_outgrow_the_workspace_are_taken_in_chunks(options):
    kernel = TritonExperts(INTERPRETED, workspace=9_000)
    compare(
        kernel,
        Activation("relu_squared", inputs=1),
        "float32",
        ["some padding"],
        bias=True,
        width=14,
        inner=11,
        **options,
    )


@pytest.mark.parametrize(("dtype", "number"), [("float16", 0), ("float16", 2), ("float16", 3), ("float32", 1)])
def test_each_size_of_tiles_gives_the_same(dtype, number):
    class Choosing(Launcher):
        def __call__(self, name, program, grid, candidates, /, **arguments):
            return super().__call__(name, program, grid, candidates[number:] or candidates, **arguments)

    width, inner = (264, 136) if number == 0 else (136, 72) if dtype == "float16" else (72, 40)
    compare(
        TritonExperts(Choosing(interpret=True)), Activation(), dtype, ["all twice to one"], width=width, inner=inner
    )


@triton.jit
def activate(gate, up, out, F: tl.constexpr, INPUTS: tl.constexpr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    found = activation(tl.load(gate + at), tl.load(up + at), F, INPUTS)
    for number in tl.static_range(3):
        tl.store(out + number * SIZE + at, found[number])


@pytest.mark.parametrize("function", ACTIVATIONS, ids=repr)
def test_an_activation_and_its_derivatives_are_those_of_jax_even_at_its_limits(function):
    points = np.float32([-200, -9, -7, -3.3, -2, -1, -0.1, 0, 0.2, 0.9, 1.5, 2, 4.1, 7, 12, 200])
    gate, up = (x.ravel() for x in np.meshgrid(points, points))

    got = INTERPRETED(
        "activate", activate, lambda _: (1,), [Tiles(4, 1, SIZE=256)], gate=gate, up=up, F=function,
        INPUTS=function.inputs, results={"out": jax.ShapeDtypeStruct((3, 256), jnp.float32)},
    )["out"]  # fmt: skip

    with jax.enable_x64():  # in float32, JAX's own tanh is the less exact
        value, pullback = jax.vjp(function, *np.float64([gate, up])[: function.inputs])
        want, size = np.stack([value, *pullback(np.ones(256))]), np.maximum(abs(up), 1)
    np.testing.assert_allclose(np.asarray(got)[: len(want)] / size, want / size, rtol=1e-5, atol=2e-6)
    assert {each.curve for each in ACTIVATIONS} == set(get_args(Activation.__annotations__["curve"]))


def test_routes_are_a_stable_sort_in_which_no_two_experts_share_a_tile():
    counts, experts, tiles = [129, 0, 127, 256, 1, 90], 5, 603 // 128 + 5
    choices = np.random.default_rng(0).permutation(np.repeat(np.arange(6, dtype=np.int32), counts))
    shapes = {"of_row": (tiles * 128,), "of_tile": (tiles,), "spans": (experts, 2)}

    found = INTERPRETED(
        "route", triton_routes.route, lambda _: (experts,), [Tiles(4, 1, STREAMED=256)], choices=choices, count=603,
        tiles=tiles, results={name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()},
    )  # fmt: skip

    assert found["of_tile"].tolist() == [0, 0, -1, 2, -1, 3, 3, -1, 4]
    for expert, (start, end) in enumerate(found["spans"].tolist()):
        rows = found["of_row"].tolist()[start : end + -end % 128]
        assert rows == np.flatnonzero(choices == expert).tolist() + [-1] * (-end % 128)


def test_the_check_passes_the_kernel():
    errors = expert_errors(
        TritonExperts(INTERPRETED),
        Activation(sharpness=1.702, limit=7.0, offset=1.0),
        width=64,
        inner=24,
        bias=True,
        dtype="float16",
    )

    assert set(errors) == {"y", "dx", "drouting", "frozen dx", "frozen drouting", "dup", "dup_bias", "ddown"}
    assert all(error < TOLERANCE["float16"] / 3 for error in errors.values()), errors


def test_the_check_sees_one_lost_token():
    @dataclass(frozen=True)
    class Forgetful(GroupedProducts):
        def _sort(self, choices, experts):
            return super()._sort(choices.at[1, 0].set(experts), experts)

    class Kernel(XlaExperts):
        def products(self, activation, tokens_per_expert):
            return Forgetful(activation, (128,))

    errors = expert_errors(
        Kernel(), Activation("relu_squared", inputs=1), width=24, inner=11, bias=False, dtype="bfloat16"
    )

    assert len(errors) == 7 and min(errors.values()) > TOLERANCE["bfloat16"], errors
