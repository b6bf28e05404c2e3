"""A tree trains as its sequences do one by one: in each kind of layer, on any mesh, and with either kind of kernel."""

import jax
import numpy as np
import pytest
from PIL import Image

from jaxcp import Trainer
from jaxcp.config.load import load_config
from jaxcp.data.images.rows import ImageRows
from jaxcp.hf.source import open_source
from jaxcp.hf.weights.reading import Pretrained
from jaxcp.inspect import inspect
from jaxcp.loop.reporting.console import Console
from jaxcp.loop.run import reader_for
from jaxcp.models.weights import gathered_tensors
from jaxcp.predict import predict
from jaxcp.train import train
from tests.completions import rows_of
from tests.images import chat, load_seeing_model, reference_logprobs, save_seeing_model
from tests.support import (
    engine_for,
    load_reference_model,
    logged,
    reference_loss,
    relative_error,
    save_reference_model,
    tiny,
    tiny_config,
    write_jsonl,
)
from tests.trees import X, random_sequences

KINDS = {
    "dense": tiny("llama"),
    "windows and sinks": tiny("gpt_oss"),
    "latent": tiny("deepseek_v3"),
    "sparse": tiny("deepseek_v32"),
    "delta rule": tiny("qwen3_5_text"),
    "mamba": tiny("nemotron_h", hybrid_override_pattern="M*M"),
}
STYLES = ["ring", "ulysses", "allgather", "hybrid mesh.ulysses=2"]


def random_mesh(seed):
    random, style = np.random.default_rng(seed), STYLES[seed % 4]
    cp = 4 if "hybrid" in style else int(random.integers(2, 5))
    other = random.choice(["mesh.dp=2 mesh.fsdp=true", "mesh.tp=2", ""])
    return f"mesh.cp={cp} mesh.cp_style={style} {other} train.gradient_checkpointing={random.random() < 0.5}"


def loss_and_gradients(folder, records, overrides, seq_len):
    rows = rows_of(folder, records, f"data.seq_len={seq_len} data.packing=true")
    engine = engine_for(overrides, model={"path": folder / "model"}, seq_len=seq_len, rows=len(rows) + len(rows) % 2)
    engine.make_room(rows.tree_shape)
    engine.start(
        Pretrained(str(folder / "model"), engine.abstract_model, engine.source.family).load(engine.abstract_model)
    )
    numbers = np.arange(engine.batch_size)[None]
    batch = rows.batch(np.where(numbers < len(rows), numbers, -1), engine.trees)
    gradients, result = engine.forward_backward(jax.device_put(batch, engine.train_batch.input_ids.sharding))
    return result, dict(gathered_tensors(gradients))


@pytest.mark.parametrize(
    ("seed", "kind", "kernels"),
    [
        *((seed, kind, "xla") for seed, kind in enumerate(KINDS)),
        *((seed, kind, "triton") for seed, kind in enumerate(("sparse", "delta rule", "mamba"), 7)),
    ],
)
def test_random_trees_on_a_random_mesh_give_the_numbers_of_their_sequences_one_by_one(seed, kind, kernels, tmp_path):
    if kernels == "triton":
        pytest.importorskip("triton")
    reference = load_reference_model(save_reference_model(tmp_path / "model", KINDS[kind]))
    sizes = [(7, 70), (9, 3), (4, 12)] if kernels == "xla" else [(6, 14)]
    trees = [random_sequences(100 * seed + n, *size) for n, size in enumerate(sizes)]
    mesh = random_mesh(seed) if kernels == "xla" else "mesh.cp=2 model.attention=triton model.layer_kernels=triton"
    records = [{"sequences": tree} for tree in trees]

    result, gradients = loss_and_gradients(tmp_path, records, mesh, 251 if kernels == "xla" else 61)

    (loss := reference_loss(reference, [each for tree in trees for each in tree])).backward()
    wanted = {name: x.grad.numpy() for name, x in reference.named_parameters() if x.grad is not None}
    assert result.loss == pytest.approx(loss.item(), rel=2e-5)
    assert result.grad_norm == pytest.approx(np.sqrt(sum((x**2).sum() for x in wanted.values())), rel=2e-4)
    compared = [
        name for name in wanted if name in gradients and ".experts." not in name
    ]  # those are laid out otherwise
    assert len(compared) > 8 and max(relative_error(gradients[name], wanted[name]) for name in compared) < 1e-3


def test_evaluation_and_predict_score_each_sequence_in_the_records_order(tmp_path, capsys):
    trees = [random_sequences(seed, 9) for seed in (1, 2)]
    apart = write_jsonl(tmp_path / "apart.jsonl", [each for tree in trees for each in tree])
    config = tiny_config(tmp_path, [{"sequences": tree} for tree in trees], seq_len=36)

    got = predict(config, f"data.eval={config['data']['train']}", "mesh.cp=2")
    said, lines = capsys.readouterr().out, list(got)
    want = predict(config, f"data.eval={apart}", "mesh.cp=2")

    assert [(line["line"], line["sequence"]) for line in lines] == [(1 + n // 9, n % 9) for n in range(18)]
    for line, alone in zip(lines, want, strict=True):
        assert line["logprobs"] == pytest.approx(alone["logprobs"], abs=1e-5) and line["loss"] == pytest.approx(
            alone["loss"], 1e-5
        )
    for key in ("eval_loss", "eval_accuracy"):
        assert got.metrics[key] == pytest.approx(want.metrics[key], rel=1e-5)
    assert "parted over rows" in said and "sharing saves" in said


def test_a_parted_rollout_counts_once_where_the_loss_averages_over_rollouts(tmp_path):
    random = np.random.default_rng(0)
    turns = [{"prompt_ids": [1, 2, n], "completion_ids": random.integers(97, size=4 + n).tolist()} for n in range(5)]
    config = tiny_config(
        tmp_path, [{"rollouts": [turns[:3], turns[3:]], "rewards": [1, 0]}], global_batch_size=5, max_steps=1
    )
    steps = []
    for seq_len in (64, 12):
        train(
            config,
            "objective.type=grpo",
            "objective.loss_type=grpo",
            f"data.seq_len={seq_len}",
            f"output_dir={tmp_path}/{seq_len}",
        )
        steps += logged(tmp_path / str(seq_len))
    assert steps[1]["grad_norm"] == pytest.approx(steps[0]["grad_norm"], rel=1e-5)
    assert steps[1]["num_input_tokens_seen"] > steps[0]["num_input_tokens_seen"]


def test_an_online_run_makes_room_for_trees_when_they_come(tmp_path):
    sequences, config = (
        random_sequences(3, 4),
        tiny_config(tmp_path, seq_len=64, global_batch_size=4, max_steps=3, learning_rate=0),
    )
    del config["data"]["train"]
    with Trainer(config).online() as run:
        apart, shared, again = (run.step(records) for records in (sequences, [{"sequences": sequences}], sequences))
        (scored,), alone = run.logprobs([{"sequences": sequences}]), run.logprobs(sequences)
    for key in ("loss", "grad_norm"):
        assert [shared[key], again[key]] == pytest.approx([apart[key]] * 2, rel=1e-5)
    np.testing.assert_allclose(np.concatenate(scored), np.concatenate([each for (each,) in alone]), atol=1e-5)


def test_inspect_shows_the_forks_and_the_labels(tmp_path, capsys):
    tails = [[3, 4, 5], [3, 4, 6, 7], [8]]
    sequences = [{"input_ids": [1, 2, *tail], "labels": [X] * (1 + len(tail)) + tail[-1:]} for tail in tails]
    inspect(tiny_config(tmp_path, [{"sequences": sequences}]))
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "shared: 1 2",
        "sequence 0: 3 4⟦5⟧",
        "sequence 1, forks from sequence 0 after 4 tokens: 6⟦7⟧",
        "sequence 2: ⟦8⟧",
    ]


def test_an_image_that_sequences_share_is_in_the_row_once_and_another_makes_a_fork(tmp_path):
    """Under M-RoPE a branch's positions also depend on the images before its fork, and on no others."""
    model, first = save_seeing_model(tmp_path / "model", "qwen3_vl"), chat(tmp_path, (20, 13), (9, 30))
    Image.open(first["images"][1]).rotate(180).save(turned := tmp_path / "turned.png")
    answered = [first["messages"][0], {"role": "assistant", "content": [{"type": "text", "text": "Else."}]}]
    sequences = [first, first | {"images": [first["images"][0], str(turned)]}, first | {"messages": answered}]
    config = tiny_config(tmp_path, [{"sequences": sequences}], 192, model)

    lines = list(predict(config, f"data.eval={config['data']['train']}", "mesh.cp=2"))

    reference = load_seeing_model(model)
    for line, sequence in zip(lines, sequences, strict=True):
        np.testing.assert_allclose(line["logprobs"], reference_logprobs(reference, model, sequence).detach(), atol=2e-5)
    config = load_config(config)
    reader, _, processor = reader_for(config, open_source(config.model), Console())
    assert len(ImageRows(reader.read(["train"])["train"], processor).placed(0)[0]) == 3
