"""Muon on a mesh, against optax's on each whole matrix."""

import jax
import numpy as np
import optax
import pytest

from jaxcp import UserError
from jaxcp.models.weights import named_weights, trainable
from jaxcp.train import train
from tests.support import assert_same_steps, engine_for, fill, logged, random_documents, tiny, tiny_config, unpadded

RATE, DECAY = 0.1, 0.3


def matrices_of(path, values):
    """Each projection of each layer and expert."""
    if "q_k_v" in path or "gate_up." in path:
        rows = values.shape[1]
        edges = [rows // 2] if "gate_up" in path else [rows // 2, rows * 3 // 4]
        return [part for layer in values for part in np.split(layer, edges)]
    return list(values.reshape(-1, *values.shape[-2:]))


def after(rule, weight, gradients):
    state = rule.init(weight)
    for gradient in gradients:
        update, state = rule.update(gradient, state, weight)
        weight = weight + update
    return weight


@pytest.mark.parametrize(
    ("fields", "mesh"),
    [
        (tiny("phi3", num_attention_heads=4, num_key_value_heads=2), "mesh.dp=2 mesh.cp=2 mesh.tp=2 mesh.fsdp=cp"),
        (tiny("qwen3_moe"), "mesh.cp=3 mesh.tp=2 mesh.expert_parallel=true mesh.fsdp=true"),
    ],
    ids=["fused", "experts"],
)
def test_each_hidden_matrix_moves_as_under_optax_and_the_rest_as_under_adamw(fields, mesh):
    settings = f"train.optim=muon train.max_grad_norm=0 train.weight_decay={DECAY} {mesh}"
    engine, random = engine_for(settings, model={"config": fields}), np.random.default_rng(0)

    def drawn(_, spec):
        padding = [(0, a - b) for a, b in zip(spec.stored_shape, spec.full_shape, strict=True)]
        return jax.device_put(np.pad(random.standard_normal(spec.full_shape, np.float32), padding), spec.sharding)

    model, *gradients = (fill(engine.abstract_model, drawn) for _ in range(3))
    before, steps = unpadded(model), list(map(unpadded, gradients))
    engine.start(model)
    for each in gradients:
        engine.optim_step(trainable(each), RATE)

    muon = jax.jit(lambda *given: after(optax.contrib.muon(RATE, weight_decay=DECAY, consistent_rms=0.2), *given))
    for path, got in unpadded(engine.state.model).items():
        weight = named_weights(engine.state.model)[path]
        assert np.count_nonzero(weight.get_value()) == got.size, "the padding stays 0"
        if path.startswith("layers") and got.ndim > 2:
            parts = (matrices_of(path, each) for each in (got, before[path], *(step[path] for step in steps)))
            for ours, start, *grads in zip(*parts, strict=True):
                np.testing.assert_allclose(ours, muon(start, grads), atol=1e-5, err_msg=path)
        else:
            adamw = optax.adamw(RATE, weight_decay=0 if "norm" in path else DECAY)
            np.testing.assert_allclose(got, after(adamw, before[path], [step[path] for step in steps]), atol=1e-5)


def test_a_run_continues_on_another_mesh_but_not_with_another_optimizer(tmp_path):
    config = tiny_config(tmp_path, random_documents([20] * 6), max_steps=3, learning_rate=0.01, save_steps=1)
    want = logged(train(config, "train.optim=muon").output_dir)
    again = f"output_dir={tmp_path}/again", f"train.resume_from_checkpoint={tmp_path}/run/checkpoint-1"

    with pytest.raises(UserError, match=r"train\.optim was 'muon'"):
        train(config, *again)
    continued = train(config, *again, "train.optim=muon", "mesh.cp=3", "mesh.fsdp=true")

    assert_same_steps(logged(continued.output_dir), want)
