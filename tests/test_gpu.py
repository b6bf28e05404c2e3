"""The sections of `make gpu-check`, where there is a GPU. A missed target of speed fails none of them."""

import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from jaxcp.runtime.host import visible_gpus

CHECK = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
HAS_PLUGIN = any(True for major in (12, 13) for _ in distributions(name=f"jax-cuda{major}-pjrt"))

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not visible_gpus(), reason="there is no NVIDIA GPU"),
    pytest.mark.skipif(not HAS_PLUGIN, reason="jaxcp is installed without its extra cuda12 or cuda13"),
]


@pytest.mark.parametrize("sections", ["kernels attention steps", "training", "parallel"])
def test_the_gpus_give_the_right_results(sections, tmp_path):
    """The timings go with the kernels, whose tiles they take. The other tests' settings would force the CPU."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("JAX", "XLA_", "TRITON_INTER"))}
    command = [sys.executable, CHECK, "--only", *sections.split(), "--minutes", "40"]

    done = subprocess.run(command, env=clean, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "| right |" in (tmp_path / "gpu-report.md").read_text()
