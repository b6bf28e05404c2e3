"""Each released format opens for good. Never write these samples again: add a new one beside them."""

import json
import shutil
from pathlib import Path

from safetensors.numpy import load_file

from jaxcp.export import export
from jaxcp.train import train
from tests.support import assert_same_steps, logged


def test_a_run_in_format_1_is_exported_and_continued(tmp_path, monkeypatch, capsys):
    """It was stopped at step 2, in mid-epoch, with shuffled and packed rows, on a mesh that padded its weights."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "sample"))

    exported = load_file(export("run", "exported") / "model.safetensors")
    train("run.yaml")

    source = load_file("source/model.safetensors")
    assert {name: (x.shape, x.dtype) for name, x in exported.items()} == {
        n: (x.shape, x.dtype) for n, x in source.items()
    }
    assert "continuing from run/checkpoint-2" in capsys.readouterr().out
    unbroken = map(json.loads, Path("unbroken.jsonl").read_text().splitlines())
    assert_same_steps(logged(Path("run")), [line for line in unbroken if "loss" in line])
