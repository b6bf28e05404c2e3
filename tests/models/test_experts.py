from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp import UserError, make_mesh
from jaxcp.cp.experts import Rounds
from jaxcp.hf.weights.reading import Pretrained
from jaxcp.kernels.experts.triton import TritonExperts
from jaxcp.kernels.experts.xla import XlaExperts
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.models.moe import mixing as expert_mixing
from jaxcp.models.moe.experts import Experts, Router
from jaxcp.models.spec import RouterSpec
from jaxcp.models.weights import ParameterFactory, gathered_tensors
from jaxcp.runtime.sharding import Placement
from tests.support import (
    batch_of,
    engine_for,
    fill,
    load_reference_model,
    placed,
    random_documents,
    reference_libraries,
    relative_error,
    save_reference_model,
    tiny,
    unpadded,
)


def test_the_balancing_loss_is_that_of_transformers_row_by_row_and_padding_is_no_part_of_it(tmp_path):
    torch, _ = reference_libraries()
    folder = str(save_reference_model(tmp_path, tiny("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.7)))
    documents = random_documents([30, 4, 17])
    mesh = "mesh.dp=2 mesh.cp=2 train.gradient_accumulation_steps=2"
    engine = engine_for(mesh, model={"path": folder}, rows=4)
    model, step = (
        Pretrained(folder, engine.abstract_model, engine.source.family).load(engine.abstract_model),
        engine.functions,
    )
    batch = placed(engine, batch_of([*([document] for document in documents), []], 32))

    losses, grads = jax.jit(step.gradients)(model, batch)
    loss = losses["loss"]

    reference, labels = load_reference_model(folder), [sum(y != -100 for y in row["labels"][1:]) for row in documents]
    losses = [reference(**{key: torch.tensor([values]) for key, values in row.items()}).loss for row in documents]
    want = sum(count * loss for count, loss in zip(labels, losses, strict=True)) / sum(labels)
    want.backward()
    assert float(loss) == pytest.approx(want.item(), rel=2e-6)
    router = "model.layers.0.mlp.gate.weight"
    assert relative_error(dict(gathered_tensors(grads))[router], reference.get_parameter(router).grad) < 2e-5


def test_flops_count_the_experts_that_a_token_meets():
    def per_token(**options):
        return engine_for(model={"config": tiny("qwen3_moe", **options)}).flop_rates.tokens

    assert per_token(num_experts=50) - per_token(num_experts=5) == 6 * 2 * 45 * 24  # the routers alone
    assert per_token(num_experts_per_tok=3) - per_token(num_experts_per_tok=2) == 6 * 2 * 3 * 11 * 24


@pytest.mark.parametrize(("family", "dtype", "limit"), [("gpt_oss", "float32", 1e-5), ("nemotron_h", "float16", 2e-3)])
def test_a_layer_on_a_mesh_gives_the_same_with_the_fused_kernel(family, dtype, limit):
    spec, random = engine_for(model={"config": tiny(family)}).source.spec, np.random.default_rng(0)
    shapes = Experts(ParameterFactory(Placement(make_mesh(cp=2, tp=2), True)), spec.width, spec.layers[1].feed_forward)
    layer = fill(shapes, lambda _, spec: spec.store(0.3 * random.standard_normal(spec.shape, np.float32)))
    x, dy = (jnp.asarray(random.standard_normal((2, 22, spec.width)), dtype) for _ in range(2))
    real = np.arange(22)[None] < np.array([[22], [7]])

    def both_passes(kernel, layer, x):
        y, pullback = jax.vjp(lambda layer, x: layer(x, real, kernel)[0], layer, x)
        return y, pullback(dy)

    kernels = TritonExperts(Launcher(interpret=True)), XlaExperts()
    got, want = (jax.tree.leaves(jax.jit(both_passes, static_argnums=0)(kernel, layer, x)) for kernel in kernels)

    for ours, theirs in zip(got, want, strict=True):
        assert relative_error(ours, theirs) < limit if theirs.any() else not ours.any()


@pytest.mark.parametrize("kernel", [XlaExperts(), TritonExperts(Launcher(interpret=True))], ids=["xla", "triton"])
def test_expert_parallelism_drops_nothing_even_if_every_token_chooses_one_expert(kernel, monkeypatch):
    """Four ranks own two, two, one and none of five experts, and the longest queue outgrows the planned rounds."""
    monkeypatch.setattr(expert_mixing, "plan_rounds", lambda *_: Rounds(1, 10, 10))
    spec = engine_for(model={"config": tiny("gpt_oss", num_experts_per_tok=1)}).source.spec
    x, dy = np.random.default_rng(0).standard_normal((2, 2, 38, spec.width), np.float32)
    real = np.arange(38)[None] < np.array([[38], [7]])

    @partial(jax.jit, static_argnums=0)
    def both_passes(kernel, layer):
        (y, load), pullback = jax.vjp(lambda layer, x: layer(x, real, kernel), layer, x)
        return y, load[0].sum(0), *pullback((dy, 0 * load))

    def run(kernel, placement, favour):
        random, shapes = np.random.default_rng(1), Experts(ParameterFactory(placement), spec.width, experts)

        def value(path, spec):
            values = 0.3 * random.standard_normal(spec.shape, np.float32)
            return spec.store(values + favour * np.eye(5, dtype="f")[3] if path == "router.bias" else values)

        y, load, dlayer, dx = both_passes(kernel, fill(shapes, value))
        return {"y": y, "load": load, "dx": dx} | unpadded(dlayer)

    experts = replace(spec.layers[0].feed_forward, router=replace(spec.routers[0], normalized=False))
    for favour in (0, 9):
        got = run(kernel, Placement(make_mesh(dp=2, cp=2, tp=2), True, expert_parallel=True), favour)
        for name, want in run(XlaExperts(), Placement(make_mesh()), favour).items():
            np.testing.assert_allclose(got[name], want, atol=1e-4, err_msg=name)
    assert got["load"].tolist() == [0, 0, 0, 45, 0]


def test_expert_parallelism_needs_experts():
    with pytest.raises(UserError, match="no experts"):
        engine_for("mesh.expert_parallel=true")


def test_an_expert_whose_score_underflows_leaves_the_gradient_finite():
    shapes = Router(ParameterFactory(Placement(make_mesh())), 1, RouterSpec(3, 2, scores="sqrtsoftplus"))
    router = fill(shapes, lambda path, spec: jnp.array([[1.0], [2.0], [-95.0]]) if path == "weight" else jnp.zeros(3))

    gradient = jax.grad(lambda x: router(x, jnp.ones((1, 1), bool))[0][0, 0, 0])(jnp.ones((1, 1, 1)))

    assert np.isfinite(gradient).all() and gradient.any()
