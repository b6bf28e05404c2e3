"""The estimates read only a mesh's shape and a GPU's data sheet, so emulated devices can stand in for GPUs."""

from types import SimpleNamespace

import pytest

from jaxcp.engine import build, styles
from jaxcp.runtime.gpus import GPUS, nearest_gpu
from tests.support import TINY, engine_for

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 1}


def overheads(overrides="", **fields):
    model = {"config": TINY | HEADS | {"hidden_size": 9 * 32} | fields, "dtype": "bfloat16"}
    engine = engine_for(f"mesh.cp=8 {overrides}", model=model, seq_len=2**17, rows=1)
    return styles.style_overheads(engine.config, engine.spec, engine.mesh, GPUS["h100"])


def test_ulysses_costs_its_all_to_alls_and_suits_one_host():
    found = overheads()

    sent = 2**14 * 128 * 2 * 4 * (32 + 8) * 7 / 8  # by each rank, forward and backward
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
    for engine, gpu in ((engine_for("mesh.cp=2"), None), (engine_for(), GPUS["h100"])):
        assert styles.recommend(styles.style_overheads(engine.config, engine.spec, engine.mesh, gpu)) is None


def test_the_default_style_is_the_recommended_one_on_gpus_and_the_ring_on_emulated_devices(monkeypatch):
    def style(overrides=""):
        engine = engine_for(
            f"mesh.cp=8 {overrides}", model={"config": TINY | HEADS | {"hidden_size": 64}}, seq_len=2**17
        )
        return engine.cp.style, engine.config.mesh.cp_style

    assert style() == ("ring", "ring")
    monkeypatch.setattr(build, "nearest_gpu", lambda _: GPUS["h100"])
    assert style("model.dtype=bfloat16") == ("ulysses", "ulysses")
    assert style("mesh.cp_style=allgather") == ("allgather", "allgather")


@pytest.mark.parametrize(
    ("kind", "capability", "sheet"),
    [
        ("NVIDIA H200", "9.0", "h200"),
        ("NVIDIA H800", "9.0", "h100"),
        ("NVIDIA B300", "10.3", "b200"),
        ("L40S", "8.9", None),
    ],
)
def test_an_unknown_board_takes_the_data_sheet_of_its_chip(kind, capability, sheet):
    assert nearest_gpu(SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)) is GPUS.get(
        sheet
    )
