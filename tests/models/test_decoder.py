from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxcp.models.decoder import Context, Decoder, Inputs
from jaxcp.models.decoder_layer import Carry
from jaxcp.models.initial_weights import initialize
from jaxcp.models.mixers.rope import Rope
from jaxcp.models.row import RowContext
from jaxcp.models.spec import AttentionSpec
from jaxcp.runtime.sharding import Placement
from tests.support import TINY, batch_of, engine_for, random_documents, unpadded

LENGTHS = [40, 70, 50]


@pytest.fixture(scope="module")
def hidden_states():
    engine = engine_for("mesh.cp=4", seq_len=171)
    model, cp = initialize(engine.abstract_model, 0), engine.cp

    @jax.jit
    def run(batch):
        return cp.unshard(engine.functions.forward(model, batch)[0].hidden)

    return lambda documents: np.asarray(run(batch_of([documents], 171))[0])


def test_changing_one_packed_document_moves_no_other(hidden_states):
    first, second, third = random_documents(LENGTHS)
    (other,) = random_documents([70], seed=1)

    moved = (hidden_states([first, second, third]) != hidden_states([first, other, third])).any(-1)

    assert np.flatnonzero(moved).tolist() == list(range(40, 110))


def test_a_packed_document_starts_at_position_zero(hidden_states):
    documents = random_documents(LENGTHS)
    np.testing.assert_allclose(hidden_states(documents)[110:160], hidden_states(documents[2:])[:50], atol=1e-5)


def test_a_later_token_never_changes_an_earlier_state(hidden_states):
    (document,) = random_documents([171])
    before = hidden_states([document])
    document["input_ids"][100] = (document["input_ids"][100] + 1) % 97

    moved = (before != hidden_states([document])).any(-1)

    assert np.flatnonzero(moved).tolist() == list(range(100, 171))


def test_weights_from_scratch_start_as_in_transformers():
    fields = TINY | {"pad_token_id": 5, "attention_bias": True}

    weights = unpadded(initialize(engine_for(model={"config": fields}).abstract_model, 0))

    assert weights["layers.0.feed_forward.up.weight"].std() == pytest.approx(0.2, rel=0.1)
    assert (weights["layers.0.feed_forward.up.weight"] != weights["layers.0.feed_forward.gate.weight"]).all()
    assert (weights["final_norm.weight"] == 1).all()
    assert not weights["layers.0.mixer.q.bias"].any()
    assert np.flatnonzero(~weights["embedding"].any(-1)).tolist() == [5]


def test_positions_are_for_rope_alone_and_segment_ids_part_the_documents():
    engine, documents = engine_for("mesh.cp=2", seq_len=20), random_documents([8, 12])
    model, batch = initialize(engine.abstract_model, 0), batch_of([documents], 20)
    run = jax.jit(lambda batch: engine.cp.unshard(engine.functions.forward(model, batch)[0].hidden))

    want = run(batch)

    np.testing.assert_allclose(
        run(batch._replace(position_ids=np.arange(20)[None])), want, atol=1e-4
    )  # RoPE is relative
    assert np.abs(run(batch._replace(position_ids=2 * batch.position_ids)) - want).max() > 0.01


def test_each_layer_has_its_own_heads_rope_and_scale():
    """A model of two unlike layers is the one applied to what the other gives."""
    engine = engine_for("mesh.cp=2", seq_len=16)
    first = engine.spec.layers[0]
    second = replace(first, mixer=AttentionSpec(2, 1, 8, Rope(50.0), scale=0.7))
    cp, positions = engine.cp, engine.cp.shard(np.arange(16)[None])
    model = initialize(Decoder(replace(engine.spec, layers=(first, second)), Placement(engine.mesh)), 0)
    x = cp.shard(np.random.default_rng(0).standard_normal((1, 16, 24), np.float32))

    @jax.jit
    def one_by_one(x):
        for stack in model.layers:
            spec = stack.mixer.spec
            row = RowContext(
                cp, positions, positions, {(spec.rope, spec.head_dim): spec.rope.rotation(positions, spec.head_dim)}
            )
            x = jax.tree.map(lambda weight: weight[0], stack)(Carry(x, None, None), row, engine.execution).hidden
        return model.final_norm(x)

    got = jax.jit(
        lambda x: model(Inputs(positions, positions, positions, embeddings=x), Context(cp, engine.execution)).hidden
    )(x)

    np.testing.assert_allclose(got, one_by_one(x), atol=1e-5)
    plain = replace(second, mixer=replace(second.mixer, scale=None))
    other = initialize(Decoder(replace(engine.spec, layers=(first, plain)), Placement(engine.mesh)), 0)
    assert (
        np.abs(
            jax.jit(
                lambda x: (
                    other(Inputs(positions, positions, positions, embeddings=x), Context(cp, engine.execution)).hidden
                )
            )(x)
            - got
        ).max()
        > 0.01
    )
