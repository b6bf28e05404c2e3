"""Compiled for GPUs that are not here. That shows memory and the order of work, and not speed or values."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT, COMPILER = Path(__file__).parents[2], Path(sys.prefix, "gpu-compiler/bin/python")
pytestmark = pytest.mark.skipif(not COMPILER.exists(), reason="`make test-all` installs it, on Linux with Python 3.12")


def output(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "XLA_FLAGS": "", "TRITON_INTERPRET": "0"}
    done = subprocess.run([COMPILER, *arguments], capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


def run(*arguments):
    return json.loads(output(*arguments))


@pytest.mark.parametrize("recipe", ["dpo", "recompute"])
def test_recipes_take_their_documented_memory_and_launches_and_overlap_their_traffic(recipe):
    """The benchmark compiles the others too."""
    assert output("benchmarks/recipes.py", recipe).count("configs/") == 1


@pytest.mark.parametrize("case", ["attention Llama", "experts Qwen3", "recurrence Qwen3.5", "sparse V4"])
def test_a_kernel_compiles_for_three_gpus_with_their_matrix_instructions_and_no_spill_in_a_loop(case):
    """The benchmark compiles the other cases too."""
    table = output("benchmarks/compile_kernels.py", *case.split())

    assert all(word in table for word in ("| sm80 |", "| wgmma | yes |", "| tcgen05 | yes |"))


def test_attention_hides_every_transfer_of_the_ring():
    schedules = run("tests/commands/compile_for_h100.py", "configs/llama-3.1-8b-128k.yaml")

    during = [work for schedule in schedules for work in re.findall(r"<([^>]*)>", schedule)]
    assert len(during) >= 4 and all(re.fullmatch("[fqk]+", work) for work in during), schedules
    assert {"f", "q", "k"} == set("".join(during))


def test_plan_suggests_recomputing_attention_where_the_host_is_the_limit():
    shorter = "model.path=null model.config.num_hidden_layers=4 model.attention=xla --gpu h100 --host-gb 64 --json"

    found = run("-m", "jaxcp.plan", "configs/qwen3-8b-1m.yaml", *shorter.split())

    assert not found["fits"] and found["suggestion"] == ["train.recompute_attention=true"]
    assert found["recommended_style"] == "ulysses"


def test_the_kernel_compiles_for_other_heads_types_styles_and_gpus():
    programs = ["attention_forward", "attention_key_gradients", "attention_query_gradient"]
    assert run("tests/commands/compile_for_h100.py") == [programs] * 4


def test_plan_names_more_gpus_where_nothing_else_helps():
    arguments = "model.path=null mesh.cp=1 data.seq_len=8192 train.gradient_checkpointing=true --gpu h100 --json"
    arguments = f"model.attention=xla {arguments}"  # every Triton kernel would be compiled for each suggestion

    found = run("-m", "jaxcp.plan", "configs/llama-3.1-8b-128k.yaml", *arguments.split())

    assert not found["fits"]
    assert found["suggestion"][-1] in ("--gpus=2", "--gpus=4")
