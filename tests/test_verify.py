import json

import pytest

from jaxcp.commands import verify as verification
from jaxcp.cp import ring
from jaxcp.verify import main, verify
from tests.support import random_documents, tiny_config


@pytest.fixture
def config(tmp_path):
    config = tiny_config(tmp_path, random_documents([32, 20, 9, 31])) | {"mesh": {"cp": 2}}
    (tmp_path / "run.yaml").write_text(json.dumps(config, default=str))
    return str(tmp_path / "run.yaml")


def test_a_run_too_large_for_one_device_is_cut_and_agrees(config, tmp_path, monkeypatch, capsys):
    def fits(engine):
        return len(engine.source.spec.layers) <= 2 and engine.config.data.seq_len <= 32

    monkeypatch.setattr(verification, "_fits", fits)

    verdict = verify(config, "model.config.num_hidden_layers=5", "data.seq_len=64")

    assert verdict.ok and (verdict.layers, verdict.seq_len) == (2, 32)
    assert "to 2 layers and rows of 32" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_a_ring_that_loses_a_hop_of_its_gradients_exits_with_1(config, monkeypatch, capsys):
    backward = ring.Ring.backward

    def faulty(self, *arguments):
        dq, dk, dv = backward(self, *arguments)
        return dq, dk / self.layout.ranks, dv

    monkeypatch.setattr(ring.Ring, "backward", faulty)

    assert main([config, "--steps", "1"]) == 1
    assert "k_proj.weight  MISMATCH" in capsys.readouterr().out
