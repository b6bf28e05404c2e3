import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from jaxcp.hf.description import describe
from jaxcp.hf.families import FAMILIES

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

MISBEHAVING = """
import sys, time
print(f"a log line\\n| {sys.argv[2]} began |", flush=True)
if sys.argv[2] == "crashes":
    sys.exit("an illegal address")
time.sleep(600 * (sys.argv[2] == "hangs"))
"""


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("gpu")


def test_the_gpu_check_goes_through_every_section_in_rehearsal(tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu.py", "--rehearse", "--families", "qwen3_vl", "--minutes", "30"]

    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    report = (tmp_path / "gpu-report.md").read_text()
    assert done.returncode == 0 and "FAILED" not in report and "not run" not in report, report + done.stderr
    assert report.count("| right |") == 6 + 1 + 2  # kernels, the family, and the two kinds of row
    assert report.count(" GB |") == 3 and "tower xla" in report


def test_the_docs_give_the_memory_of_every_recipe(gpu):
    recipes = importlib.import_module("recipes")
    assert [case for case in recipes.CASES if len(recipes.documented(case)) != 2] == []


def test_the_gpu_check_has_a_model_of_every_family(gpu):
    kinds = {describe(None, fields)[0]["model_type"] for fields in gpu.TINY_FOR_GPUS.values()}
    assert kinds == FAMILIES.keys() - {"kimi_k2"} | {"qwen3_vl"}


def test_a_part_of_the_gpu_check_that_crashes_or_hangs_stops_no_other(gpu, tmp_path):
    section = gpu.Section("any", "Title", "About", "Column", ["crashes", "hangs", "works"], timed=True)
    report = gpu.Report(tmp_path / "report.md", [section])

    gpu.run_all(report, [sys.executable, "-c", MISBEHAVING], seconds=12, jobs=1)

    rows = report.path.read_text().split("|---|\n")[1].splitlines()
    assert report.failed and rows[:3] == [
        "| crashes began |",
        "| crashes | FAILED with status 1: `an illegal address` |",
        "| hangs began |",
    ]
    assert rows[3].startswith("| hangs | FAILED: not finished in") and rows[4] == "| works began |"


def test_the_gpu_check_says_when_there_is_no_gpu(tmp_path):
    done = subprocess.run([sys.executable, BENCHMARKS / "gpu.py"], capture_output=True, text=True, cwd=tmp_path)

    assert done.returncode == 1 and "JAX finds no GPU" in done.stderr and not any(tmp_path.iterdir())
