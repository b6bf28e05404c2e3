"""The engine's verbs, and what it lets an optimizer be."""

import jax
import numpy as np
import optax
import pytest

import jaxcp
from jaxcp.engine.optimizer import Optimizer
from jaxcp.models.initial_weights import initialize
from tests.support import (
    assert_same_steps,
    batch_of,
    engine_for,
    logged,
    placed,
    random_documents,
    tiny_config,
    unpadded,
)


def test_the_two_halves_are_a_step():
    engine = engine_for("mesh.cp=2 mesh.fsdp=true")
    batch = placed(engine, batch_of([random_documents([20, 9]), random_documents([31], seed=1)], 32))
    engine.start(initialize(engine.abstract_model, 0))
    gradients, by_halves = engine.forward_backward(batch)
    engine.optim_step(gradients, 0.01)
    want = unpadded(engine.state.model)

    engine.start(initialize(engine.abstract_model, 0))
    engine.compile_step()

    assert engine.step(batch, 0.01)[:2] == pytest.approx(by_halves[:2])
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-5), unpadded(engine.state.model), want)


def test_a_state_that_is_not_shaped_like_the_weights_is_saved_and_continued(tmp_path, monkeypatch):
    """Adafactor keeps a sum for each row and each column of a matrix."""
    monkeypatch.setattr(Optimizer, "rule", lambda _, rate: optax.adafactor(rate, min_dim_size_to_factor=4))
    config = tiny_config(tmp_path, random_documents([20] * 6), max_steps=3, learning_rate=0.05, save_steps=1)
    want = logged(jaxcp.Trainer(config).train().output_dir)

    continued = jaxcp.Trainer(config, "mesh.cp=2", f"output_dir={tmp_path / 'other'}").train(
        tmp_path / "run/checkpoint-1"
    )

    assert_same_steps(logged(continued.output_dir), want)
