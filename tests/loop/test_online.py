"""A run that is handed each step's records."""

import json
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxcp
from tests.completions import logprobs_alone, random_groups
from tests.support import (
    TINY,
    assert_same_steps,
    free_port,
    load_reference_model,
    logged,
    save_reference_model,
    tiny_config,
)
from tests.test_hosts import variables

STEPS = [random_groups(seed) for seed in range(4)]


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """The config, and the same steps from a file."""
    folder = tmp_path_factory.mktemp("offline")
    recipe = {"global_batch_size": 3, "max_steps": 4, "learning_rate": 3e-3, "adam_epsilon": 1e-3}
    model = save_reference_model(folder / "model", TINY)
    config = tiny_config(folder, [group for groups in STEPS for group in groups], seq_len=40, model=model, **recipe)
    config["objective"] = {"type": "grpo", "beta": 0.5, "temperature": 0.8}
    config["model"]["lora"] = {"target_modules": "all-linear"}
    config["data"]["packing"] = False
    lines = logged(jaxcp.train.train(config).output_dir)
    del config["data"]["train"]
    return config, lines


def test_it_takes_the_steps_of_a_run_from_a_file_and_continues_after_a_signal(offline, tmp_path):
    config, want = offline
    trainer, compiled = jaxcp.Trainer(config, f"output_dir={tmp_path / 'run'}"), []
    with pytest.raises(SystemExit), trainer.online() as run:
        first = run.step(STEPS[0])
        rewards = [reward for group in STEPS[0] for reward in group["rewards"]]
        assert first["reward"] == want[0]["reward"] == pytest.approx(np.mean(rewards))
        assert run.save_checkpoint() == tmp_path / "run/checkpoint-1"
        for mistake, words in (
            (None, "NoneType"),
            (STEPS[0] * 2, "6 rows"),
            ([STEPS[0][0], {"prompt_ids": [1]}], r"records\[1\]"),
        ):
            with pytest.raises(jaxcp.UserError, match=words):
                run.step(mistake)
        os.kill(os.getpid(), signal.SIGTERM)  # as if while sampling
        run.step(STEPS[1])

    with trainer.online() as run:
        assert (run.global_step, run.finished) == (2, False)
        run.step(STEPS[2])
        jax.monitoring.register_event_duration_secs_listener(listen := lambda name, *_, **__: compiled.append(name))
        unrewarded = [{key: x for key, x in group.items() if key != "rewards"} for group in STEPS[3]]
        logprobs = run.logprobs(unrewarded)
        jax.monitoring.unregister_event_duration_listener(listen)
        run.save_model(tmp_path / "policy")
        (tmp_path / "policy/notes.txt").write_text("mine")
        merged = load_reference_model(run.save_model(tmp_path / "policy", merge=True))
        for taken in (config["model"]["path"], tmp_path):
            with pytest.raises(jaxcp.UserError, match="Give another"):
                run.save_model(taken)
        run.step(STEPS[3])
        assert run.finished

    assert_same_steps(logged(tmp_path / "run"), want)
    assert first["loss"] == pytest.approx(want[0]["loss"]) and not [name for name in compiled if "compile" in name]
    assert run.result.metrics[3]["kl"] == pytest.approx(want[3]["kl"], rel=1e-3) and want[3]["kl"] > 0
    assert (run.result.model_dir / "adapter_model.safetensors").exists()
    assert [path.name for path in (tmp_path / "policy").glob("[an]*")] == ["notes.txt"]
    for group, got in zip(STEPS[3], logprobs, strict=True):
        for ours, theirs, mask in zip(got, logprobs_alone(merged, group, 0.8), group["completion_mask"], strict=True):
            np.testing.assert_allclose(ours, theirs.detach().numpy()[np.array(mask, bool)], atol=2e-5)


def test_every_step_that_loses_a_record_says_so(tmp_path, capsys):
    config = tiny_config(tmp_path, STEPS[0], seq_len=40, global_batch_size=3, max_steps=9)
    short = {"prompt_ids": [1], "completion_ids": [[2], [3]], "rewards": [0, 1], "id": 1}
    records = [short, short | {"prompt_ids": [1] * 70}]

    with jaxcp.Trainer(config, "objective.type=grpo", "data.train=null").online() as run:
        run.step([short] * 17)
        run.step(records)
        run.step(records)
        with pytest.raises(jaxcp.UserError, match=r"data\.seq_len=71 holds them all"):  # over a tenth of all so far
            run.step(records)

    said = " ".join(capsys.readouterr().out.split())
    assert said.count("1 left out") == 2 and said.count("columns that are ignored: id") == 1


PROGRAM = """
import json, sys, jaxcp
config, steps = json.load(open(sys.argv[1]))
with jaxcp.Trainer(config, "mesh.cp=2", "data.dispatch=true").online() as run:
    for records in steps[:2]:
        run.step(records if sys.argv[2] == "0" else [])
    assert len(run.logprobs(records if sys.argv[2] == "0" else [])) == (3 if sys.argv[2] == "0" else 0)
    run.save_model(config["output_dir"] + "-policy")
"""


def test_two_processes_take_the_same_steps_and_leaving_early_saves_the_model(offline, tmp_path):
    config, want = offline
    (tmp_path / "given.json").write_text(json.dumps([config | {"output_dir": tmp_path / "run"}, STEPS], default=str))
    port = free_port()

    def start(rank):
        environment = os.environ | {name: str(value) for name, value in variables("slurm", rank, port).items()}
        return subprocess.Popen([sys.executable, "-c", PROGRAM, tmp_path / "given.json", str(rank)], env=environment)

    processes = [start(0), start(1)]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    assert_same_steps(logged(tmp_path / "run"), want[:2])
    saved = [(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("run/model", "run-policy")]
    assert saved[0] == saved[1]
