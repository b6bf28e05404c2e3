"""Each released format opens for good. Never write these samples again: add a new one beside them."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from jaxcp import UserError
from jaxcp.export import export
from jaxcp.train import train
from tests.support import assert_same_steps, logged


@pytest.mark.parametrize("sample", ["format-1", "format-1-hybrid", "format-1-lora", "format-2"])
def test_a_run_in_a_released_format_is_exported_and_continued(sample, tmp_path, monkeypatch, capsys):
    """Each was stopped at step 2, in mid-epoch, with shuffled and packed rows, on a mesh that padded its weights."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(sample), tmp_path / "sample"))

    exported = load_file(export("run", "exported", merge="lora" in sample) / "model.safetensors")
    train("run.yaml")

    source = load_file("source/model.safetensors")
    assert {name: x.shape for name, x in exported.items()} == {name: x.shape for name, x in source.items()}
    rounded = {name for name, x in exported.items() if x.dtype != "float32"}  # each run computed in float32
    assert all(exported[name].tobytes() == source[name].tobytes() for name in rounded)
    assert "continuing from run/checkpoint-2" in capsys.readouterr().out
    unbroken = map(json.loads, Path("unbroken.jsonl").read_text().splitlines())
    assert_same_steps(logged(Path("run")), [line for line in unbroken if "loss" in line])


def test_a_run_in_format_1_still_refuses_other_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1-lora"), tmp_path / "sample"))
    source = load_file("source/model.safetensors")
    save_file(source | {"model.norm.weight": -source["model.norm.weight"]}, "source/model.safetensors")

    with pytest.raises(UserError, match="other weights"):
        train("run.yaml")
    with pytest.raises(UserError, match="other weights"):
        export("run", "exported", merge=True)


@pytest.mark.parametrize("capped", [True, False])
def test_a_grpo_run_from_before_delta_takes_the_cap_and_says_so(capped, tmp_path, monkeypatch, capsys):
    """It was stopped at step 2. Step 4 has a token to which the sampler gave −20."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1-grpo"), tmp_path / "sample"))

    train("run.yaml", *([] if capped else ["objective.delta=null"]))

    got, want = logged(Path("run")), [json.loads(line) for line in Path("unbroken.jsonl").read_text().splitlines()[:4]]
    assert ("objective.delta was None and is now 10.0" in capsys.readouterr().out) == capped
    assert_same_steps(got[:3], want[:3])
    assert want[3]["loss"] > 1e5 and (
        got[3]["loss"] < 2 if capped else got[3]["loss"] == pytest.approx(want[3]["loss"], rel=1e-4)
    )
