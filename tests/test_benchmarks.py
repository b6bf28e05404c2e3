import importlib
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu_parts import kernels, parallel, steps
from benchmarks.gpu_parts.plan import TARGETS, Part, all_parts
from benchmarks.gpu_parts.report import Report
from benchmarks.gpu_parts.running import CHECKING_SHARE, MARK, Runner
from benchmarks.models import TINY_FOR_GPUS
from jaxcp.hf.config.description import describe
from jaxcp.hf.families import FAMILIES

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
H100S = {"gpus": 2, "kind": "NVIDIA H100 80GB HBM3", "software": "jax"}

MISBEHAVING = f"""
import json, os, sys, time
case, gpu = sys.argv[2], os.environ.get("CUDA_VISIBLE_DEVICES")
print("a log line\\n{MARK}" + json.dumps(dict(cells=[case, f"began on {{gpu}}"])), flush=True)
if case == "crashes":
    sys.exit("an illegal address")
time.sleep(600 * (case == "hangs"))
"""


def run_parts(folder, parts, seconds):
    report = Report(folder / "report.md", H100S, parts)
    runner = Runner(report, [sys.executable, "-S", "-c", MISBEHAVING], {"CUDA_VISIBLE_DEVICES": "4,6"}, jobs=2)
    runner.run_all(time.monotonic() + seconds)
    return report, report.path.read_text()


def test_the_gpu_check_goes_through_every_section_in_rehearsal(tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu.py", "--rehearse", "--minutes", "40"]

    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    report = (tmp_path / "gpu-report.md").read_text()
    assert done.returncode == 0 and "Every part passed" in report, report + done.stderr
    assert report.count("| right |") == 5 + 1 + 6 + 8  # kernels, training, all GPUs, and attention
    assert report.count("| not judged |") == len(TARGETS) and report.count(" GB |") == 3
    assert re.search(r"attention_\w+: .*\d warps", report), "the tiles that tuning chose"
    for kernel in ("attention cudnn", "attention triton", "experts triton", "recurrence triton", "vision triton"):
        assert kernel in report


def test_the_docs_give_the_memory_of_every_recipe(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    recipes = importlib.import_module("recipes")
    assert [case for case in recipes.CASES if len(recipes.documented(case)) != len(recipes.COLUMNS)] == []


def test_the_gpu_check_has_a_model_of_every_family():
    kinds = {describe(None, fields)[0]["model_type"] for fields in TINY_FOR_GPUS.values()}
    assert kinds == FAMILIES.keys() - {"kimi_k2"} | {"qwen3_vl"}


@pytest.mark.parametrize(
    ("section", "cases"),
    [
        ("kernels", kernels.CASES),
        ("training", TINY_FOR_GPUS),
        ("parallel", ["command", *parallel.meshes(8)]),
        ("steps", steps.CASES),
    ],
)
def test_the_gpu_check_plans_every_case_once(section, cases):
    planned = [case for part in all_parts(8, cudnn=True) if part.section == section for case in part.cases]
    assert sorted(planned) == sorted(cases)


def test_the_planned_parts_of_the_gpu_check_fit_ten_minutes_on_sixteen_cores():
    cores, parts, limit = [0] * 16, all_parts(8, cudnn=True), 9.5 * 60
    for part in (part for part in parts if not part.alone):
        cores[cores.index(min(cores))] += part.seconds
    assert max(cores) <= CHECKING_SHARE * limit
    assert sum(part.seconds for part in parts if part.alone) <= (1 - CHECKING_SHARE) * limit


def test_a_part_of_the_gpu_check_that_crashes_or_hangs_stops_no_other(tmp_path):
    parts = [Part("kernels", (case,), 0) for case in ("crashes", "hangs", "works")]

    report, text = run_parts(tmp_path, [*parts, Part("steps", ("timed",), 1, all_gpus=True, alone=True)], seconds=6)

    assert not report.passed and report.failed == parts[:2]
    assert "| crashes | began on 4 |\n| crashes | FAILED with status 1: `an illegal address` |" in text
    assert "| hangs | began on 6 |\n| hangs | FAILED: not finished in 3 s |" in text
    assert "| works | began on 4 |" in text and "| timed | began on 4,6 |" in text


def test_a_check_with_no_time_before_the_timings_goes_after_them_or_is_reported(tmp_path):
    parts = [
        Part("kernels", ("later",), 60),
        Part("kernels", ("never",), 200),
        Part("steps", ("timed",), 1, alone=True),
    ]

    report, text = run_parts(tmp_path, parts, seconds=100)

    assert re.findall(r"^\| (?:kernels|steps) (\w+) \|", text, re.MULTILINE) == ["timed", "later"]
    assert not report.passed and "| never | not run |" in text


def test_a_missed_target_is_shown_and_fails_nothing(tmp_path):
    report = Report(tmp_path / "report.md", H100S, [])

    report.add_figure("dense", 0.499, "a", comparable=True)
    report.add_figure("experts", 0.35, "b", comparable=True)
    report.add_figure("ring", 0.95, "c", comparable=False)

    assert report.passed
    for row in ("50% | 49.9% | a | missed", "35% | 35.0% | b | met", "90% | 95.0% | c | not judged"):
        assert row in report.path.read_text()


def test_the_gpu_check_says_when_there_is_no_gpu(tmp_path):
    done = subprocess.run([sys.executable, BENCHMARKS / "gpu.py"], capture_output=True, text=True, cwd=tmp_path)

    assert done.returncode == 1 and "JAX finds no GPU" in done.stderr and not any(tmp_path.iterdir())
