import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec

from jaxcp import UserError, make_mesh
from jaxcp.commands.plan import estimate
from jaxcp.config.load import load_config
from jaxcp.engine.memory import explaining_exhaustion
from jaxcp.engine.traffic import overlapped_share, traffic, transfers
from jaxcp.plan import main, plan
from tests.support import TINY

CONFIG = {
    "output_dir": "unused",
    "model": {"config": TINY | {"num_hidden_layers": 8}},
    "data": {"train": "absent.jsonl", "seq_len": 65536},
    "train": {"global_batch_size": 1},
}


@pytest.fixture(scope="module")
def on_two():
    return plan(CONFIG, "mesh.cp=2", quiet=True)


def test_the_command_prints_one_object_and_activations_fall_as_one_over_cp(on_two, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(json.dumps(CONFIG))

    assert main([str(tmp_path / "run.yaml"), "--json", "mesh.cp=8"]) == 0

    on_eight = json.loads(capsys.readouterr().out)
    assert on_eight["fits"] and on_eight["bytes_per_device"] == sum(on_eight["bytes_by_kind"].values())
    assert on_eight["bytes_by_kind"]["weights"] == 4 * (2 * 97 * 24 + 24 + 8 * (3 * 24 * 24 + 3 * 24 * 37 + 2 * 24))
    assert on_eight["bytes_by_kind"]["activations"] < 0.28 * on_two.bytes_by_kind["activations"]
    assert on_eight["flops_per_step"] == on_two.flops_per_step
    block = 2 * 8192 * 12 * 4  # keys and values, sent 7 times forward and 8 back, and their gradients 8 times
    assert on_eight["traffic_bytes"]["collective-permute"] == 8 * (7 + 8 + 8) * block


def test_a_step_that_does_not_fit_gets_settings_that_do(on_two, monkeypatch, capsys):
    monkeypatch.setattr(estimate, "device_capacity", lambda _: int(0.7 * on_two.bytes_per_device))

    result = plan(CONFIG, "mesh.cp=2", "mesh.fsdp=true", "train.gradient_checkpointing=false")

    assert not result.fits and result.suggestion == ["train.gradient_checkpointing=true"]
    assert "It does with: train.gradient_checkpointing=true" in capsys.readouterr().out


def test_a_suggestion_keeps_a_batch_size_that_was_given_per_device(on_two, monkeypatch):
    monkeypatch.setattr(estimate, "device_capacity", lambda _: int(1.2 * on_two.bytes_per_device))
    asked = (
        "mesh.cp=2",
        "train.gradient_checkpointing=false",
        "train.global_batch_size=null",
        "train.per_device_train_batch_size=2",
    )

    train = load_config(CONFIG, [*asked, *plan(CONFIG, *asked, quiet=True).suggestion]).train

    assert (train.global_batch_size, train.gradient_accumulation_steps) == (2, 2)


def test_traffic_counts_each_trip_of_a_loop():
    def local(x):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jnp.sin(jax.lax.psum(x, "cp")), x)
        return jax.lax.all_gather(x, "cp", tiled=True)

    mapped = jax.shard_map(
        local, mesh=make_mesh(cp=4), in_specs=PartitionSpec("cp"), out_specs=PartitionSpec(), check_vma=False
    )

    moved = transfers(jax.jit(mapped).lower(jnp.ones(40)).compile().as_text(), 1)
    assert traffic(moved) == {"all-gather": 160, "all-reduce": 200}


def test_a_transfer_is_overlapped_only_if_matrix_work_lies_between_its_start_and_its_end():
    hlo = """
%product (a: f32[4,4]) -> f32[4,4] {
  %a = f32[4,4] parameter(0)
  ROOT %d = f32[4,4] dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
%sum (b: f32[4,4]) -> f32[4,4] {
  %b = f32[4,4] parameter(0)
  ROOT %r = f32[4,4] all-reduce(%b), channel_id=1
}
ENTRY %main (x: f32[4,4]) -> f32[4,4] {
  %x = f32[4,4] parameter(0)
  %bare = (f32[4,4], f32[12,4]) all-gather-start(%x), dimensions={0}
  %hidden = ((f32[4,4]), f32[4,4]) async-start(%x), calls=%sum
  %negated = f32[4,4] negate(%x)
  %bare.end = f32[12,4] all-gather-done(%bare)
  %work = f32[4,4] fusion(%x), kind=kCustom, calls=%product
  ROOT %hidden.end = f32[4,4] async-done(%hidden)
}"""

    assert transfers(hlo, 1) == [("all-gather", 192, False), ("all-reduce", 64, True)]
    assert overlapped_share(transfers(hlo, 1)) == 0.25


def test_by_default_only_as_many_layers_are_recomputed_as_memory_demands(on_two, monkeypatch):
    monkeypatch.setattr(estimate, "device_capacity", lambda _: int(0.9 * on_two.bytes_per_device))

    result = plan(CONFIG, "mesh.cp=2", quiet=True)

    assert on_two.recomputed_layers == 0 < result.recomputed_layers < 8
    assert result.fits and result.bytes_per_device > 0.7 * result.device_capacity


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpu": "h900"}, "h900.*h100"),
        ({"gpus": 8}, "--gpu is None"),
        ({"gpu": "H100", "gpus": 1}, "is 2, and --gpus is 1"),
    ],
)
def test_a_target_that_cannot_work_is_refused(options, words):
    with pytest.raises(UserError, match=words):
        plan(CONFIG, "mesh.cp=2", **options)


def test_running_out_of_memory_points_to_plan():
    with pytest.raises(UserError, match="jaxcp plan"), explaining_exhaustion():
        jax.jit(lambda: jnp.arange(2**20)[:, None, None] + jnp.ones((1, 2**20, 2**20)))().block_until_ready()


def test_the_cache_is_held_once_for_a_prompts_samples_and_is_sharded():
    settings = "model.config.num_hidden_layers=2", "data.seq_len=16384", "mesh.cp=2", "objective.type=grpo"
    sampling = "objective.reward_funcs=absent.py:f", "generation.max_new_tokens=10", "generation.num_generations=6"

    found = plan(CONFIG, *settings, *sampling, "train.gradient_checkpointing=false", quiet=True)

    offline = plan(CONFIG, *settings, "train.gradient_checkpointing=false", quiet=True)
    assert found.traffic_bytes == pytest.approx(offline.traffic_bytes, rel=0.01) and offline.sampling is None
    assert found.sampling["cache"] == (16384 + 6 * 10) // 2 * 2 * 2 * 3 * 4 * 4  # layers, k and v, heads, dim, bytes
