"""Sampling, against `transformers` on each whole sequence with no cache."""

import json

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp.engine.drawing import Drawing
from tests.chats import save_tokenizer
from tests.completions import logprobs_alone
from tests.images import chat, load_seeing_model, reference_inputs, save_seeing_model
from tests.support import (
    TINY,
    load_reference_model,
    logged,
    random_documents,
    reference_libraries,
    save_reference_model,
    tiny,
    tiny_config,
)

# Between them, they have every kind of cache.
MESHES = {
    "llama": "mesh.dp=2 mesh.cp=2 mesh.tp=2 mesh.fsdp=true",
    "gpt_oss": "mesh.cp=3 mesh.expert_parallel=true",
    "qwen3_5_text": "mesh.cp=2",
    "nemotron_h": "mesh.tp=2",
    "deepseek_v3": "mesh.cp=2",
    "glm_moe_dsa": "mesh.cp=2 mesh.tp=2",
    "deepseek_v4": "mesh.cp=2",
    "gemma4_text": "mesh.cp=2",
    "qwen4_text": "mesh.cp=2 mesh.tp=2",
}


def config_for(folder, model, seq_len=96, **generation):
    return {"output_dir": folder / "run", "model": {"path": model}, "data": {"seq_len": seq_len}} | {
        "generation": generation
    }


def prompts(*lengths):
    return [{"prompt_ids": each["input_ids"]} for each in random_documents(lengths)]


@pytest.mark.parametrize("family", MESHES)
def test_each_samples_logprobs_are_those_of_transformers(family, tmp_path):
    model, records = save_reference_model(tmp_path / "model", tiny(family, eos_token_id=2)), prompts(41, 1, 6, 85)
    config = config_for(tmp_path, model, max_new_tokens=19, num_generations=2, temperature=0.8, batch_size=3)

    lines = list(jaxcp.Trainer(config, *MESHES[family].split()).generate(records))

    reference = load_reference_model(model)
    for line, record in zip(lines, records, strict=True):
        assert line["prompt_ids"] == record["prompt_ids"]
        for got, want in zip(line["logprobs"], logprobs_alone(reference, line, 0.8), strict=True):
            np.testing.assert_allclose(got, want.detach(), atol=1e-4, rtol=0)
        for ids, reason in zip(line["completion_ids"], line["finish_reasons"], strict=True):
            assert 2 not in ids[:-1] and reason == ("stop" if ids[-1] == 2 else "length")
            assert reason == "stop" or len(ids) == min(19, 96 - len(record["prompt_ids"]))
    if family == "llama":
        alone = jaxcp.Trainer(config, "generation.batch_size=8").generate(records)
        assert [line["completion_ids"] for line in alone] == [line["completion_ids"] for line in lines]


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_the_triton_kernel_decodes_as_transformers_does(family, tmp_path):
    pytest.importorskip("triton")
    model = save_reference_model(tmp_path / "model", tiny(family))
    config = config_for(tmp_path, model, max_new_tokens=4, num_generations=2)

    lines = jaxcp.Trainer(config, "mesh.cp=2", "model.attention=triton").generate(prompts(41, 1))

    reference = load_reference_model(model)
    for line in lines:
        for got, want in zip(line["logprobs"], logprobs_alone(reference, line), strict=True):
            np.testing.assert_allclose(got, want.detach(), atol=1e-4, rtol=0)


def test_greedy_replies_to_images_are_those_of_transformers(tmp_path):
    torch, _ = reference_libraries()
    model, record = save_seeing_model(tmp_path / "model", "qwen3_vl"), chat(tmp_path, (20, 13), (9, 30))
    config = config_for(tmp_path, model, max_new_tokens=5, temperature=0)

    (line,) = jaxcp.Trainer(config, "mesh.cp=2").generate([record | {"messages": record["messages"][:1]}])

    inputs, (said,) = reference_inputs(model, record)[0], line["completion_ids"]
    ids = torch.tensor([line["prompt_ids"] + said])
    kinds = (ids == inputs["input_ids"][inputs["mm_token_type_ids"] > 0][0]).int()
    logits = load_seeing_model(model)(**inputs | {"input_ids": ids, "mm_token_type_ids": kinds}).logits
    best = logits[0, -len(said) - 1 : -1].log_softmax(-1).max(-1)
    assert said == best.indices.tolist() and len(line["images"]) == 2
    np.testing.assert_allclose(line["logprobs"][0], best.values.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("drawing", [Drawing(0.7), Drawing(1.0, top_k=4), Drawing(1.3, top_k=6, top_p=0.7)], ids=str)
def test_draws_follow_the_distribution_of_transformers(drawing):
    torch, transformers = reference_libraries()
    logits, count = np.random.default_rng(0).standard_normal(9, np.float32), 20_000
    scores = torch.tensor(logits[None] / drawing.temperature)
    scores = transformers.TopKLogitsWarper(drawing.top_k or 9)(None, scores)
    want = transformers.TopPLogitsWarper(drawing.top_p)(None, scores)[0].softmax(-1).numpy() * count

    drawn = jax.jit(jax.vmap(drawing.draw, (None, 0)))(logits, np.arange(count, dtype=np.uint32)[:, None])

    assert (abs(np.bincount(drawn.tokens, minlength=9) - want) <= 4 * np.sqrt(want)).all()


def test_a_stop_string_ends_a_completion_and_a_bad_prompt_keeps_the_last_file(tmp_path):
    model = save_tokenizer(save_reference_model(tmp_path / "model", TINY | {"vocab_size": 300}))
    config = config_for(tmp_path, model, max_new_tokens=40, num_generations=8)
    (free,) = jaxcp.Trainer(config).generate(["Hello"])
    stop = next(x for text in free["completions"] for x in text[3:] if x.isascii() and x.isalpha())
    config["generation"]["stop"] = [stop]

    found = jaxcp.Trainer(config).generate(["Hello"])

    (line,) = found
    for whole, text, reason in zip(free["completions"], line["completions"], line["finish_reasons"], strict=True):
        assert (text, reason) == (whole[: whole.index(stop) + 1], "stop") if stop in whole else text == whole
    for record, words in (
        ({"prompt_ids": [5] * 96}, "seq_len"),
        ({"text": "Hello"}, "needs prompt_ids"),
        ({"messages": [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]}, "ends with a reply"),
    ):
        with pytest.raises(jaxcp.UserError, match=words):
            jaxcp.Trainer(config).generate([record])
    assert json.loads(found.path.read_text()) == line


def test_samples_at_each_evaluation_come_from_the_adapters_of_that_step(tmp_path):
    model, documents = save_reference_model(tmp_path / "model", TINY), random_documents([12, 21, 9])
    config = tiny_config(tmp_path, documents, model=model, max_steps=2, eval_steps=1, learning_rate=0.05)
    config["data"]["eval"], config["model"]["lora"] = config["data"]["train"], {"target_modules": "all-linear"}
    config["generation"] = {"eval_samples": 2, "max_new_tokens": 6, "temperature": 0}
    trainer = jaxcp.Trainer(config, "train.eval_strategy=steps")

    run = trainer.train().output_dir

    lines = list(map(json.loads, (run / "samples.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == [1, 1, 2, 2] and len(logged(run, "eval_loss")) == 2
    assert lines[0]["prompt"].split() == list(map(str, documents[0]["input_ids"][:4]))
    (last,) = trainer.generate([{"prompt_ids": documents[0]["input_ids"][:4]}])
    assert lines[2]["completion"].split() == list(map(str, last["completion_ids"][0]))
    (scored,) = trainer.predict(
        [
            {
                "input_ids": last["prompt_ids"] + last["completion_ids"][0],
                "labels": [-100] * 4 + last["completion_ids"][0],
            }
        ]
    )
    assert scored["logprobs"] == pytest.approx(last["logprobs"][0], abs=1e-4)
