import json
import re
import runpy
from pathlib import Path

import pytest

from jaxcp.hf.families import FAMILIES
from tests.hf import test_families
from tests.support import TINY, logged, random_documents, save_reference_model, tiny_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_page_is_what_the_schema_says(capsys):
    runpy.run_path(str(ROOT / "docs/generate_config.py"), run_name="__main__")
    assert (ROOT / "docs/config.md").read_text() == capsys.readouterr().out, "run `make docs`"


def test_the_python_page_runs():
    page = (ROOT / "docs/python.md").read_text()

    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})

    assert names["sharded"].shape == names["q"].shape and not names["out"][0, -1].any()  # the last token is padding


def test_the_page_on_objectives_distills_a_teacher(tmp_path):
    teacher = save_reference_model(tmp_path / "teacher", TINY)
    records, recipe = random_documents([32, 9, 20]), {"max_steps": 8, "learning_rate": 1e-2}
    student = tiny_config(tmp_path, records, **recipe)
    scoring = {"output_dir": tmp_path / "scores", "model": {"path": teacher}, "data": {"seq_len": 32}}
    names = {"records": records, "teacher_config": scoring, "student_config": student}

    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/objectives.md").read_text(), re.DOTALL)[1], names)

    first, *_, last = logged(names["result"].output_dir)
    assert 0 < last["loss"] < first["loss"] and "gap" in last


def test_the_page_on_adding_a_family_gives_one_that_agrees_with_transformers(tmp_path, monkeypatch):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/new-family.md").read_text(), re.DOTALL)[1], names)
    monkeypatch.setitem(FAMILIES, "seed_oss", names["SeedOss"])
    options = {"head_dim": 8, "attention_dropout": 0.0, "residual_dropout": 0.0}
    monkeypatch.setitem(test_families.FAMILIES, "seed_oss", (options, "mesh.cp=2"))

    test_families.test_loss_gradients_and_saved_model_are_those_of_transformers("seed_oss", tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def run_notebook(name):
    cells, names = json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())["cells"], {}
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert all(cell["execution_count"] for cell in code), "commit it with its outputs"
    exec("\n".join("".join(cell["source"]) for cell in code), names)
    return names


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("quickstart", "abs(sharded.eval_loss / alone.eval_loss - 1) < 1e-5"),
        ("ring", "abs(out - want).max() < 1e-5"),
        ("counting", "[abs(loss / right - 1) < 1e-5 for loss in found.values()].count(True) == 1"),
        ("chat", "scores.metrics['eval_accuracy'] > 0.8"),
        ("agents", "abs(loss / loss_apart - 1).max() < 1e-4"),
        ("grpo", "rewards[0] < 0.3 and min(rewards[-5:]) > 0.8"),
    ],
)
def test_a_notebook_runs_and_shows_what_it_says(name, claim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    assert eval(claim, run_notebook(name))
