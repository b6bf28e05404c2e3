"""The recurrence's GPU programs, in Triton's interpreter, against the XLA kernel and the definition."""

from functools import partial

import jax
import numpy as np
import pytest

from benchmarks.gpu_parts.definitions import errors_by_definition
from jaxcp import make_context, make_mesh
from jaxcp.cp.recurrence import recur
from jaxcp.errors import UserError
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.recurrence.interface import Steps
from jaxcp.kernels.recurrence.triton import TritonRecurrence
from jaxcp.kernels.recurrence.workload import recurrence_workload
from jaxcp.kernels.recurrence.xla import XlaRecurrence
from jaxcp.kernels.workload import TOLERANCE
from jaxcp.models.decoder_layer import ExecutionConfig
from tests.support import relative_error

FUSED, EXACT = TritonRecurrence(Launcher(interpret=True)), XlaRecurrence()
both_rules = pytest.mark.parametrize("delta_rule", [True, False], ids=["DeltaNet", "Mamba"])


def random_steps(starts, tokens, delta_rule, groups=2, in_group=2, keys=8, values=6):
    """Steps whose rows have documents that begin at `starts`, and a cotangent for the output."""
    random, shape = np.random.default_rng(0), (len(starts), tokens, groups * in_group)
    q, k = random.standard_normal((2, *shape[:2], groups, keys), np.float32)
    v, dout = random.standard_normal((2, *shape, values), np.float32)
    log_decay = -random.random(shape, np.float32) * np.geomspace(1e-3, 8, shape[2], dtype=np.float32)
    beta = 0.2 * random.random(shape, np.float32) if delta_rule else None  # so small that the state is long kept
    begins = np.stack([np.isin(np.arange(tokens), row) for row in starts])
    return Steps(q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, log_decay, beta, begins), dout


def recurrence_errors(kernel, **sizes):
    return errors_by_definition(recurrence_workload(1, 64, 1, **sizes), kernel)


def with_gradients(run):
    @jax.jit
    def both(steps, dout):
        out, pullback = jax.vjp(lambda inputs: run(Steps(*inputs, steps.starts)), steps[:5])
        return jax.tree.leaves((out, pullback(dout)))

    return both


def assert_as_exact(run, steps, dout, tolerance=1e-5):
    want = with_gradients(EXACT.run)(*jax.tree.map(lambda x: x if x.dtype == bool else np.float32(x), (steps, dout)))
    errors = jax.tree.map(relative_error, [np.float32(x) for x in with_gradients(run)(steps, dout)], want)
    assert all(error < tolerance for error in errors), errors


@pytest.mark.parametrize(("capability", "tokens"), [(90, 520), (80, 170)], ids=["H100, three stretches", "A100"])
def test_in_16_bits_real_head_sizes_give_the_results_of_float32(capability, tokens):
    """A GPU's candidates differ only in warps and stages, but an older GPU's tiles are narrower."""
    steps, dout = random_steps([[0, 150]], tokens, delta_rule=True, groups=1, in_group=1, keys=128, values=128)
    q, k, v, dout = map(np.float16, (*steps[:3], dout))
    kernel = TritonRecurrence(Launcher(capability, interpret=True))

    assert_as_exact(kernel.run, steps._replace(q=q, k=k, v=v), dout, TOLERANCE["float16"] / 2)


def test_it_passes_the_check_that_a_gpu_runs_at_the_start():
    errors = recurrence_errors(FUSED, key_dim=64, value_dim=64, in_group=1, delta_rule=False, dtype="float16")

    assert len(errors) == 10
    assert all(error < TOLERANCE["float16"] / 2 for error in errors.values()), errors


def test_the_check_finds_a_kernel_that_loses_the_incoming_state():
    class Forgetful:
        def run(self, steps, ranks=None):
            return EXACT.run(steps)

    errors = recurrence_errors(Forgetful(), key_dim=8, value_dim=4, in_group=1, delta_rule=False, dtype="float32")

    for name, error in errors.items():
        assert error > 0.1 if "incoming" in name else error < 1e-5, errors


@both_rules
def test_sizes_that_no_tile_divides_give_the_exact_results(delta_rule):
    """Keys and values are cut into parts."""
    steps, dout = random_steps([[0, 20, 32, 33], [0]], 75, delta_rule, groups=1, in_group=1, keys=20, values=34)

    assert_as_exact(FUSED.run, steps, dout)


@both_rules
@pytest.mark.parametrize("tokens", [16, 112], ids=["whole shards", "two stretches in a shard"])
def test_a_cp_mesh_gives_the_results_of_one_device(delta_rule, tokens):
    """The second document crosses two whole ranks."""
    cp = make_context(make_mesh(cp=4), 4 * tokens)
    steps, dout = random_steps([[0, 5, 4 * tokens - 7]], 4 * tokens, delta_rule, groups=1, in_group=1)

    assert_as_exact(partial(recur, cp, FUSED), steps, dout)


@both_rules
def test_a_fast_decay_early_in_a_chunk_does_not_round_the_slow_ones_after_it(delta_rule):
    """In float32, a plain sum from -30,000 on would keep only two decimals."""
    steps, dout = random_steps([[0]], 30, delta_rule)
    steps.log_decay[:, 1] = -30000

    assert_as_exact(FUSED.run, steps, dout)


def test_gradient_checkpointing_does_not_repeat_the_exchange_of_states():
    cp, (steps, _) = make_context(make_mesh(cp=2), 64), random_steps([[0]], 64, delta_rule=True)

    def exchanges(wrap):
        loss = wrap(lambda v: (recur(cp, FUSED, steps._replace(v=v)) ** 2).sum())
        return jax.jit(jax.value_and_grad(loss)).lower(steps.v).as_text().count("stablehlo.all_gather")

    policy = ExecutionConfig(checkpointing=True).remat_policy()
    assert exchanges(partial(jax.checkpoint, policy=policy)) == exchanges(lambda loss: loss) < exchanges(jax.checkpoint)


@both_rules
def test_one_document_changes_no_bit_of_another(delta_rule):
    steps, dout = random_steps([[0, 15, 47]], 60, delta_rule, in_group=1)
    middle = (np.arange(60) >= 15) & (np.arange(60) < 47)
    changed = jax.tree.map(np.copy, (steps[:5], dout))
    for x in jax.tree.leaves(changed):
        x[:, middle] *= 0.3
    run = with_gradients(FUSED.run)

    for a, b in zip(run(steps, dout), run(Steps(*changed[0], steps.starts), changed[1]), strict=True):
        np.testing.assert_array_equal(a[:, ~middle], b[:, ~middle])
        assert not np.array_equal(a[:, middle], b[:, middle])


def test_keys_that_are_too_wide_are_refused():
    assert FUSED.unsupported_reason(256) is None
    with pytest.raises(UserError, match="takes keys of up to 256 features, and these have 257"):
        FUSED.run(random_steps([[0]], 4, delta_rule=False, keys=257)[0])
