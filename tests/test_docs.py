import json
import re
import runpy
from pathlib import Path

import pytest

import jaxcp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_page_is_what_the_schema_says(capsys):
    runpy.run_path(str(ROOT / "docs/generate_config.py"), run_name="__main__")
    assert (ROOT / "docs/config.md").read_text() == capsys.readouterr().out, "run `make docs`"


def test_the_python_page_runs_and_names_all_that_is_public():
    page = (ROOT / "docs/python.md").read_text()

    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})

    assert [name for name in jaxcp.__all__ if name not in page or not getattr(jaxcp, name)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_notebook_runs_and_its_meshes_agree(tmp_path, monkeypatch):
    cells = json.loads((ROOT / "notebooks/quickstart.ipynb").read_text())["cells"]
    monkeypatch.chdir(tmp_path)
    names = {}

    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)

    assert names["sharded"].eval_loss == pytest.approx(names["alone"].eval_loss, rel=1e-5)
