"""The estimates read only a mesh's shape and a GPU's data sheet, so emulated devices can stand in for GPUs."""

import pytest

from jaxcp.commands.plan import styles
from jaxcp.runtime.gpus import GPUS
from tests.support import TINY, setup_for

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 1}


def overheads(overrides="", **fields):
    model = {"config": TINY | HEADS | {"hidden_size": 9 * 32} | fields, "dtype": "bfloat16"}
    return styles.style_overheads(setup_for(f"mesh.cp=8 {overrides}", model=model, seq_len=2**17, rows=1), GPUS["h100"])


def test_ulysses_costs_its_all_to_alls_and_suits_one_host():
    found = overheads()

    sent = 2**14 * 128 * 2 * (5 * 32 + 6 * 8) * 7 / 8  # by each rank, forward and backward
    assert found["ulysses"] == pytest.approx((sent / 450e9,) * 2)
    assert styles.recommend(found) == "ulysses" and "hybrid" not in found


def test_hybrid_suits_two_hosts(monkeypatch):
    monkeypatch.setattr(styles, "on_one_host", lambda _, ranks: ranks <= 4)

    found = overheads("mesh.cp_style=hybrid mesh.ulysses=4")

    assert styles.recommend(found) == "hybrid"
    assert found["ring"][1] > 2 * found["ring"][0]  # short documents leave its transfers bare


def test_the_ring_suits_heads_that_would_leave_ranks_idle():
    assert styles.recommend(overheads(num_attention_heads=9, num_key_value_heads=3)) == "ring"


def test_there_is_no_advice_without_a_gpu_or_without_cp():
    assert styles.style_overheads(setup_for("mesh.cp=2"), None) == {}
    assert styles.recommend(styles.style_overheads(setup_for(), GPUS["h100"])) is None
