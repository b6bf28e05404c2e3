"""An agent's log, as each provider writes it, is the same conversation."""

import json

import pytest

from jaxcp.data.chat.template import Template
from jaxcp.data.formats import Columns
from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from tests.chats import save_tokenizer

TEMPLATE = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}{{ m.role }}:
{{- m.reasoning_content }}|{{ m.content }}|{{ m.tool_call_id }}
{%- for call in m.tool_calls or [] %}{{ call.id }}{{ call.function | tojson }}{% endfor %}<|eot|>{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
SCHEMA, PORT = {"type": "object", "properties": {"port": {"type": "string"}}}, {"port": "Oban"}
ASKED, THANKS = {"role": "user", "content": "Tide?"}, {"role": "user", "content": "Thanks."}
CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": json.dumps(PORT)}}
RESULT, ANSWER = {"role": "tool", "tool_call_id": "a", "content": "High."}, {"role": "assistant", "content": "High!"}


def openai(**reasoning):
    calling = {"role": "assistant", "content": "Wait.", "tool_calls": [CALL]} | reasoning
    return {
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}],
        "messages": [{"role": "system", "content": "Be brief."}, ASKED, calling, RESULT, THANKS, ANSWER],
    }


def text(words, kind="text"):
    return {"type": kind, "text": words}


BLOCKS = [
    {"type": "thinking", "thinking": "Look.", "signature": "x"},
    {"type": "redacted_thinking", "data": "x"},
    text("Wait."),
    {"type": "tool_use", "id": "a", "name": "tide", "input": PORT},
]
RESULT_BLOCK = {"type": "tool_result", "tool_use_id": "a", "content": [text("High.")]}
ANTHROPIC = {"system": [text("Be brief.")], "tools": [{"name": "tide", "input_schema": SCHEMA}]}
LATER = [{"role": "user", "content": [RESULT_BLOCK, text("Thanks.")]}, ANSWER]
ITEMS = [
    {"type": "message", "role": "user", "content": [text("Tide?", "input_text")]},
    {"type": "reasoning", "id": "r", "summary": [text("Look.", "summary_text")]},
    {"type": "message", "role": "assistant", "content": [text("Wait.", "output_text")]},
    {"type": "function_call", "id": "f", "call_id": "a", "name": "tide", "arguments": json.dumps(PORT)},
    {"type": "function_call_output", "call_id": "a", "output": "High."},
    THANKS,
    {"type": "reasoning", "id": "s", "summary": [], "encrypted_content": "x"},
    {"type": "message", "role": "assistant", "content": [text("High!", "output_text")]},
]
RESPONSES = {"instructions": "Be brief.", "tools": [{"type": "function", "name": "tide", "parameters": SCHEMA}]}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    template = Template(Tokenizer("test", save_tokenizer(tmp_path_factory.mktemp("tokenizer")), TEMPLATE))
    return lambda record: template.mark(Columns().parse(record, 300).content)


@pytest.mark.parametrize(
    "record",
    [
        ANTHROPIC | {"messages": [ASKED, {"role": "assistant", "content": BLOCKS}, *LATER]},
        ANTHROPIC | {"messages": [ASKED, *({"role": "assistant", "content": [BLOCKS[n]]} for n in (0, 2, 3)), *LATER]},
        RESPONSES | {"input": ITEMS},
        RESPONSES | {"input": json.dumps(ITEMS)},
        openai(reasoning_details=[text("Look.", "reasoning.text"), {"type": "reasoning.encrypted", "data": "x"}]),
        openai(thinking_blocks=BLOCKS[:2]),
        openai(additional_kwargs={"reasoning_content": "Look."}),
        openai(thinking=True, thought="Look."),
        openai(content=[{"type": "thinking", "thinking": [text("Look.")]}, text("Wait.")]),
        openai(content=[{"text": "Look.", "thought": True}, {"text": "Wait."}]),
        openai(reasoning="Look.") | {"tools": [{"function_declarations": [{"name": "tide", "parameters": SCHEMA}]}]},
        openai(reasoning="Look.")
        | {"tools": [{"type": "function", "function": {"name": "tide", "inputSchema": SCHEMA}}]},
    ],
    ids=range(12),
)
def test_every_spelling_gives_the_same_text_and_replies(marked, record):
    want = marked(openai(reasoning_content="Look."))
    assert marked(record) == want and all(words in want.text for words in ("Look.|Wait.", "Oban", "properties"))


def test_a_conversation_that_is_an_instructions_input_is_not_trained(marked):
    found = marked({"instruction": "Rate this.", "input": json.dumps([ASKED, ANSWER]), "output": "Rude."})
    assert [found.text[slice(*span)] for span in found.replies] == ["|Rude.|<|eot|>"]


def test_of_a_request_with_its_response_the_response_is_trained(marked):
    found = marked(RESPONSES | {"input": ITEMS[:6], "output": ITEMS[6:]})
    assert found.text == marked(openai(reasoning="Look.")).text
    assert [reply.weight for reply in found.replies.values()] == [0, 1]


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "prompt": "Tide?", "completion": "High!"},
        {"system": "Be brief.", "query": "Tide?", "response": "High!"},
        {"system": "Be brief.", "messages": [ASKED], "response": "High!"},
        {"system_prompt": "Be brief.", "messages": [ASKED], "response": ANSWER},
        {"system": "Be brief.", "prompt": "Tide?", "response": "High!", "text": "High tide"},
        {"system": "Be brief.", "instruction": "Tide?", "output": "High!", "text": "High!"},
        {"instructions": "Be brief.", "input": [ASKED], "output_text": "High!"},
        {"system": "Be brief.", "messages": [ASKED, {"role": "assistant", "content": BLOCKS[1:2]}, ANSWER]},
    ],
)
def test_a_reply_or_a_system_message_in_a_column_of_its_own_is_not_lost(marked, record):
    assert marked(record) == marked({"messages": [{"role": "system", "content": "Be brief."}, ASKED, ANSWER]})
