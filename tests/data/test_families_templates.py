"""Each family's published chat template, as TRL ships it, with a tokenizer that has its special tokens."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
import transformers

from jaxcp.data.completions.formats import CompletionColumns
from jaxcp.data.corpus import Tokenizing
from jaxcp.data.formats import Columns
from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from jaxcp.loop.end_of_turn import trained_stops
from tests.chats import said, save_tokenizer
from tests.support import write_jsonl

CHATML, DEEPSEEK, GLM = ["<|im_end|>"], ["<｜end▁of▁sentence｜>"], ["<|user|>", "<|observation|>"]
# At which the model ends a reply, and a call if that is another.
STOPS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_vl", "nemotron_3_nano"), CHATML),
    **dict.fromkeys(("deepseekv3_v2", "deepseekv3_v6", "deepseek_r1_distill_v2"), DEEPSEEK),
    **dict.fromkeys(("glm4moe", "glm5"), GLM),
    "llama3_1": ["<|eot_id|>"],
    "mistral_medium_3_5": ["</s>"],
    "gptoss": ["<|return|>", "<|call|>"],
}
WITHOUT_CALLS = {"gemma3": ["<end_of_turn>"], "phi3_5": ["<|end|>"], "smollm2": CHATML, "olmo3_instruct": ["</s>"]}
TAGS = re.compile(r"<[|｜][\w▁]+[|｜]>|</?(?:think|tool_call|tool_response|\w+_of_turn)>|\[/?[A-Z_]{4,}\]")

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "", "parameters": {"properties": {}}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
CALLING = [*said("Tide?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
RESULT = {"role": "tool", "content": "06:10", "tool_call_id": CALL["id"]}
THOUGHT = {"role": "assistant", "content": "Soon.", "reasoning_content": "Add.", "thinking": "Add."}
SAMPLED = {
    "gptoss": ["<|channel|>final<|message|>Soon.", "<|channel|>commentary to=functions.tide<|message|>{}"],
    "glm5": ["So.</think>Soon.", "So.</think>Wait.<tool_call>tide</tool_call>"],
}
TALKS = [said("A port?", ""), said("A port?", "Oban.", "A river?", "The Tay."), [*said("When?"), THOUGHT]]


@pytest.mark.parametrize("family", [*STOPS, *WITHOUT_CALLS])
def test_the_tokens_are_the_templates_and_every_reply_ends_where_the_saved_model_stops(family, tmp_path):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("TRL has the templates")
    template = (Path(trl.origin).parent / f"chat_templates/{family}.jinja").read_text()
    reference = transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, template))
    reference.add_tokens(sorted(set(TAGS.findall(template))), special_tokens=True)
    reference.save_pretrained(tmp_path)
    tokenizer, stops = Tokenizer("test", tmp_path), reference.convert_tokens_to_ids((STOPS | WITHOUT_CALLS)[family])
    assert trained_stops(tokenizer, None, False, pytest.fail) == stops

    # transformers leaves out a null content, which this template asks for.
    restored = (
        template.replace("is none", "is undefined").replace("is not none", "is defined")
        if "distill" in family
        else None
    )
    for sampled, stop in zip(SAMPLED.get(family, ()), stops, strict=False):
        group = {"prompt": said("Tide?"), "completions": [sampled], "advantages": 1}
        columns = CompletionColumns(objective="grpo")
        assert Tokenizing(tokenizer, 999).of_records([group], columns, False).tokens()[-1, 1] == stop

    talks = TALKS[family.startswith("mistral") :]  # its template refuses a reply with no text
    for messages in talks + [CALLING, [*CALLING, RESULT, THOUGHT]] * (family in STOPS):
        tools = TOOLS if CALLING[1] in messages else None
        path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages, "tools": tools}])
        ids, labels = Tokenizing(tokenizer, 999).of_files([path], [Columns(flat=True)]).tokens().T.tolist()

        given = [as_deepseek_takes(each, family) for each in messages]
        want = reference.apply_chat_template(given, tools, chat_template=restored, return_dict=False)
        assert ids in (want, [*want, labels[-1]])
        runs = [list(run) for trained, run in itertools.groupby(labels, lambda label: label >= 0) if trained]
        replies = [each for each in messages if each["role"] == "assistant"]
        assert [run[-1] for run in runs] == [stops[-1 if "tool_calls" in each else 0] for each in replies]
        for run, reply in zip(runs, replies, strict=True):
            text = reference.decode(run[:-1])
            assert ("Oban" if "tool_calls" in reply else reply["content"]) in text and "06:10" not in text
            assert set(stops).isdisjoint(run[:-1])


def as_deepseek_takes(message, family):
    if not family.startswith("deepseek") or "tool_calls" not in message:
        return message
    call = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    return message | {"tool_calls": [call], "content": None if "distill" in family else ""}
