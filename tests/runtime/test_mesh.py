import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jaxcp import UserError, make_mesh
from jaxcp.runtime import mesh as mesh_module


def test_devices_are_emulated_even_after_jax_has_started():
    notebook = """
import jax, jax.numpy as jnp, jaxcp
early = jnp.ones((1, 16, 2, 4)) + 1
for cp in (2, 4):
    mesh = jaxcp.make_mesh(cp=cp)
    early = jax.device_get(early) if cp == 4 else early
    out = jaxcp.ring_attention(early, early, early, jaxcp.make_context(mesh, 16))
    print(dict(mesh.shape), round(float(out.mean()), 4))
"""
    done = subprocess.run([sys.executable, "-c", notebook], capture_output=True, text=True)

    assert done.stdout.splitlines() == ["{'dp': 1, 'cp': 2, 'tp': 1} 2.0", "{'dp': 1, 'cp': 4, 'tp': 1} 2.0"], (
        done.stderr
    )


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(platform="gpu", device_kind="H100")] * 4)
    monkeypatch.setattr(mesh_module, "arrange", lambda _, *sizes: sizes)


def test_dp_takes_the_accelerators_left_over(four_gpus):
    assert make_mesh(cp=2) == (2, 2, 1)


def test_too_few_accelerators_are_refused_with_the_way_to_emulate(four_gpus):
    with pytest.raises(UserError, match=r"needs 8 devices.*has 4.*JAX_PLATFORMS=cpu"):
        make_mesh(cp=4, tp=2)


@pytest.mark.parametrize("sizes", [{"cp": 0}, {"dp": 0}, {"cp": 10**6}])
def test_a_mesh_that_cannot_exist_is_refused(sizes):
    with pytest.raises(UserError, match=r"mesh\.cp"):
        make_mesh(**sizes)


def test_processes_dealt_to_the_hosts_in_turn_still_give_each_host_neighbouring_places():
    devices = [SimpleNamespace(id=rank, process_index=rank, slice_index=rank % 2) for rank in range(4)]

    assert [device.id for device in mesh_module.by_nearness(devices)] == [0, 2, 1, 3]
