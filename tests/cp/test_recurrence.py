"""Each recurrent mixer, whole, against the same one written token by token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp.models.initial_weights import initialize
from jaxcp.models.row import RowContext
from jaxcp.models.weights import named_weights
from tests.support import array_shapes, engine_for, fill, relative_error, tiny

MODELS = {
    "DeltaNet": tiny("qwen3_5_text", num_hidden_layers=1, layer_types=["linear_attention"]),
    "Mamba": tiny("nemotron_h", hybrid_override_pattern="M"),
}
SEQ = 768  # with cp=4, shards of 192 tokens: three chunks, in two spans
ROWS = [
    [30, 34, 1, 127, 2, 300, 82, 150],  # borders in a chunk, on a chunk's edge (64), on shards' edges (192, 576)
    [191, 577],  # the convolution crosses a shard's edge, and the state two more
]


def silu_of_convolution(w, window):
    return jax.nn.silu((window * w["conv.weight"][:, 0].T).sum(0) + w.get("conv.bias", 0))


def delta_net(w, x, state, window):
    window = jnp.concatenate([window[1:], (w["qkv.weight"] @ x)[None]])
    q, k, v = jnp.split(silu_of_convolution(w, window), [24, 48])
    q, k = (jnp.repeat(y.reshape(3, 8), 2, axis=0) for y in (q, k))
    q, k = (y / jnp.sqrt((y * y).sum(1, keepdims=True) + 1e-6) for y in (q, k))
    decay = jnp.exp(-jnp.exp(w["log_rate"]) * jax.nn.softplus(w["step.weight"] @ x + w["step_bias"]))
    state = state * decay[:, None, None]
    news = (v.reshape(6, 6) - jnp.einsum("hvk,hk->hv", state, k)) * jax.nn.sigmoid(w["beta.weight"] @ x)[:, None]
    state = state + news[:, :, None] * k[:, None, :]
    out = jnp.einsum("hvk,hk->hv", state, q) / 8**0.5
    out = out / jnp.sqrt((out * out).mean(1, keepdims=True) + 1e-3) * w["norm.weight"][None]
    return w["out.weight"] @ (out.ravel() * jax.nn.silu(w["out_gate.weight"] @ x)), state, window


def mamba(w, x, state, window):
    gate, newest, step = jnp.split(w["fused.weight"] @ x, [24, 96])
    window = jnp.concatenate([window[1:], newest[None]])
    values, b, c = jnp.split(silu_of_convolution(w, window), 3)
    values, (b, c) = values.reshape(6, 4), (jnp.repeat(y.reshape(3, 8), 2, axis=0) for y in (b, c))
    step = jax.nn.softplus(step + w["step_bias"])[:, None, None]
    state = state * jnp.exp(-jnp.exp(w["log_rate"])[:, None, None] * step) + step * values[:, :, None] * b[:, None, :]
    out = jnp.einsum("hvk,hk->hv", state, c) + w["skip"][:, None] * values
    out = (out.ravel() * jax.nn.silu(gate)).reshape(3, 8)
    out = (out / jnp.sqrt((out * out).mean(1, keepdims=True) + 1e-5)).ravel() * w["norm.weight"]
    return w["out.weight"] @ out, state, window


def token_by_token(kind, weights, x, positions):
    one_token, shapes = {"DeltaNet": (delta_net, [(6, 6, 8), (4, 84)]), "Mamba": (mamba, [(6, 4, 8), (4, 72)])}[kind]

    def step(memory, token):
        out, *memory = one_token(weights, token[0], *(jnp.where(token[1] > 0, part, 0) for part in memory))
        return memory, out

    return jax.vmap(lambda *row: jax.lax.scan(step, [jnp.zeros(shape) for shape in shapes], row)[1])(x, positions)


def in_chunks(engine, weights, x, positions):
    cp = engine.cp
    mixer = fill(engine.abstract_model.layers[0].mixer, lambda path, spec: spec.one_layer().store(weights[path]))
    dealt = cp.shard(positions, -1)
    return cp.unshard(mixer(cp.shard(x), RowContext(cp, dealt, cp.to_contiguous(dealt))))


def positions_of(rows, seq):
    joined = [[position for length in row for position in range(length)] for row in rows]
    return np.array([row + [-1] * (seq - len(row)) for row in joined], np.int32)


def compiled_pass(mixer, *inputs):
    """For (weights, x, positions, dout), a program that gives (out, gradients of the weights, dx)."""

    def both(weights, x, positions, dout):
        real = (positions >= 0)[..., None]
        out, pullback = jax.vjp(lambda weights, x: mixer(weights, x, positions) * real, weights, x)
        return out, *pullback(dout)

    return jax.jit(both).lower(*inputs).compile()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("mesh", "rows", "seq"),
    [("mesh.cp=1", ROWS, SEQ), ("mesh.cp=4 mesh.tp=2", ROWS, SEQ), ("mesh.cp=8", [[13], [2, 7, 3]], 13)],
    ids=["one device", "sharded", "shards shorter than the convolution"],
)
def test_a_mixer_and_its_gradients_are_those_of_a_recurrence_token_by_token(kind, mesh, rows, seq):
    engine, random = engine_for(mesh, model={"config": MODELS[kind]}, seq_len=seq), np.random.default_rng(0)
    shapes = {path: weight.spec.shape for path, weight in named_weights(engine.abstract_model.layers[0].mixer).items()}
    weights = {path: 0.3 * random.standard_normal(shape, np.float32) for path, shape in shapes.items()}
    weights["log_rate"] = np.log(np.float32([0.001, 0.003, 0.01, 0.1, 1, 4]))
    x, dout = random.standard_normal((2, 2, seq, 24), np.float32)
    inputs = weights, x, positions_of(rows, seq), dout

    got = compiled_pass(lambda *given: in_chunks(engine, *given), *inputs)(*inputs)

    want = compiled_pass(lambda *given: token_by_token(kind, *given), *inputs)(*inputs)
    assert engine.cp.layout.padded_len == seq or seq < 64  # or the borders would not be where they are meant to
    errors = jax.tree.map(relative_error, got, want)
    assert max(jax.tree.leaves(errors)) < 2e-5, errors


@pytest.mark.parametrize("kind", MODELS)
def test_no_device_holds_a_whole_row(kind):
    engine = engine_for("mesh.cp=4", model={"config": MODELS[kind]}, seq_len=4096, rows=1)

    shapes = array_shapes(engine.compile_step())

    assert [shape for shape in shapes if max(shape) >= 4096 and np.prod(shape) > 4096 and 4096 in shape] == []
    assert max(np.prod(shape) for shape in shapes) < 4096 * 72


def test_first_values_of_rates_and_steps_lie_where_transformers_draws_them():
    mixer = initialize(engine_for(model={"config": MODELS["Mamba"]}).abstract_model, 0).layers[0].mixer

    np.testing.assert_allclose(np.exp(mixer.log_rate.get_value()[0]), [1, 2, 3, 4, 5, 6], rtol=1e-6)
    steps = jax.nn.softplus(mixer.step_bias.get_value())
    assert 0.001 <= steps.min() < steps.max() <= 0.1
