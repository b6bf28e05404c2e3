"""A sparse layer on packed rows over a mesh, against the same layer on each document alone on one device."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxcp import make_context, make_mesh
from jaxcp.hf.config.description import describe
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.sparse.triton import TritonSparse
from jaxcp.models.mixers.compressed_attention import CompressedAttention
from jaxcp.models.mixers.latent_attention import LatentAttention
from jaxcp.models.row import row_context
from jaxcp.models.weights import ParameterFactory
from jaxcp.runtime.sharding import Placement
from tests.support import fill, relative_error, tiny, unpadded

SEQ = 96  # four contiguous shards of 24, and groups of 4 or 7
ROWS = {
    "borders inside a group": [13, 30, 50],
    "on a group's edge": [28, 56, 12],
    "on a shard's edge, and one token to either side": [24, 23, 26, 23],
    "documents shorter than a group, and than the top-k": [3, 1, 6, 2, 9, 70],
}
# Two heads leave a quarter of the indexer's scores at exactly 0, so that ties decide many choices.
TIED = {"index_n_heads": 2, "index_topk": 7}
LAYERS = {"tokens": ("glm_moe_dsa", 0), "pooled keys": ("deepseek_v4", 0), "all pooled keys": ("deepseek_v4", 1)}


def both_passes(family, number, mesh, x, dy, offsets, positions=None, **row_fields):
    """The output, the input's gradient and the weights' gradients."""
    model, cp = describe(None, tiny(family, **TIED))[1], make_context(mesh, SEQ)
    spec, random = model.layers[number], np.random.default_rng(0)
    kind = CompressedAttention if family == "deepseek_v4" else LatentAttention
    shapes = kind(ParameterFactory(Placement(mesh)), model.width, spec.mixer, model.norm)
    layer = fill(shapes, lambda _, spec: spec.store(0.4 * random.standard_normal(spec.shape, np.float32)))

    def apply(layer, x):
        row = row_context(model, cp, cp.shard(offsets, -1), cp.shard(offsets if positions is None else positions))
        row = replace(row, window=spec.window, **row_fields)
        row = replace(row, earlier=jax.tree.map(cp.shard, row.earlier))
        return cp.unshard(layer(cp.shard(x), row) if kind is CompressedAttention else layer(cp.shard(x), row, None)[0])

    @jax.jit
    def run(layer, x):
        y, pullback = jax.vjp(apply, layer, x)
        return y, *pullback(dy)

    y, dlayer, dx = run(layer, x)
    return np.asarray(y), np.asarray(dx), unpadded(dlayer)


def filled(parts, fill):
    """Each part as a row."""
    return np.stack([np.concatenate([x, np.full((SEQ - len(x), *x.shape[1:]), fill, x.dtype)]) for x in parts])


def assert_same_gradients(got, want):
    for name, values in want.items():
        np.testing.assert_allclose(got[name], values, atol=2e-5 * np.abs(values).max(), err_msg=name)
        assert values.any() != name.startswith("indexer."), name


@pytest.mark.parametrize("layer", LAYERS)
def test_each_packed_document_gets_what_it_would_alone(layer):
    offsets = filled([np.concatenate([np.arange(n, dtype=np.int32) for n in row]) for row in ROWS.values()], -1)
    real = offsets >= 0
    x, dy = np.random.default_rng(1).standard_normal((2, len(ROWS), SEQ, 24), np.float32) * real[..., None]
    alone = [
        filled(np.split(a[real], np.flatnonzero(offsets[real] == 0)[1:]), -(a is offsets)) for a in (x, dy, offsets)
    ]

    y, dx, dweights = both_passes(*LAYERS[layer], make_mesh(cp=4, tp=2), x, dy, offsets)

    want_y, want_dx, want_dweights = both_passes(*LAYERS[layer], make_mesh(), *alone)
    for got, want in ((y, want_y), (dx, want_dx)):
        np.testing.assert_allclose(got[real], want[alone[2] >= 0], atol=2e-5 * np.abs(want).max())
    assert_same_gradients(dweights, want_dweights)


def test_the_triton_kernel_gives_a_layer_on_a_mesh_what_plain_xla_does(monkeypatch):
    monkeypatch.setitem(globals(), "SEQ", 16)
    monkeypatch.setitem(TIED, "index_topk", 2)
    x, dy = np.random.default_rng(1).standard_normal((2, 1, 16, 24), np.float32)
    given = *LAYERS["pooled keys"], make_mesh(cp=2), x, dy, np.r_[:3, :13].astype(np.int32)[None]

    got, want = both_passes(*given, sparse=TritonSparse(Launcher(interpret=True))), both_passes(*given)

    assert max(relative_error(got[0], want[0]), relative_error(got[1], want[1])) < 2e-5
    assert_same_gradients(got[2], want[2])


def test_completions_that_share_a_prompt_choose_as_if_each_directly_followed_it():
    prompt, first, second = np.split(np.arange(SEQ, dtype=np.int32), [40, 70])
    x, dy = np.random.default_rng(1).standard_normal((2, SEQ, 24), np.float32)
    dy[prompt] = 0
    offsets = np.concatenate([part - part[0] for part in (prompt, first, second)])[None]
    ends = np.where(np.arange(SEQ) < 40, 0, 40).astype(np.int32)[None]
    copies = [np.concatenate([prompt, completion]) for completion in (first, second)]

    given = x[None], dy[None], offsets, offsets + ends
    y, _, dweights = both_passes(*LAYERS["tokens"], make_mesh(cp=3), *given, earlier=(Ranges(0 * ends, ends),))

    apart = [filled([a[copy] for copy in copies], 0) for a in (x, dy)]
    positions = filled([np.arange(len(copy), dtype=np.int32) for copy in copies], -1)
    want_y, _, want_dweights = both_passes(*LAYERS["tokens"], make_mesh(), *apart, positions)
    np.testing.assert_allclose(y[0], np.concatenate([want_y[0, :70], want_y[1, 40:66]]), atol=1e-4)
    assert_same_gradients(dweights, want_dweights)


@pytest.mark.parametrize("layer", ["tokens", "all pooled keys"])
def test_bfloat16_is_near_float32_where_no_choice_can_turn(layer, monkeypatch):
    monkeypatch.setitem(TIED, "index_topk", SEQ)
    x, dy = np.random.default_rng(1).standard_normal((2, 1, SEQ, 24), np.float32)
    offsets = np.arange(SEQ, dtype=np.int32)[None]

    got, want = (
        both_passes(*LAYERS[layer], make_mesh(), x.astype(kind), dy.astype(kind), offsets) for kind in ("bfloat16", "f")
    )

    assert max(relative_error(got[0], want[0]), relative_error(got[1], want[1])) < 5e-2
