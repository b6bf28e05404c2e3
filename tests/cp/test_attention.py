from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxcp import UserError, make_context, make_mesh, ring_attention
from jaxcp.cp.layout import Layout
from jaxcp.cp.make import default_group
from jaxcp.cp.ring import hops
from jaxcp.cp.ulysses import share_heads
from jaxcp.kernels.attention.interface import NO_KEYS, merge
from jaxcp.kernels.attention.triton import TritonKernel
from jaxcp.kernels.gpu.launcher import Launcher
from tests.support import (
    array_shapes,
    dense_attention,
    dense_mask,
    random_qkv,
    relative_error,
    segments_of,
    with_gradients,
)

CASES = {
    "one device": ({}, 700, [[300, 390]], None, (4, 2)),
    "one long document": ({"cp": 2}, 2048, [[2048]], None, (2, 1)),
    "packed and padded": ({"cp": 3}, 2309, [[1, 255, 256, 900, 700], []], None, (4, 2)),
    "window across shards": ({"cp": 4}, 1531, [[1200, 331]], 300, (2, 2)),
    "61 tokens on 8 ranks": ({"cp": 8}, 61, [[61], [20, 30]], 7, (6, 3)),
    "a window that reaches one rank each way": ({"cp": 6}, 1531, [[1200, 331]], 129, (2, 1)),
    "a window that reaches two": ({"cp": 8}, 64, [[64], [20, 30]], 6, (2, 1)),
    "fewer tokens than ranks": ({"cp": 8}, 3, [[3]], None, (2, 1)),
    "all axes, 3 kv heads on tp=2": ({"dp": 2, "cp": 2, "tp": 2}, 1100, [[1100], [400, 600]], None, (6, 3)),
    "fewer kv heads than tp": ({"cp": 2, "tp": 4}, 600, [[600]], 1, (4, 1)),
}


@pytest.mark.parametrize(("mesh", "seq", "rows", "window", "heads"), CASES.values(), ids=CASES)
def test_output_and_gradients_match_dense_attention(mesh, seq, rows, window, heads):
    segments, inputs = segments_of(rows, seq), random_qkv(len(rows), seq, *heads)
    ring = partial(ring_attention, cp=make_context(make_mesh(**mesh), seq), segment_ids=segments, window=window)

    got = with_gradients(ring, *inputs)

    want = with_gradients(partial(dense_attention, mask=dense_mask(segments, window)), *inputs)
    for ours, dense in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, dense, atol=2e-5)


STYLES = {
    "ulysses": ("ulysses", {"cp": 2, "tp": 2}, (8, 4)),
    "ulysses, kv heads repeated": ("ulysses", {"dp": 2, "cp": 4}, (4, 2)),
    "ulysses, heads that cp does not divide": ("ulysses", {"cp": 4, "tp": 2}, (6, 3)),
    "ulysses, fewer heads than ranks": ("ulysses", {"cp": 5}, (2, 1)),
    "hybrid": ("hybrid", {"cp": 6}, (4, 2)),
    "hybrid, heads repeated and padded": ("hybrid", {"cp": 4, "tp": 2}, (6, 3)),
    "allgather": ("allgather", {"cp": 3, "tp": 2}, (6, 3)),
    "the fused kernel in the ring": ("ring", {"cp": 3, "tp": 2}, (4, 2)),
    "the fused kernel under allgather": ("allgather", {"cp": 2}, (2, 1)),
}


@pytest.mark.parametrize("case", STYLES)
def test_each_style_and_kernel_matches_dense_attention_on_packed_rows_with_a_window(case):
    style, mesh, heads = STYLES[case]
    segments, inputs = segments_of([[1531], [1, 255, 700, 400]], 1531), random_qkv(2, 1531, *heads)
    cp = make_context(make_mesh(**mesh), 1531, style=style, ulysses=2 if style == "hybrid" else None)
    if "fused" in case:
        cp = replace(
            cp, kernel=TritonKernel(Launcher(interpret=True)), layout=Layout.fit(1531, mesh["cp"], TritonKernel.tile)
        )

    got = with_gradients(partial(ring_attention, cp=cp, segment_ids=segments, window=500), *inputs)

    want = with_gradients(partial(dense_attention, mask=dense_mask(segments, 500)), *inputs)
    for ours, dense in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, dense, atol=2e-5)


@pytest.mark.parametrize(
    ("window", "route"), [(None, range(8)), (128, range(-1, 2)), (130, range(-2, 3)), (258, range(8))]
)
def test_a_short_window_takes_only_the_hops_that_it_reaches(window, route):
    assert hops(Layout(2**17, 8, 128), window) == route


@pytest.mark.parametrize(
    ("mesh", "heads", "group"), [({"cp": 8}, 32, 8), ({"cp": 8}, 28, 4), ({"cp": 4, "tp": 2}, 12, 2)]
)
def test_a_hybrid_group_is_by_default_the_most_ranks_that_divide_the_heads(mesh, heads, group):
    assert default_group(make_mesh(**mesh), heads) == group


def test_a_hybrid_group_stays_on_one_host():
    devices = np.array([SimpleNamespace(platform="cpu", process_index=n // 8) for n in range(32)])
    mesh = SimpleNamespace(devices=devices.reshape(1, 16, 2), shape={"cp": 16, "tp": 2})

    assert default_group(mesh, 64) == 4


def test_ulysses_repeats_key_heads_only_where_that_saves_work():
    assert share_heads(32, 8, 8) == (1, 32, 8)
    assert share_heads(32, 8, 16) == (2, 32, 16)
    assert share_heads(9, 3, 2) == (3, 10, 10)


def test_rows_that_are_sharded_once_give_the_same_output():
    cp, (q, k, v, _) = make_context(make_mesh(cp=4), 203), random_qkv(1, 203, 4, 2)

    out = cp.unshard(ring_attention(cp.shard(q), cp.shard(k), cp.shard(v), cp, sharded=True))

    np.testing.assert_allclose(out, dense_attention(q, k, v, dense_mask(np.ones((1, 203)))), atol=1e-5)


def test_scores_near_ten_thousand_stay_finite_and_right():
    q, k, v, dout = random_qkv(1, 96, 2, 1)
    q, k = q * 60, k * 60
    assert np.abs(np.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2))).max() / np.sqrt(8) > 1e4

    got = with_gradients(partial(ring_attention, cp=make_context(make_mesh(cp=4), 96)), q, k, v, dout)

    assert all(np.isfinite(x).all() for x in got)
    np.testing.assert_allclose(got[0], dense_attention(q, k, v, dense_mask(np.ones((1, 96)))), atol=5e-3)


def test_a_hop_with_no_keys_has_no_weight_in_the_merge():
    nothing = jnp.zeros((1, 2)), jnp.array([NO_KEYS])
    something = jnp.array([[0.1, -7.0]]), jnp.array([-1e4])

    for pair in ((nothing, something), (something, nothing)):
        np.testing.assert_equal(jax.device_get(merge(*pair)), jax.device_get(something))
    np.testing.assert_equal(jax.device_get(merge(nothing, nothing)), jax.device_get(nothing))


def test_the_error_of_bfloat16_does_not_grow_with_cp():
    inputs = [x.astype(jnp.bfloat16) for x in random_qkv(1, 1024, 4, 2, dim=32)]
    exact = with_gradients(
        partial(dense_attention, mask=dense_mask(np.ones((1, 1024)))), *(x.astype(np.float32) for x in inputs)
    )

    def errors(cp, style="ring"):
        got = with_gradients(partial(ring_attention, cp=make_context(make_mesh(cp=cp), 1024, style=style)), *inputs)
        return np.array([relative_error(ours, want) for ours, want in zip(got, exact, strict=True)])

    alone = errors(1)
    assert (alone < 2**-8).all()
    for style in ("ring", "ulysses", "allgather"):
        assert (errors(8, style) < 1.03 * alone).all(), style


def test_no_device_ever_holds_the_whole_sequence():
    mesh, seq = make_mesh(cp=8), 8 * 1536
    sharding = NamedSharding(mesh, PartitionSpec("dp", "cp"))
    q, k = (jax.ShapeDtypeStruct((1, seq, heads, 8), jnp.float32, sharding=sharding) for heads in (2, 1))

    program = with_gradients.lower(partial(ring_attention, cp=make_context(mesh, seq)), q, k, k, q).compile()

    assert "collective-permute" in program.as_text()
    assert "all-gather" not in program.as_text()
    assert max(max(shape) for shape in array_shapes(program)) <= seq // 8


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"q": np.zeros((1, 9, 4, 8), np.float32)}, "shapes"),
        ({"q": np.zeros((1, 8, 3, 8), np.float32)}, "kv_heads divides heads"),
        ({"v": np.zeros((1, 8, 2, 8), np.float16)}, "one type"),
        ({"segment_ids": np.ones(8, int)}, "segment_ids"),
        ({"window": 0}, "window"),
    ],
)
def test_arguments_that_cannot_work_are_named(change, words):
    arguments = dict(zip("qkv", random_qkv(1, 8, 4, 2), strict=False)) | change
    with pytest.raises(UserError, match=words):
        ring_attention(**arguments, cp=make_context(make_mesh(cp=2), 8))


def test_a_mesh_with_other_axes_is_refused():
    with pytest.raises(UserError, match="make_mesh"):
        make_context(jax.make_mesh((2,), ("cp",)), 8)
