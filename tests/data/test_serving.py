"""Each reply is trained after the prompt that a server would build for it."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import transformers

from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from tests.chats import CHATML, MISTRAL, QWEN, said, save_tokenizer
from tests.completions import rows_of
from tests.data.test_families_templates import CALL, RESULT, TAGS, TOOLS
from tests.trees import X, labels_apart, labels_in

# It forgets what was said more than eight messages ago, which no look at a single turn shows.
FORGETFUL = CHATML.replace("{% else %}{{ m.content }}", "{% else %}{{ m.content if loop.revindex < 10 else 'gone' }}")


def thinking(text, thought, **more):
    return {"role": "assistant", "content": text, "reasoning_content": thought, "thinking": thought} | more


def asks(text):
    return {"role": "user", "content": text}


AGENT = [
    *(asks("Tide?"), thinking("", "Look it up.", tool_calls=[CALL]), RESULT, thinking("At six.", "In the morning.")),
    *(asks("Next?"), thinking("At noon.", "Add six."), asks("Then?"), thinking("Later.", "Again.")),
]


def tokenizers_for(folder, template):
    reference = transformers.AutoTokenizer.from_pretrained(save_tokenizer(folder, template))
    reference.add_tokens(sorted(set(TAGS.findall(template))), special_tokens=True)
    reference.save_pretrained(folder)
    return Tokenizer("test", folder), reference


def published(family):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("TRL has the templates")
    return (Path(trl.origin).parent / f"chat_templates/{family}.jinja").read_text()


def served(reference, messages, stops, first=0, **options):
    """Each reply on its own, by `transformers`."""
    stops, found = reference.convert_tokens_to_ids(stops), []
    for n in (n for n, message in enumerate(messages) if message["role"] == "assistant" and n >= first):
        prompt, whole = (
            reference.apply_chat_template(
                messages[: n + more], add_generation_prompt=not more, return_dict=False, **options
            )
            for more in (0, 1)
        )
        start = max(at for at in range(len(whole)) if whole[:at][-28:] == prompt[-28:])
        reply = whole[start : max(at for at, token in enumerate(whole) if token in stops) + 1]
        found.append({"input_ids": prompt + reply, "labels": [X] * len(prompt) + reply})
    return found


def trained(folder, tokenizer, record, overrides=""):
    rows = rows_of(folder, [record], f"data.seq_len=8192 {overrides}", tokenizer)
    return labels_in(rows.batch(np.arange(len(rows))))


@pytest.mark.parametrize(
    ("family", "stops"),
    [(name, ["<|im_end|>"]) for name in ("qwen3", "qwen3_5_think", "nemotron_3_nano")]
    + [("gptoss", ["<|return|>", "<|call|>"])],
)
def test_reasoning_that_later_turns_lose_is_trained(family, stops, tmp_path):
    tokenizer, reference = tokenizers_for(tmp_path, published(family))
    want = served(reference, AGENT, stops, tools=TOOLS)
    assert trained(tmp_path, tokenizer, {"messages": AGENT, "tools": TOOLS}) == labels_apart(want)


@pytest.mark.parametrize("template", [QWEN, CHATML, FORGETFUL], ids=["rewrites", "keeps", "rewrites from afar"])
def test_a_long_conversation_is_trained_as_served(template, tmp_path):
    tokenizer, reference = tokenizers_for(tmp_path, template)
    messages = said(*(f"<think>{n}</think>{n}" if n % 6 == 1 else str(n) for n in range(25)))
    assert trained(tmp_path, tokenizer, {"messages": messages}) == labels_apart(
        served(reference, messages, ["<|eot|>"])
    )


@pytest.mark.parametrize("template", [MISTRAL, MISTRAL.replace("m is sameas asked[-1]", "loop.last")])
def test_a_system_message_goes_where_the_server_puts_it(template, tmp_path):
    """The second template, like Mistral's, writes it only if the user speaks last."""
    tokenizer, reference = tokenizers_for(tmp_path, template)
    want = []
    for prompt, reply in (
        ("[INST] Be brief. a[/INST]", " b"),
        ("[INST] a[/INST] b</s>[INST] Be brief. c[/INST]", " d"),
    ):
        before, own = (reference.encode(text, add_special_tokens=False) for text in (f"<s>{prompt}", f"{reply}</s>"))
        want.append({"input_ids": before + own, "labels": [X] * len(before) + own})
    assert trained(tmp_path, tokenizer, {"messages": said(*"abcd"), "system": "Be brief."}) == labels_apart(want)


def test_a_template_that_keeps_its_turns_gives_one_document_from_few_renderings(tmp_path, monkeypatch):
    tokenizer, rendered = tokenizers_for(tmp_path, CHATML)[0], []
    render = Tokenizer.render
    monkeypatch.setattr(
        Tokenizer,
        "render",
        lambda self, messages, *more: rendered.append(len(messages)) or render(self, messages, *more),
    )

    roles = ("user", "assistant", "assistant")
    messages = [{"role": roles[n % 3], "content": str(n)} for n in range(999)]
    rows = rows_of(tmp_path, [{"messages": messages}], "data.seq_len=32768", tokenizer)

    assert rows.spans.sequences.tolist() == [0] and sum(rendered) < 40 * 1000  # every prefix would take 500,000


SIDES = [said("Q", "<think>a</think>b", "Sure?", "<think>c</think>d"), said("Q", "<think>e</think>f", "Sure?", "g")]


@pytest.mark.parametrize(
    ("overrides", "record"),
    [
        ("", {"sequences": [{"messages": SIDES[0]}, SIDES[1]]}),
        ("objective.type=dpo", {"chosen": SIDES[0], "rejected": SIDES[1]}),
        ("objective.type=grpo", {"rollouts": SIDES, "rewards": [1, 0]}),
        ("objective.type=grpo", {"prompt": said("Q"), "completions": [side[1:] for side in SIDES], "rewards": [1, 0]}),
        ("objective.type=grpo", {"prompt": said("Q"), "rollouts": SIDES, "rewards": [1, 0]}),
        ("objective.type=custom objective.columns=w", {"sequences": [{"messages": x} for x in SIDES], "w": [1, 2]}),
    ],
)
def test_every_objective_trains_its_conversations_as_served(overrides, record, tmp_path):
    tokenizer, reference = tokenizers_for(tmp_path, QWEN)
    want = [each for side in SIDES for each in served(reference, side, ["<|eot|>"])]
    assert trained(tmp_path, tokenizer, record, overrides) == labels_apart(want)


def test_a_reply_that_is_not_trained_gets_no_sequence(tmp_path):
    tokenizer, reference = tokenizers_for(tmp_path, QWEN)
    record = {"prompt": SIDES[0][:3], "completion": SIDES[0][3:]}
    assert trained(tmp_path, tokenizer, record) == labels_apart(served(reference, SIDES[0], ["<|eot|>"], first=3))


@pytest.mark.parametrize("calls", [1, 2])
def test_an_answer_sees_the_reasoning_of_its_calls_even_if_it_has_none(calls, tmp_path):
    tokenizer, _ = tokenizers_for(tmp_path, published("nemotron_3_nano"))
    plain = [thinking("", "", tool_calls=[CALL]), RESULT]
    turn = [asks("Tide?"), thinking("", "Look it up.", tool_calls=[CALL]), RESULT, *plain * (calls - 1)]
    messages = [*turn, thinking("Zero.", ""), asks("And?"), *plain, thinking("Noon.", ""), *said(*"abcd")]
    found = trained(tmp_path, tokenizer, {"messages": messages, "tools": TOOLS})
    (context,) = (context for context, label in found if tokenizer.decode([label]) == "Z")
    assert "Look it up." in tokenizer.decode(list(context))


def test_completions_whose_prompts_the_template_writes_differently_each_get_their_own(tmp_path):
    tokenizer, reference = tokenizers_for(tmp_path, QWEN)
    prompt = [asks("?"), {"role": "assistant", "content": "<think>why</think>", "tool_calls": [CALL]}, RESULT]
    completions = [said("", "a")[1:], said("", "b", "more", "c")[1:]]
    want = [each for own in completions for each in served(reference, prompt + own, ["<|eot|>"], first=3)]
    record = {"prompt": prompt, "completions": completions, "rewards": [1, 0]}
    assert trained(tmp_path, tokenizer, record, "objective.type=grpo") == labels_apart(want)


def test_a_greeting_that_no_server_could_have_sampled_stays_in_its_conversation(tmp_path):
    tokenizer, _ = tokenizers_for(tmp_path, published("qwen3_5_think"))
    found = trained(tmp_path, tokenizer, {"messages": said("", "Hi", "Q", "A")[1:]})
    assert {"H", "i", "A"} <= {tokenizer.decode([label]) for _, label in found}


@pytest.mark.parametrize("form", [list, json.dumps, lambda messages: {"messages": messages}])
@pytest.mark.parametrize("prompt", [{}, {"prompt": "Q"}])
def test_rollouts_that_begin_alike_train_every_reply_and_one_that_was_cut_off_has_no_end(form, prompt, tmp_path):
    tokenizer, _ = tokenizers_for(tmp_path, CHATML)
    cut = [*said("Q", "a", "R"), {"role": "assistant", "content": "c", "finish_reason": "length"}]
    record = prompt | {"rollouts": [form(said("Q", "a", "R", "b")), form(cut)], "rewards": [1, 0]}
    found = trained(tmp_path, tokenizer, record, "objective.type=grpo")
    assert sorted(tokenizer.decode([label]) for _, label in found.elements()) == ["<|eot|>"] * 3 + list("aabc")
