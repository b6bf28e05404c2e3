"""The mesh never changes the result."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcp.models.decoder import Context, Inputs
from jaxcp.models.embedding import look_up
from jaxcp.models.initial_weights import initialize
from jaxcp.models.weights import with_weights
from tests.support import TINY, array_shapes, batch_of, engine_for, placed, random_documents, relative_error, unpadded

SEQ = 1801  # a prime; every shard holds at least three chunks
WINDOWS = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}
MODEL = {"config": TINY | WINDOWS | {"tie_word_embeddings": True}}
ROWS = [[SEQ], [700, 1, 256, 500], [30], []]  # the last two leave shards, and then a whole row, without labels
BATCH = batch_of([random_documents(row, seed) for seed, row in enumerate(ROWS)], SEQ)
EMPTY = batch_of([[]] * 4, SEQ)


@cache
def compiled(overrides):
    engine = engine_for(f"train.max_grad_norm=0 train.adam_beta1=0 {overrides}", model=MODEL, seq_len=SEQ, rows=4)
    state = engine.optimizer.start(initialize(engine.abstract_model, 0))
    return engine, state, engine.compile_step()


def take_step(overrides, batch=BATCH):
    """With β₁ = 0 and no clipping, Adam's first moment is the gradient."""
    engine, state, program = compiled(overrides)
    state, result = program(jax.tree.map(jnp.copy, state), placed(engine, batch), np.float32(0.01))
    return result, unpadded(optax.tree.get(state.opt_state, "mu"))


def assert_same_gradients(got, want):
    for path in want:
        assert relative_error(got[path], want[path]) < 1e-5, path


@pytest.mark.parametrize(
    "overrides",
    [
        "mesh.cp=4",
        "mesh.cp=3 train.gradient_accumulation_steps=4 train.gradient_checkpointing=true",
        "mesh.cp=2 mesh.dp=2",
        "mesh.cp=2 mesh.tp=2",
        "mesh.cp=4 mesh.tp=2 mesh.cp_style=ulysses train.offload_activations=true",
        "mesh.dp=2 mesh.cp=3 mesh.cp_style=allgather",
        "mesh.cp=4 mesh.cp_style=hybrid mesh.ulysses=2 train.recompute_attention=true",
        "mesh.cp=5 mesh.fsdp=true",
        "mesh.dp=2 mesh.cp=3 mesh.fsdp=cp",
        "mesh.cp=2 train.average_tokens_across_devices=false",
        "mesh.dp=2 mesh.cp=2 mesh.tp=2 mesh.fsdp=true train.gradient_accumulation_steps=2",
    ],
)
def test_a_step_on_any_mesh_is_the_step_on_one_device(overrides):
    (result, grads), (want, want_grads) = take_step(overrides), take_step("")

    assert compiled(overrides)[0].cp.layout.rounds >= 3
    assert float(result.loss) == pytest.approx(float(want.loss), rel=2e-6)
    assert float(result.grad_norm) == pytest.approx(float(want.grad_norm), rel=1e-5)
    assert int(result.work.tokens) == sum(map(sum, ROWS))
    assert (int(result.work.labels), float(result.work.attention)) == (
        (BATCH.targets != -100).sum(),
        float(want.work.attention),
    )
    assert_same_gradients(grads, want_grads)


def test_a_feed_forward_in_pieces_gives_the_same_gradients():
    engine, state, _ = compiled("mesh.cp=2 mesh.dp=2")
    in_pieces = replace(engine.execution, checkpointing=True, feed_forward_tokens=280)  # 7 uneven ones

    gradients = jax.jit(replace(engine.functions, execution=in_pieces).gradients)
    program = gradients.lower(state.model, batch := placed(engine, BATCH)).compile()

    assert_same_gradients(unpadded(program(state.model, batch)[1]), take_step("")[1])
    assert max(np.prod(shape) for shape in array_shapes(program) if shape[-1] == 37) <= 280 * 37
    assert "all-gather" not in program.as_text() and "all-to-all" not in program.as_text()


def test_recomputing_some_layers_with_weights_gathered_ahead_gives_the_same_gradients_and_keeps_no_gathered_stack():
    deeper = "model.config.num_hidden_layers=5 model.config.max_window_layers=5"
    engine, state, _ = compiled(f"{deeper} mesh.cp=2 mesh.fsdp=true mesh.cp_style=ulysses")
    some = replace(engine.execution, checkpointing=True, kept_layers=2)

    gradients = jax.jit(replace(engine.functions, execution=some).gradients)
    program = gradients.lower(state.model, batch := placed(engine, BATCH)).compile()

    assert_same_gradients(unpadded(program(state.model, batch)[1]), take_step(deeper)[1])
    shapes = array_shapes(program)
    assert (2, 4, engine.cp.local_len, 37) in shapes and (3, 4, engine.cp.local_len, 37) not in shapes
    assert (37, 24) in shapes and not [shape for shape in shapes if shape[1:] == (37, 24)]


def test_ulysses_exchanges_queries_keys_and_values_again_only_in_recomputed_layers():
    deeper = "mesh.cp=2 mesh.cp_style=ulysses model.config.num_hidden_layers=2 model.config.max_window_layers=2"

    kept, recomputed = (compiled(deeper + more)[2] for more in ("", " train.gradient_checkpointing=true"))

    assert recomputed.as_text().count(" all-to-all(") == kept.as_text().count(" all-to-all(") + 3


@pytest.mark.parametrize("mesh", ["mesh.dp=2 mesh.cp=2 mesh.tp=2 mesh.fsdp=true", "mesh.dp=2 mesh.cp=3 mesh.fsdp=cp"])
def test_a_large_embedding_is_not_gathered_and_gives_the_same_rows_and_gradient(mesh):
    engine = engine_for(
        mesh, model={"config": TINY | {"vocab_size": 1001, "hidden_size": 30, "head_dim": 4}}, seq_len=12, rows=2
    )
    table, random = initialize(engine.abstract_model, 0).embedding, np.random.default_rng(0)
    ids, weights = random.choice([0, 5, 500, 501, 1000], (2, 12)), random.standard_normal((2, 12, 30), np.float32)

    def total(value):
        return (look_up(table.replace(value), ids) * weights).sum()

    program = jax.jit(jax.value_and_grad(total)).lower(table.get_value()).compile()
    value, gradient = program(table.get_value())

    wanted = np.zeros(gradient.shape, np.float32)
    np.add.at(wanted[:, :30], ids, weights)
    np.testing.assert_allclose(gradient, wanted, atol=1e-6)
    assert value == pytest.approx((np.asarray(table.get_value())[ids, :30] * weights).sum(), rel=1e-5)
    assert max(shape[1] for shape in array_shapes(program) if shape[0] > 500) < 30


def test_without_averaging_each_dp_rank_divides_by_its_own_count_over_the_step():
    result, grads = take_step(
        "mesh.dp=2 mesh.cp=2 train.gradient_accumulation_steps=2 train.average_tokens_across_devices=false"
    )

    # Rank 0 takes the first row of each microbatch of two, and rank 1 the second.
    owned = [(np.arange(4) % 2 == rank)[:, None] for rank in range(2)]
    ranks = [take_step("", jax.tree.map(partial(np.where, rows), BATCH, EMPTY)) for rows in owned]
    assert float(result.loss) == pytest.approx(np.mean([alone.loss for alone, _ in ranks]), rel=2e-6)
    assert_same_gradients(grads, {path: (ranks[0][1][path] + ranks[1][1][path]) / 2 for path in grads})


def test_a_step_with_no_labels_has_loss_0_and_no_gradient():
    result, grads = take_step(
        "mesh.cp=2 mesh.dp=2", BATCH._replace(targets=EMPTY.targets, loss_weights=EMPTY.loss_weights)
    )

    assert (float(result.loss), float(result.grad_norm)) == (0, 0)
    assert not any(grad.any() for grad in grads.values())


def test_a_step_that_is_not_finite_leaves_the_state_as_it_was():
    engine, state, program = compiled("mesh.cp=4")
    broken = jax.tree.map(jnp.copy, state)
    broken.model.final_norm.weight.set_value(broken.model.final_norm.weight.get_value() * 1e38)
    before = jax.tree.map(np.array, broken)

    after, result = program(broken, placed(engine, BATCH), np.float32(0.01))

    assert not np.isfinite(result.loss + result.grad_norm)
    jax.tree.map(np.testing.assert_array_equal, after, before)


def test_state_is_sharded_and_donated_and_rows_lie_on_dp_alone():
    engine, state, program = compiled(
        "mesh.dp=2 mesh.cp=2 mesh.tp=2 mesh.fsdp=true train.gradient_accumulation_steps=2"
    )
    given, batch = jax.tree.map(jnp.copy, state), placed(engine, BATCH)

    after, _ = program(given, batch, np.float32(0.01))

    assert all(x.is_deleted() for x in jax.tree.leaves(given))
    assert {shard.data.shape for shard in batch.input_ids.addressable_shards} == {(2, 1, SEQ)}
    for model in (after.model, *(with_weights(after.model, optax.tree.get(after.opt_state, x)) for x in ("mu", "nu"))):
        assert model.embedding.get_value().addressable_shards[0].data.shape == (98 // 2, 24 // 4)
        assert model.layers[0].feed_forward.down.weight.get_value().addressable_shards[0].data.shape == (
            2,
            24 // 4,
            38 // 2,
        )


def test_no_device_holds_a_whole_row_of_activations_or_all_its_logits():
    engine, _, program = compiled("model.dtype=bfloat16 mesh.cp=8")
    local = engine.cp.local_len

    shapes = array_shapes(program) - {(1, 4, SEQ)}  # the loss weights, and the offsets from which pairs are counted

    assert "all-gather" not in program.as_text()
    assert not [shape for shape in shapes if len(shape) > 2 and max(shape) >= SEQ]
    assert max(np.prod(shape) for shape in shapes if shape[-1] == 97) < 4 * local * 97


def test_checkpointing_saves_memory_and_does_not_run_the_ring_again():
    """Each window has two layers: on a CPU, XLA recomputes only within a loop."""
    deeper = "mesh.cp=4 model.config.num_hidden_layers=4 model.config.max_window_layers=2"
    plain, recomputed = (compiled(deeper + more)[2] for more in ("", " train.gradient_checkpointing=true"))

    assert recomputed.memory_analysis().temp_size_in_bytes < plain.memory_analysis().temp_size_in_bytes
    # For each window: one in the forward loop; in the backward pass, one before its loop, one in it, and one after.
    assert recomputed.as_text().count(" collective-permute(") == plain.as_text().count(" collective-permute(") == 2 * 4


def test_recomputing_attention_keeps_only_each_layers_input():
    def kept(overrides):
        engine = engine_for(overrides, model={"config": TINY | {"num_hidden_layers": 5}}, seq_len=64, rows=1)
        ids = jnp.zeros((1, 64), jnp.int32)

        def pullback(model):
            return jax.vjp(
                lambda model: model(Inputs(ids, ids, ids), Context(engine.cp, engine.execution)).hidden, model
            )[1]

        residuals = jax.tree.leaves(jax.eval_shape(pullback, engine.abstract_model))
        return sorted(x.shape[3:] for x in residuals if x.shape[:3] == (5, 1, 64))

    assert kept("train.gradient_checkpointing=true") == [(6,), (6, 4), (24,)]  # lse, out and the input
    assert kept("train.recompute_attention=true") == [(24,)]


def test_bfloat16_keeps_float32_state_and_its_error_does_not_grow_with_cp():
    exact = take_step("")[1]

    def error(overrides):
        grads = take_step(f"model.dtype=bfloat16 {overrides}")[1]
        assert {grad.dtype for grad in grads.values()} == {np.dtype(np.float32)}
        return relative_error(*(np.concatenate([x.ravel() for x in tree.values()]) for tree in (grads, exact)))

    alone = error("")
    assert 1e-4 < alone < 0.03
    assert error("mesh.cp=8") < 1.1 * alone
