import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcp.data.batch import Batch
from jaxcp.models.decoder import Output
from jaxcp.objectives.logprobs import token_logprobs
from jaxcp.objectives.sft import SFT
from tests.support import TINY, engine_for, fill, relative_error


class Unfused(SFT):
    def losses(self, output, head, batch, cp, divisors):
        logprobs = token_logprobs(output.hidden, head, cp.shard_replicated(batch.targets, -100))
        return {"loss": -(cp.unshard_replicated(logprobs) * batch.loss_weights / divisors[:, None]).sum()}


def loss_and_gradients(overrides, hidden, table, targets, weights=1, objective=None):
    """The step's own count and loss, on given hidden states."""
    fields = TINY | {"vocab_size": len(table), "tie_word_embeddings": True}
    engine = engine_for(overrides, model={"config": fields}, seq_len=targets.shape[1], rows=len(targets))
    cp, objective = engine.cp, objective or engine.functions.objective
    batch = Batch(targets, targets, (weights * (targets != -100)).astype(np.float32), targets, targets)

    def loss(hidden, table):
        model = fill(engine.abstract_model, lambda path, spec: spec.store(table) if path == "embedding" else None)
        divisors = objective.divisors(jax.tree.map(lambda x: x[None], batch), cp)
        return objective.losses(Output(cp.shard(hidden), None), model.output, batch, cp, divisors)["loss"]

    value, grads = jax.jit(jax.value_and_grad(loss, argnums=(0, 1)))(hidden, table)
    return float(value), *grads


def dense(hidden, table, targets, weights):
    losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, jnp.maximum(targets, 0))
    return jnp.where(targets >= 0, weights * losses, 0).sum() / ((targets >= 0) & (weights != 0)).sum()


@pytest.mark.parametrize("objective", [SFT(), Unfused()], ids=["fused", "from token_logprobs"])
@pytest.mark.parametrize(("mesh", "vocab"), [("", 4099), ("mesh.dp=2 mesh.cp=2 mesh.tp=2 mesh.fsdp=true", 97)])
def test_the_weighted_loss_and_its_gradients_match_whole_logits(mesh, vocab, objective):
    random = np.random.default_rng(0)
    hidden, table = random.standard_normal((2, 2001, 24), np.float32), random.standard_normal((vocab, 24), np.float32)
    targets = np.where(random.random((2, 2001)) < 0.3, -100, random.integers(vocab, size=(2, 2001)))
    weights = random.choice(np.float32([0, 0.5, 1, 3]), targets.shape)

    got = loss_and_gradients(mesh, hidden, table, targets, weights, objective)

    value, grads = jax.value_and_grad(dense, argnums=(0, 1))(hidden, table, targets, weights)
    assert max(map(relative_error, got, (value, *grads))) < 2e-6


@pytest.mark.parametrize("mesh", ["mesh.cp=4", "mesh.cp=2 mesh.tp=3", "mesh.dp=2 mesh.cp=2 mesh.tp=2"])
def test_a_zero_head_gives_ln_32_and_its_gradient_on_any_mesh(mesh):
    loss, _, dtable = loss_and_gradients(
        mesh, np.ones((2, 8, 24), np.float32), np.zeros((32, 24), np.float32), np.full((2, 8), 5)
    )

    assert loss == pytest.approx(math.log(32))
    np.testing.assert_allclose(dtable[:, 0], 1 / 32 - (np.arange(32) == 5), rtol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "want"),
    [
        ("mesh.dp=2 mesh.cp=2", 2.5),
        ("mesh.dp=2 mesh.cp=2 train.average_tokens_across_devices=false", 3),
        ("mesh.cp=2 train.average_tokens_across_devices=false", 2.5),
    ],
)
def test_one_label_at_loss_4_and_three_at_loss_2(overrides, want):
    hidden, table = np.zeros((2, 4, 24), np.float32), np.eye(2, 24, dtype=np.float32)
    hidden[:, :, 1] = np.log(np.expm1([[4], [2]]))  # the loss of token 0 is ln(1 + e^logit of token 1)
    targets = np.array([[0, -100, -100, -100], [0, 0, 0, -100]])

    assert loss_and_gradients(overrides, hidden, table, targets)[0] == pytest.approx(want)
