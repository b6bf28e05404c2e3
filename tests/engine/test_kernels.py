"""Whole steps in bfloat16, the GPU's default, and with the GPU's kernels in Triton's interpreter."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxcp import UserError
from jaxcp.cp.layout import Stripes
from jaxcp.cp.make import with_kernels
from jaxcp.engine import kernels
from jaxcp.hf.weights.reading import Pretrained
from jaxcp.kernels import select
from jaxcp.kernels.attention.cudnn import CudnnKernel
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.experts.xla import XlaExperts
from jaxcp.models.initial_weights import initialize
from tests import cudnn_double
from tests.support import (
    TINY,
    batch_of,
    engine_for,
    placed,
    random_documents,
    relative_error,
    save_reference_model,
    tiny,
)

SEQ = 160
BATCH = batch_of([random_documents([90, 3, 60])], SEQ)
# Every token takes both experts, so that rounding changes no choice.
EXPERTS = {"num_experts_per_tok": 2, "initializer_range": 0.05}
MODELS = {
    "Gated DeltaNet and experts": tiny("qwen3_5_moe_text", num_experts=2, **EXPERTS)
    | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]},
    "Mamba-2 and experts": tiny("nemotron_h", n_routed_experts=2, hybrid_override_pattern="ME", **EXPERTS),
}


def loss_and_gradient(engine, model):
    losses, grads = jax.jit(engine.functions.gradients)(model, placed(engine, BATCH))
    loss = losses["loss"]
    assert {grad.dtype for grad in jax.tree.leaves(grads)} == {np.dtype(np.float32)}
    return float(loss), np.concatenate([np.ravel(grad) for grad in jax.tree.leaves(grads)])


def assert_within_bfloat16s_rounding(got, exact):
    assert got[0] == pytest.approx(exact[0], rel=2e-3)
    assert 1e-4 < relative_error(got[1], exact[1]) < 0.03


@pytest.mark.parametrize("fields", MODELS.values(), ids=MODELS)
def test_experts_and_recurrences_in_bfloat16_are_near_float32_and_triton_gives_xlas_numbers(fields):
    def run(overrides, kernel):
        engine = engine_for(f"mesh.cp=2 {overrides}", model={"config": fields}, seq_len=SEQ, rows=1)
        assert engine.execution.experts.name == engine.execution.recurrence.name == kernel
        return loss_and_gradient(engine, initialize(engine.abstract_model, 0))

    exact, fused = run("", "xla"), run("model.layer_kernels=triton", "triton")

    assert_within_bfloat16s_rounding(run("model.dtype=bfloat16", "xla"), exact)
    assert fused[0] == pytest.approx(exact[0], rel=2e-6) and relative_error(fused[1], exact[1]) < 2e-5


def test_a_step_in_cudnns_layout_with_a_double_for_cudnn_is_near_float32_on_one_device():
    """Tokens go to the ranks one at a time, through the recurrence, the hybrid style and the loss."""
    cudnn_double.install()
    model = {
        "config": tiny(
            "qwen3_5_text",
            num_hidden_layers=2,
            layer_types=["linear_attention", "full_attention"],
            initializer_range=0.05,
        )
    }
    overrides = "model.dtype=bfloat16 mesh.cp=4 mesh.cp_style=hybrid mesh.ulysses=2 train.gradient_checkpointing=true"
    alone, engine = (engine_for(each, model=model, seq_len=SEQ, rows=1) for each in ("", overrides))
    engine = replace(
        engine, functions=replace(engine.functions, cp=with_kernels(engine.cp, (CudnnKernel(XlaKernel()),)))
    )

    got, exact = (loss_and_gradient(each, initialize(each.abstract_model, 0)) for each in (engine, alone))

    assert isinstance(engine.cp.layout, Stripes)
    assert_within_bfloat16s_rounding(got, exact)


def test_lora_in_bfloat16_is_near_float32(tmp_path):
    base = save_reference_model(tmp_path, TINY | {"initializer_range": 0.05}, "bfloat16")

    def run(dtype):
        overrides = f"model.lora.target_modules=all-linear mesh.cp=2 model.dtype={dtype}"
        engine = engine_for(overrides, model={"path": base}, seq_len=SEQ, rows=1)
        frozen = Pretrained(str(base), engine.abstract_model, engine.source.family).load(engine.abstract_model)
        assert frozen.embedding.get_raw_value().dtype == dtype
        return loss_and_gradient(engine, initialize(frozen, 0, zeros=False))

    assert_within_bfloat16s_rounding(run("bfloat16"), run("float32"))


class LosesAToken(XlaExperts):
    def products(self, activation, tokens_per_expert):
        products = super().products(activation, tokens_per_expert)
        forward = type(products).forward
        object.__setattr__(products, "forward", lambda *given: forward(products, *given).at[0].set(0))
        return products


def test_a_wrong_kernel_is_an_error_by_name_and_a_warning_under_auto(monkeypatch, capsys):
    gpu = SimpleNamespace(platform="gpu", device_kind="", compute_capability="9.0", client=jax.devices()[0].client)
    monkeypatch.setattr(select, "triton_kernel", lambda *_: LosesAToken())
    monkeypatch.setattr(kernels, "try_triton", lambda workload, _, cache: select.try_triton(workload, gpu, cache))
    monkeypatch.setattr(select, "is_described", lambda _: False)
    monkeypatch.setattr(select, "_unusable", lambda *_: None)
    model = {"config": tiny("qwen3_moe")}

    with pytest.raises(UserError, match="the experts kernel differs from the reference in y"):
        engine_for("model.layer_kernels=triton", model=model)

    engine, trials = engine_for(model=model), {"experts": [kernels.Trial("triton", "differs", faulty=True)]}
    assert kernels.layer_kernels(jax.devices()[0], engine.config.model, engine.trials | trials)["experts"].name == "xla"
    assert "the triton experts kernel differs. Using the xla kernel" in capsys.readouterr().err
