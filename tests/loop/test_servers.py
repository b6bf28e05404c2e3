"""Sampling on a server. A gap between its log-probabilities and the step's would show that its weights are stale."""

import time

import pytest

import jaxcp
from jaxcp.loop.servers import server
from jaxcp.objectives.objective import GAP
from tests.completions import save_model_for_trl
from tests.loop import test_tools
from tests.loop.test_policy import config_for, low
from tests.sampling_server import serving
from tests.support import logged


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model_for_trl(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(server, "PAUSES", (0.1, 0.1))


@pytest.mark.parametrize("lora", ["null", "{}"])
@pytest.mark.parametrize(("kind", "route"), [("vllm", "/v1/completions"), ("sglang", "/generate")])
def test_a_server_samples_with_each_steps_weights_even_if_it_restarts(model, kind, route, lora, tmp_path):
    config = config_for(tmp_path, model, max_steps=3, global_batch_size=2)
    with serving(kind, model) as stand_in:
        stand_in.faults[route, 24] = stand_in.restart
        settings = f"generation.server={stand_in.address}", f"model.lora={lora}"
        lines = logged(jaxcp.Trainer(config, *settings, reward_funcs=low).train().output_dir)

    assert len(lines) == 3 and all(line[GAP] < 1e-4 and line["grad_norm"] > 0 for line in lines)
    assert lines[2]["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
    assert len(stand_in.models) == 1 + (lora != "null") and stand_in.calls.count(route) == 32
    assert len(list((tmp_path / "run/.jaxcp-server").iterdir())) == 1


def test_a_server_that_fails_stops_the_run_and_loses_no_step(model, tmp_path):
    config = config_for(tmp_path, model, max_steps=3, global_batch_size=2)
    for overrides, faults, words in (
        ([], {("/collective_rpc", 2): lambda: (500, "No room.")}, "/collective_rpc with 500: No room"),
        ([], {("/reset_prefix_cache", n): lambda: (200, {"success": False}) for n in (1, 2, 3)}, "prefix cache"),
        ([], {("/v1/completions", 1): lambda: (200, {"choices": [{"text": "Hi"}]})}, "no tokens"),
        (["temperature=0.7"], {}, "--logprobs-mode processed_logprobs"),
        (["generation.server_timeout=0.1"], {("/v1/models", 1): lambda: time.sleep(1)}, "did not answer"),
    ):
        with serving("vllm", model) as stand_in, pytest.raises(jaxcp.UserError, match=words):
            stand_in.faults = faults
            jaxcp.Trainer(config, f"generation.server={stand_in.address}", *overrides, reward_funcs=low).train()
        assert (tmp_path / "run/checkpoint-1").exists() and len(logged(tmp_path / "run")) == 1


def test_tools_are_answered_between_a_servers_turns(tmp_path):
    config = test_tools.config_for(tmp_path)
    with serving("sglang", tmp_path / "model") as stand_in:
        given = {"tools": [test_tools.shout], "reward_funcs": lambda completions, **_: list(map(len, completions))}
        (line,) = logged(jaxcp.Trainer(config, f"generation.server={stand_in.address}", **given).train().output_dir)
    assert line[GAP] < 1e-4 and line["tools/call_frequency"] > 0 and stand_in.calls.count("/generate") > 12


def test_a_password_in_the_address_is_refused_and_not_shown(model, tmp_path):
    with pytest.raises(jaxcp.UserError, match="JAXCP_SERVER_API_KEY") as caught:
        jaxcp.Trainer(config_for(tmp_path, model), "generation.server=http://me:secret@127.0.0.1:1")
    assert "secret" not in str(caught.value)
