"""GRPO on the model's own samples."""

import asyncio
import dataclasses
import json
import math
import os
import signal
import sys
from unittest.mock import Mock

import pytest

import jaxcp
from jaxcp.config.load import load_config
from jaxcp.loop.functions import start_call
from jaxcp.objectives.objective import GAP
from tests.completions import save_model_for_trl, trl_trainer
from tests.support import TINY, engine_for, logged, reference_libraries, tiny_config
from tests.test_hosts import pair, statuses

RECORDS = [
    {"prompt": text, "bound": bound} for text, bound in (("Hi", 150), ("What is it?", 80), ("No", 0), ("A", 200))
]
LENGTH = 7


def low(completion_ids, bound, **_):
    return [sum(x < most for x in ids) / len(ids) for ids, most in zip(completion_ids, bound, strict=True)]


async def short(completions, bound, **_):
    await asyncio.sleep(0)
    return [len(text) / 9 if most else None for text, most in zip(completions, bound, strict=True)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model_for_trl(tmp_path_factory.mktemp("model"))


def config_for(folder, model, **train):
    train = {"global_batch_size": 4, "max_steps": 1, "learning_rate": 1e-2, "logging_steps": 1} | train
    config = tiny_config(folder, RECORDS, model=model, **train)
    return config | {"generation": {"max_new_tokens": LENGTH, "num_generations": 4, "stop": list("abcdefghijklmnop")}}


@pytest.mark.parametrize(
    ("settings", "mesh"),
    [
        ({"loss_type": "bnpo", "scale_rewards": "batch", "reward_weights": [1.0, 0.3]}, "mesh.dp=2 mesh.cp=2"),
        ({"loss_type": "dr_grpo", "mask_truncated_completions": True, "temperature": 0.7}, "data.seq_len=20"),
    ],
    ids=["bnpo", "dr_grpo"],
)
def test_a_step_is_trls_on_the_same_samples(model, settings, mesh, tmp_path):
    config, seen = config_for(tmp_path, model) | {"objective": {"type": "grpo"} | settings}, []
    config["model"]["config"], config["generation"]["stop"] = {"eos_token_id": list(range(250, 300))}, []

    def noting(completion_ids, **columns):
        seen.extend(completion_ids)
        return low(completion_ids, **columns)

    (got,) = logged(jaxcp.Trainer(config, *mesh.split(), reward_funcs=[noting, short]).train().output_dir)

    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": LENGTH, "max_steps": 1}
    peer = trl_trainer("grpo", model, tmp_path, RECORDS, [low, short], shuffle_dataset=False, **sizes, **settings)
    peer._generate_single_turn = lambda *_, **__: (seen, None, None)
    peer.eos_token_ids = [*peer.eos_token_ids, *range(250, 300)]
    peer.train()
    want = peer.state.log_history[0]
    assert 0 < got["completions/clipped_ratio"] < 1 and got[GAP] < 1e-4
    for key in ("grad_norm", "reward", "reward_std", "frac_reward_zero_std", "rewards/short/mean", "rewards/short/std"):
        assert got[key] == pytest.approx(want[key], rel=1e-4), key
    assert got["loss"] == pytest.approx(want["loss"], abs=1e-5)


@pytest.mark.parametrize("mode", ["sequence_mask", "token_truncate"])
def test_steps_on_another_samplers_batch_are_trls_even_if_stopped_between_them(model, mode, tmp_path):
    settings = {"num_iterations": 3, "beta": 0.1, "vllm_importance_sampling_mode": mode}
    settings |= {"vllm_importance_sampling_correction": True, "vllm_importance_sampling_clip_max": 1.2}
    config, turns = config_for(tmp_path, model, max_steps=3, learning_rate=2e-3) | settings, []

    def drifting(records, run):
        for line in run.generate(records):
            for ids, own in zip(line["completion_ids"], line["logprobs"], strict=True):
                drifted = [x + 0.3 * math.sin(token) for x, token in zip(own, ids, strict=True)]
                turns.append({"prompt_ids": line["prompt_ids"], "completion_ids": ids, "logprobs": drifted})
        return [[[turn] for turn in turns[at : at + 4]] for at in range(0, 16, 4)]

    class Stop(jaxcp.Callback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 1

    jaxcp.Trainer(config, reward_funcs=low, rollout_func=drifting, callbacks=[Stop()]).train()
    got = logged(jaxcp.Trainer(config, reward_funcs=low, rollout_func=drifting).train().output_dir)

    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_steps": 3, "learning_rate": 2e-3}
    peer = trl_trainer("grpo", model, tmp_path, RECORDS, low, shuffle_dataset=False, **sizes, **settings)
    peer._generate_single_turn = lambda *_, **__: (
        *([x[key] for x in turns] for key in ("completion_ids", "logprobs")),
        None,
    )
    peer.use_vllm, peer.vllm_generation = True, Mock()
    peer.train()
    assert len(turns) == 16 and got[2]["clip_ratio/region_mean"] > 0
    modified = "sampling/frac_modified_importance_sampling_ratio"
    for key in (
        "loss",
        "grad_norm",
        "kl",
        "clip_ratio/region_mean",
        GAP,
        "sampling/importance_sampling_ratio/mean",
        modified,
    ):
        want = [line[key] for line in peer.state.log_history[:3]]
        assert [line[key] for line in got] == pytest.approx(want, rel=2e-4, abs=1e-6), key


def test_a_pasted_batch_size_counts_completions():
    pasted = "objective.type=grpo reward_funcs=a:b train.global_batch_size=null per_device_train_batch_size=4"
    pasted += " gradient_accumulation_steps=3 steps_per_generation=3 generation_batch_size=24 mesh.dp=2"
    assert engine_for(pasted).batch_size == 3
    with pytest.raises(jaxcp.UserError, match="24 completions"):
        engine_for(f"{pasted} num_generations=5")
    with pytest.raises(jaxcp.UserError, match="steps_per_generation"):
        engine_for(f"{pasted} steps_per_generation=6")


def test_all_of_trls_settings_can_be_pasted():
    trl, (_, transformers) = pytest.importorskip("trl"), reference_libraries()
    pasted = trl.GRPOConfig("unused", use_cpu=True, bf16=False, shuffle_dataset=False).to_dict()
    own = pasted.keys() - {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    rest = {"output_dir": "unused", "model": {"config": TINY}, "data": {"seq_len": 9}, "per_device_train_batch_size": 8}

    config = load_config(rest | {key: pasted[key] for key in own if key[0] != "_"}, reward_funcs=[low])

    assert not config.data.shuffle and config.objective.delta is None
    assert not config.objective.vllm_importance_sampling_correction


def test_users_functions_get_their_own_copies_of_the_prompts_that_were_sampled(model, tmp_path):
    record = {"messages": [{"role": "user", "content": "?"}], "prompt": "[3, 1, 2]", "notes": [], "weight": 0}
    config, seen = config_for(tmp_path, model, max_steps=2, global_batch_size=1), []

    def one_at_a_time(records, run):
        records[0]["notes"].append("loop")
        lines = [run.generate(records, 1)[0] for _ in range(4)]
        return [[[{"prompt_ids": x["prompt_ids"], "completion_ids": x["completion_ids"][0]}] for x in lines]]

    def noting(prompts, completions, notes, **_):
        seen.append((prompts[0], len(set(completions)), list(notes[0])))
        notes[0].append("reward")
        return list(map(len, completions))

    given = {"train_dataset": [record], "reward_funcs": noting, "rollout_func": one_at_a_time}
    trainer = jaxcp.Trainer(config, "data.weight_column=weight", **given)
    assert [line["grad_norm"] for line in logged(trainer.train().output_dir)] == [0, 0]
    assert trainer.evaluate([record | {"weight": 1}])["eval_reward"] > 0
    assert seen == [("[3, 1, 2]", 4, [])] * 3


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_exits_only_fails(is_async):
    async def leave():
        sys.exit(0)

    with pytest.raises(RuntimeError, match=r"exit\(0\)"):
        start_call(leave if is_async else lambda: sys.exit(0), {})()


def test_a_run_that_fails_or_is_stopped_continues_with_the_same_samples(model, tmp_path):
    config, faults = config_for(tmp_path, model, max_steps=4, global_batch_size=3), {}
    config["data"]["eval"] = config["data"]["train"]

    def faulty(trainer_state, **columns):
        return faults.get(trainer_state.global_step, lambda x: x)(low(**columns))

    def train(*overrides):
        return jaxcp.Trainer(config, *overrides, reward_funcs=faulty).train()

    unbroken = train(f"output_dir={tmp_path}/unbroken").output_dir
    for step, fault, kind, words in (
        (1, lambda x: [*x[:-1], math.inf], jaxcp.UserError, r"faulty gave inf on .*train.jsonl.*4"),
        (1, lambda x: 1 / 0, jaxcp.UserError, r"faulty raised ZeroDivisionError on .*train.jsonl"),
        (1, lambda x: x[1:], jaxcp.UserError, "one reward for each"),
        (1, lambda x: os.kill(os.getpid(), signal.SIGTERM) or x, SystemExit, None),
    ):
        faults = {step: fault}
        with pytest.raises(kind, match=words):
            train()
        assert (tmp_path / f"run/checkpoint-{step + (kind is SystemExit)}").exists()
    faults = {}
    run = train("mesh.cp=2").output_dir

    for key in ("reward", "grad_norm", "completions/mean_length", "eval_reward"):
        want = [line[key] for line in logged(unbroken, key)]
        assert want and [line[key] for line in logged(run, key)] == pytest.approx(want, rel=1e-4), key


def test_an_agent_loop_is_trained_on_the_tokens_of_each_turn(model, tmp_path):
    made = []

    def two_turns(records, run):
        for first in run.generate(records, num_generations=3):
            firsts = [{"prompt_ids": first["prompt_ids"], "completion_ids": ids} for ids in first["completion_ids"]]
            contexts = [{"prompt_ids": [*first["prompt_ids"], *x["completion_ids"][-1:], 9]} for x in firsts]
            seconds = [
                {"prompt_ids": x["prompt_ids"], "completion_ids": x["completion_ids"][0], "logprobs": x["logprobs"][0]}
                for x in run.generate(contexts, num_generations=1)
            ]
            firsts = [x | {"logprobs": own} for x, own in zip(firsts, first["logprobs"], strict=True)]
            made.append({"rollouts": list(map(list, zip(firsts, seconds, strict=True))), "rewards": [0.0, 1.0, 0.2]})
        return made

    config = config_for(tmp_path, model, global_batch_size=2)
    (got,) = logged(jaxcp.Trainer(config, "data.seq_len=64", rollout_func=two_turns).train().output_dir)

    settings = "objective.type=grpo", f"output_dir={tmp_path}/offline", "data.seq_len=64"
    (want,) = logged(jaxcp.Trainer(config, *settings, train_dataset=made).train().output_dir)
    assert got["grad_norm"] == pytest.approx(want["grad_norm"], rel=1e-4) and got[GAP] < 1e-4


@pytest.mark.parametrize("mesh", ["mesh.cp=2", "mesh.dp=2 data.dispatch=true"])
def test_two_processes_draw_the_samples_of_one(model, mesh, tmp_path):
    (tmp_path / "odd.py").write_text("def odd(completion_ids, **_):\n    return [ids[0] % 2 for ids in completion_ids]")
    config = config_for(tmp_path, model, max_steps=2, global_batch_size=3)
    config["objective"] = {"type": "grpo", "reward_funcs": f"{tmp_path}/odd.py:odd"}
    config["data"]["eval"], config["generation"]["eval_samples"] = config["data"]["train"], 1
    (tmp_path / "run.yaml").write_text(json.dumps(config, default=str))

    with pair(tmp_path / "run.yaml", mesh) as processes:
        assert statuses(processes) == [0, 0], [process.log.read_text() for process in processes]

    alone = jaxcp.train.train(config, f"output_dir={tmp_path}/alone").output_dir
    assert (tmp_path / "run/samples.jsonl").read_text() == (alone / "samples.jsonl").read_text()
    for key in ("reward", "grad_norm", "entropy", "eval_reward"):
        want = [line[key] for line in logged(alone, key)]
        assert want and [line[key] for line in logged(tmp_path / "run", key)] == pytest.approx(want, rel=1e-4), key


def test_a_mistyped_reward_function_is_named_before_anything_is_compiled(model, tmp_path, capsys):
    with pytest.raises(jaxcp.UserError, match=r"math:absent.*can't be loaded"):
        jaxcp.Trainer(config_for(tmp_path, model), reward_funcs="math:absent").train()
    assert "compiling" not in capsys.readouterr().out
