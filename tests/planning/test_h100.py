"""Compiled for GPUs that are not here. That shows memory and the order of work, and not speed or values."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT, COMPILER = Path(__file__).parents[2], Path(sys.prefix, "gpu-compiler")
pytestmark = pytest.mark.skipif(not (COMPILER / "jax_plugins").exists(), reason="`make test` installs it, on Linux")


def run(*arguments):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{COMPILER}", "XLA_FLAGS": ""}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize(("recipe", "gigabytes"), [("llama-3.1-8b-128k", 78), ("qwen3-8b-1m", 56)])
def test_a_recipe_fits_and_attention_hides_every_transfer(recipe, gigabytes):
    found = run("tests/planning/compile_for_h100.py", f"configs/{recipe}.yaml")

    assert found["device"] <= gigabytes * 1e9 and 8 * found["host"] <= 0.85e12
    during = [work for schedule in found["schedules"] for work in re.findall(r"<([^>]*)>", schedule)]
    assert len(during) >= 4 and all(re.fullmatch("[fqk]+", work) for work in during), found["schedules"]
    assert {"f", "q", "k"} == set("".join(during))


def test_the_kernel_compiles_for_other_heads_types_styles_and_gpus():
    programs = ["attention_forward", "attention_key_gradients", "attention_query_gradient"]
    assert run("tests/planning/compile_for_h100.py") == [programs] * 4


def test_plan_names_more_gpus_where_nothing_else_helps():
    arguments = "configs/llama-3.1-8b-128k.yaml model.path=null mesh.cp=1 data.seq_len=8192 --gpu h100 --json"

    found = run("-m", "jaxcp.plan", *arguments.split())

    assert not found["fits"] and found["kernel"] == "pallas"
    assert found["suggestion"][-1] in ("--gpus=2", "--gpus=4")
