"""A described GPU stands in for a real one, and the interpreted kernel for the compiled one."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxcp import UserError
from jaxcp.kernels import select
from jaxcp.kernels.mask import Ranges
from jaxcp.kernels.pallas import PallasKernel
from jaxcp.kernels.xla import XlaKernel


class LosesAKey(XlaKernel):
    def backward(self, q, k, v, ranges, *rest):
        return super().backward(q, k, v, Ranges(ranges.start + 1, ranges.end), *rest)


@pytest.fixture
def choose(monkeypatch):
    def on_gpu(name, fused, capability="9.0", head_dim=16):
        gpu = SimpleNamespace(platform="gpu", device_kind="Some GPU", compute_capability=capability)
        monkeypatch.setattr(select, "jax", SimpleNamespace(devices=lambda: [gpu]))
        monkeypatch.setattr(select, "fused_kernel", lambda _: fused)
        return select.select_kernel(name, gpu, head_dim, jnp.bfloat16).name

    return on_gpu


def test_auto_takes_the_fused_kernel_when_it_passes_even_from_inside_jit(choose, capsys):
    chosen = []
    jax.eval_shape(lambda: chosen.append(choose("auto", PallasKernel(interpret=True))))

    assert chosen == ["pallas"]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("fused", "options", "words"),
    [
        (LosesAKey(), {}, "differs from dense attention in dq"),
        (PallasKernel(), {}, "could not run"),  # a CPU can't run it without the interpreter
        (None, {"capability": "7.5"}, "compute capability 8.0"),
        (None, {"capability": "gfx942"}, "NVIDIA"),
        (None, {"head_dim": 512}, "512"),
    ],
)
def test_a_kernel_that_fails_is_a_loud_warning_under_auto_and_an_error_by_name(choose, capsys, fused, options, words):
    assert choose("auto", fused, **options) == "xla"
    assert words in capsys.readouterr().err
    with pytest.raises(UserError, match=words):
        choose("pallas", fused, **options)
