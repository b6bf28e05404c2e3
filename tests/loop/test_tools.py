"""Conversations in which the model calls tools."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jaxcp
from jaxcp.data.chat.syntax import Syntax
from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from jaxcp.objectives.objective import GAP
from tests.chats import save_tokenizer
from tests.completions import logprobs_alone
from tests.support import load_reference_model, logged, reference_libraries, save_reference_model, tiny, tiny_config

TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}
<|start|>{{ m.role[0] }}{{ m.content }}{% for x in m.tool_calls or [] %}{{ x.function | tojson }}{% endfor %}<|eot|>
{%- endfor %}{% if add_generation_prompt %}<|start|>a{% endif %}"""
# Under this, many of a random model's replies are calls: from a letter to the next one.
_CALL = {"type": "function", "function": {"name": "shout", "arguments": {"text": "{content}"}}}
_CALLS = {"open_pattern": "[b-z]", "close_pattern": "[A-Z]", "repeats": True, "content": "text", "transform": _CALL}
RESPONSES = {"defaults": {"role": "assistant"}, "start_anchor": "<|start|>a"}
RESPONSES["fields"] = {"tool_calls": _CALLS, "content": {"content": "text"}}
RECORDS = [{"prompt": [{"role": "user", "content": text}]} for text in ("Hi", "What is it?")]


async def shout(text: str) -> str:
    """Says it louder.

    Args:
        text: What to say.
    """
    await asyncio.sleep(0)
    return "!" * (12 // (len(text) % 3))


def config_for(folder, family="llama"):
    model = save_reference_model(folder / "model", tiny(family, vocab_size=300))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(260, 300))}))
    config = tiny_config(folder, RECORDS, 128, save_tokenizer(model, TEMPLATE), max_steps=1)
    return config | {"generation": {"max_new_tokens": 90, "num_generations": 6, "response_template": RESPONSES}}


@pytest.mark.parametrize(("family", "mesh"), [("gpt_oss", "mesh.cp=2"), ("qwen3_5_text", "generation.batch_size=3")])
def test_later_turns_go_on_from_the_cache_as_if_all_were_read_again(family, mesh, tmp_path):
    config = config_for(tmp_path, family)

    lines = list(jaxcp.Trainer(config, mesh, tools=[shout]).generate(RECORDS))

    tokenizer, reference = Tokenizer("", tmp_path / "model"), load_reference_model(tmp_path / "model")
    for line in lines:
        assert tokenizer.decode(line["prompt_ids"]).startswith("shout")
        each = zip(line["completion_ids"], line["completion_mask"], line["logprobs"], line["completions"], strict=True)
        for (ids, mask, got, messages), want in zip(each, logprobs_alone(reference, line), strict=True):
            np.testing.assert_allclose(got, want.detach().numpy() * mask, atol=1e-4, rtol=0)
            given = tokenizer.decode([token for token, drawn in zip(ids, mask, strict=True) if not drawn])
            results = (f"<|start|>t{x['content']}<|eot|>" for x in messages if x["role"] == "tool")
            assert given.replace("<|start|>a", "") == "".join(results) and len(ids) <= 90 and mask[-1]
    results = [[x["content"] for x in said if x["role"] == "tool"] for line in lines for said in line["completions"]]
    assert max(map(len, results)) > 1 and any("error" in x for each in results for x in each)


def test_a_step_trains_only_what_was_sampled(tmp_path):
    config, seen = config_for(tmp_path), []

    def turns(completions, **_):
        seen.extend(completions)
        return list(map(len, completions))

    lines = list(jaxcp.Trainer(config, "max_tool_calling_iterations=1", tools=[shout]).generate(RECORDS))
    trainer = jaxcp.Trainer(config, "max_tool_calling_iterations=1", tools=[shout], reward_funcs=turns)
    (got,) = logged(trainer.train().output_dir)

    assert seen == [said for line in lines for said in line["completions"]]
    assert max(sum(x["role"] == "assistant" for x in said) for said in seen) == 2
    records = [line | {"rewards": list(map(len, line["completions"]))} for line in lines]
    offline = jaxcp.Trainer(
        config,
        "objective.type=grpo",
        f"output_dir={tmp_path}/offline",
        "train.global_batch_size=8",
        "data.seq_len=512",
        train_dataset=records,
    )
    (want,) = logged(offline.train().output_dir)
    assert got[GAP] < 1e-4 and got["tools/call_frequency"] > 0 and 0 <= got["tools/failure_frequency"] < 1
    for key in ("grad_norm", "completions/mean_length"):
        assert got[key] == pytest.approx(want[key], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "tokens", "options"),
    [
        ("qwen3_training", "<|im_end|> <|im_start|>", {"enable_thinking": False}),
        ("qwen3_5_think", "<|im_end|> <|im_start|>", {}),
        ("llama3_1", "<|eot_id|> <|start_header_id|> <|end_header_id|>", {}),
        ("gptoss", "<|call|> <|return|> <|message|> <|channel|>", {}),
        ("glm4moe", "<|observation|> <|user|> <|assistant|>", {}),
    ],
)
def test_results_have_the_tokens_that_trl_gives_them(name, tokens, options, tmp_path):
    trl, (_, transformers) = pytest.importorskip("trl"), reference_libraries()
    template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    theirs = transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, template))
    theirs.add_tokens(tokens.split())
    ours = Tokenizer(name, tmp_path, new_tokens=tuple(tokens.split()))
    results = [{"role": "tool", "name": "add", "content": text} for text in ("3", "Four.")]

    got = Syntax(ours).after_results(results, ours.render(RECORDS[0]["prompt"], None, True, options))

    peer = SimpleNamespace(_is_vlm=False, processing_class=theirs, _tokenizer=theirs, chat_template=None)
    vars(peer).update(chat_template_kwargs=options, eos_token_ids=theirs.convert_tokens_to_ids(tokens.split()[:1]))
    assert ours.locate([got], follow=True)[0][0].tolist() == trl.GRPOTrainer._get_tool_suffix_ids(peer, results)


def test_tools_that_cannot_work_are_refused_before_anything_is_compiled(tmp_path):
    config = config_for(tmp_path)
    for overrides, tool, words in (
        ([], lambda x: x, "type hints"),
        (["generation.response_template=null"], shout, "no response template"),
        (["generation.response_template={fields: 3}"], shout, "can't be used"),
        (["data.chat_template='{{ messages[0].content }}'"], shout, "no place for tool calls"),
    ):
        with pytest.raises(jaxcp.UserError, match=words):
            jaxcp.Trainer(config, *overrides, tools=[tool]).generate(RECORDS)
