"""Which tokens of a conversation are trained. ⟦ and ⟧ enclose them."""

import itertools
import re

import pytest
import transformers

from jaxcp import UserError
from jaxcp.data.corpus import Tokenizing
from jaxcp.data.findings import Kind
from jaxcp.data.fitting import Fitting, Rules
from jaxcp.data.formats import Columns
from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from tests.chats import CHATML, LLAMA, MISTRAL, PLAIN, QWEN, SWITCHED, said, save_tokenizer
from tests.support import write_jsonl

SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
TOOL_USE = [*said("1+1?"), CALL, {"role": "tool", "content": "2", "tool_call_id": "c7"}, said("", "Two.")[1]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def corpus_of(folder, tmp_path):
    def load(template, *rows):
        """Each conversation is one sequence here. See test_serving.py for those that a template rewrites."""
        tokenizer = Tokenizer("test", folder, template)
        return Tokenizing(tokenizer, 300).of_files([write_jsonl(tmp_path / "rows.jsonl", rows)], [Columns(flat=True)])

    return load


@pytest.fixture
def shown(corpus_of, folder):
    def show(template, row):
        runs = itertools.groupby(corpus_of(template, row).tokens().tolist(), lambda token: token[1] != -100)
        texts = ((trained, tokenizer.decode([pair[trained] for pair in run])) for trained, run in runs)
        return "".join(f"⟦{text}⟧" if trained else text for trained, text in texts)

    tokenizer = Tokenizer("test", folder)
    return show


@pytest.mark.parametrize(
    ("template", "messages", "want"),
    [
        (  # one BOS; a reply that repeats a header; the user quoting the end of a turn
            LLAMA,
            said(" hi ", " assistant\n", "a<|eot|>b", ""),
            "<s><|start|>user<|end|>\n\nhi<|eot|><|start|>assistant<|end|>\n\n⟦assistant<|eot|>⟧"
            "<|start|>user<|end|>\n\na<|eot|>b<|eot|><|start|>assistant<|end|>\n\n⟦<|eot|>⟧",
        ),
        (
            LLAMA,
            TOOL_USE,
            "<s><|start|>user<|end|>\n\n1+1?<|eot|><|start|>assistant<|end|>\n\n"
            '⟦{"name": "add", "arguments": {"a": 1}}<|eom|>⟧<|start|>ipython<|end|>\n\n"2"<|eot|>'
            "<|start|>assistant<|end|>\n\n⟦Two.<|eot|>⟧",
        ),
        (
            QWEN,
            said("a", "<think>lost</think> b", "c", "<think>kept</think>d", "<result>e</result>", "f"),
            "<|start|>user\na<|eot|>\n<|start|>assistant\n⟦b<|eot|>⟧\n<|start|>user\nc<|eot|>\n<|start|>assistant\n"
            "⟦<think>\nkept\n</think>d<|eot|>⟧\n<|start|>user\n<result>e</result><|eot|>\n"
            "<|start|>assistant\n⟦<think>\n\n</think>f<|eot|>⟧\n",
        ),
        (
            "{% set thinks = true %}" + QWEN,
            said("a", "<table>", "c", "<think>kept</think>d"),
            "<|start|>user\na<|eot|>\n<|start|>assistant\n⟦<table><|eot|>⟧\n<|start|>user\nc<|eot|>\n"
            "<|start|>assistant\n<think>\n⟦kept\n</think>d<|eot|>⟧\n",
        ),
        (
            MISTRAL,
            [SYSTEM, *said("a", "yes", "b", "no")],
            "<s>[INST] a[/INST]⟦ yes</s>⟧[INST] Be brief. b[/INST]⟦ no</s>⟧",
        ),
        (MISTRAL, TOOL_USE, "<s>[INST] 1+1?[/INST]⟦[CALL]add</s>⟧[RESULT]2 of c7[/RESULT]⟦ Two.</s>⟧"),
        (  # the assistant speaks first, and twice running
            CHATML,
            [*said("", "a")[1:], *said("b", "c"), *said("", "d")[1:], *said("e")],
            "<|start|>assistant\n⟦a<|eot|>⟧\n<|start|>user\nb<|eot|>\n<|start|>assistant\n⟦c<|eot|>⟧\n"
            "<|start|>assistant\n⟦d<|eot|>⟧\n<|start|>user\ne<|eot|>\n",
        ),
        (  # no token ends a reply, so the label after each is EOS
            PLAIN,
            said("a", "yes", "b", "c"),
            "### user: a\n\n### assistant:⟦ yes\n\n</s>⟧## user: b\n\n### assistant:⟦ c\n\n</s>⟧",
        ),
        (  # the system message decides the generation prompt, by a switch that the template removes
            SWITCHED,
            [{"role": "system", "content": "Be brief. /no_think"}, *said("a", "b")],
            "system: Be brief.<|eot|>user: a<|eot|>assistant: <think></think>⟦b<|eot|>⟧",
        ),
        (  # it compares messages, so it takes an equal one for the last
            MISTRAL.replace("is sameas", "=="),
            [SYSTEM, *said("a", "yes", "a", "no")],
            "<s>[INST] Be brief. a[/INST]⟦ yes</s>⟧[INST] Be brief. a[/INST]⟦ no</s>⟧",
        ),
        (  # only a later reply has the whole generation prompt
            "{% set thinks = true %}" + QWEN,
            [*said("", "a")[1:], *said("b", "<think>c</think>d")],
            "<|start|>assistant\n⟦a<|eot|>⟧\n<|start|>user\nb<|eot|>\n<|start|>assistant\n<think>\n⟦c\n</think>d<|eot|>⟧\n",
        ),
        (  # it takes a call's arguments only as text
            MISTRAL.replace(".name +", ".name + m.tool_calls[0].function.arguments +"),
            TOOL_USE,
            '<s>[INST] 1+1?[/INST]⟦[CALL]add{"a": 1}</s>⟧[RESULT]2 of c7[/RESULT]⟦ Two.</s>⟧',
        ),
    ],
    ids=range(12),
)
def test_replies_are_trained_from_the_generation_prompt_through_their_end(shown, template, messages, want):
    assert shown(template, {"messages": messages}) == want


SYSTEM_ON_TOP = """{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{% for m in messages if m.role != 'system' %}<|start|>{{ m.role }}:{{ m.content }}<|eot|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant:{% endif %}"""


def test_a_system_message_that_the_template_moves_to_the_top_bounds_no_reply(shown):
    messages = [*said("a", "b", "c"), SYSTEM, *said("", "d")[1:], SYSTEM, *said("e", "f")]
    assert re.findall("⟦(.*?)⟧", shown(SYSTEM_ON_TOP, {"messages": messages})) == ["b<|eot|>", "d<|eot|>", "f<|eot|>"]


def test_a_template_that_moves_the_users_words_into_a_reply_is_refused(corpus_of):
    template = "{% for m in messages | reverse %}{{ m.content }}<|eot|>{% endfor %}"
    with pytest.raises(UserError, match="hides where the replies are"):
        corpus_of(template, {"messages": said("a", "b", "c", "d")})


def test_a_template_prints_the_date_that_it_is_given(folder, tmp_path):
    path, template = write_jsonl(tmp_path / "rows.jsonl", [{"messages": said("a", "b")}]), "{{ strftime_now('%d %b') }}"
    for date, printed in (("2026-03-01", "01 Mar"), ("2026-03-02", "02 Mar")):
        tokenizer = Tokenizer("test", folder, template + CHATML, date=date)
        ids = Tokenizing(tokenizer, 300).of_files([path]).tokens()[:, 0]
        assert tokenizer.decode(ids.tolist()).startswith(printed)


def test_a_reply_that_has_its_end_of_turn_token_gets_no_second_one(shown):
    assert shown(CHATML, {"messages": said("a", "b<|eot|>\n")}) == shown(CHATML, {"messages": said("a", "b")})


def test_replies_in_a_row_are_told_apart_or_refused(shown):
    template = CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"

    def row(first):
        return {"messages": [*said("a"), {"role": "assistant", "content": first, "loss": False}, said("", "d")[1]]}

    assert re.findall("⟦(.*?)⟧", shown(template, row("b<|eot|>c")), re.DOTALL) == ["d<|eot|>"]
    with pytest.raises(UserError, match="weights differ"):
        shown(template, row("b<|eot|>\n<|start|>assistant\nc"))


@pytest.mark.parametrize(
    "given", [{"parameters": {"a": 1}}, {"args": {"a": 1}}, {"input": '{"a": 1}'}, {"arguments": '"{\\"a\\": 1}"'}]
)
def test_a_calls_arguments_are_trained_under_any_of_their_names(shown, given):
    call = {"role": "assistant", "tool_calls": [{"name": "add"} | given]}
    assert shown(LLAMA, {"messages": [*said("a"), call]}) == shown(LLAMA, {"messages": [*said("a"), CALL]})


def test_calls_written_as_text_count_as_dropped_where_the_template_ignores_them(corpus_of):
    row = {"messages": [*said("a"), {"role": "assistant", "content": "", "function_calls": "add(a=1)"}]}
    assert list(corpus_of(CHATML, row).findings().of(Kind.DROPPED)) == ["tool calls"]


def test_a_tool_call_turn_keeps_its_reasoning_when_it_joins_a_reply(shown):
    template = CHATML.replace("{% generation %}", "{% generation %}{% if m.thinking %}({{ m.thinking }}){% endif %}")
    call = {"role": "tool_call", "content": {"name": "add"}, "reasoning_content": "why"}
    assert shown(template, {"messages": [*said("a", "b"), call]}).endswith("⟦(why)b<|eot|>⟧\n")


def test_a_message_with_images_is_refused_by_name(corpus_of):
    question, reply = said("What is this?", "A cat.")
    corpus_of(CHATML, {"messages": [question | {"images": []}, reply]})
    with pytest.raises(UserError, match=r"data\.ignore_columns=\[images\]"):
        corpus_of(CHATML, {"messages": [question | {"images": ["cat.png"]}, reply]})


def test_the_mask_of_a_long_conversation_is_the_one_that_generation_tags_give(corpus_of, folder):
    messages = said(*(f"{n} é yes " * (n % 7 * 30) for n in range(120)))
    want = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, chat_template=CHATML, return_assistant_tokens_mask=True
    )

    ids, labels = corpus_of(CHATML, {"messages": messages}).tokens().T

    assert ids.tolist() == want["input_ids"] and (labels != -100).tolist() == want["assistant_masks"]


def test_a_completion_is_trained_through_its_eos_even_where_a_token_straddles_its_start(shown):
    assert shown(None, {"prompt": "Say: ", "completion": "yes"}) == "<s>Say:⟦ yes</s>⟧"


def test_what_a_template_drops_is_reported_from_the_cache_too(corpus_of):
    def dropped(template, *rows):
        return corpus_of(template, *rows).findings().of(Kind.DROPPED)

    rows = {"messages": said("a", "b")}, {"messages": TOOL_USE, "tools": [{"name": "add"}]}
    for _ in range(2):
        assert dropped(CHATML, *rows) == dict.fromkeys(("tools", "tool calls", "tool messages"), (1, 0, 2))
    assert not dropped(QWEN, *rows)
    assert list(dropped(QWEN, {"messages": said("a", "<think>4</think>4", "d", "e")})) == ["reasoning"]
    assert list(dropped(MISTRAL, {"messages": [*said("a"), CALL | {"tool_calls": CALL["tool_calls"] * 2}]})) == [
        "tool calls"
    ]


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "b", "thinking": "why"},
        {"content": "b", "reasoning_content": "why"},
        {"content": "b", "reasoning": [{"type": "text", "text": "why"}]},
        {"content": [{"type": "reasoning", "value": "why"}, {"type": "text", "value": "b"}]},
    ],
)
def test_reasoning_goes_where_the_template_reads_it(shown, reply):
    template = CHATML.replace("{% generation %}", "{% generation %}{% if m.thinking %}({{ m.thinking }}){% endif %}")
    row = {"messages": [*said("a"), {"role": "assistant"} | reply]}
    assert shown(template, row).endswith("⟦(why)b<|eot|>⟧\n")
    if isinstance(reply["content"], list):
        assert shown(CHATML, row).endswith("⟦<think>\nwhy\n</think>\n\nb<|eot|>⟧\n")


@pytest.mark.parametrize(
    ("needs", "tools"),
    [
        ("{% for tool in tools %}{% endfor %}", None),
        ("{% for tool in tools %}{{ tool.function.name }}{% endfor %}", [{"name": "add"}]),
        ("{{ tools[0].function.name + ' ' }}", [{"name": "add"}]),
        ("{% for tool in tools or [] %}{{ '// ' + tool.function.description }}{% endfor %}", [{"name": "add"}]),
    ],
    ids=range(4),
)
def test_a_template_gets_the_tools_that_it_needs(shown, needs, tools):
    row = {"messages": TOOL_USE, "tools": tools}
    assert shown(needs + MISTRAL, row).endswith(shown(MISTRAL, row))


@pytest.mark.parametrize("ids", [(None, None), ("call_1", "call_2"), ("abcdefghi", "call_2")])
def test_a_template_that_needs_ids_of_nine_characters_gets_ones_that_match(shown, ids):
    template = """{% for m in messages %}{% for id in (m.tool_calls or []) | map(attribute='id') %}
{% if id | length != 9 %}{{ raise_exception('nine') }}{% endif %}{% endfor %}{% endfor %}""" + MISTRAL.replace(
        "m.tool_calls[0].function.name", "m.tool_calls | map(attribute='id') | join(' ')"
    )
    calls = [{"function": {"name": "add"}} | ({"id": given} if given else {}) for given in ids]
    results = [{"role": "tool", "content": "2", "tool_call_id": given} for given in ids]

    text = shown(template, {"messages": [*said("a"), CALL | {"tool_calls": calls}, *results]})

    first, second, *answered = re.findall(r"\b[A-Za-z0-9]{9}\b", text)
    assert answered == [first, second] and first != second and (first == ids[0]) == (ids[0] == "abcdefghi")


def test_each_replys_tokens_have_its_weight(corpus_of):
    weights = [0, 0.5, 0, 0, 0, 1]
    messages = [m | {"weight": weight} for m, weight in zip(said(*"abcdef"), weights, strict=True)]
    corpus = corpus_of(CHATML, {"text": "g"}, {"messages": messages}, {"text": "h"})

    trained = corpus.tokens()[:, 1] != -100
    assert corpus.weights()[trained].tolist() == [0] * 3 + [0.5, 0.5, 1, 1] + [0] * 3  # 0 stands for 1
    assert corpus.digest() != corpus_of(CHATML, {"text": "g"}, {"messages": said(*"abcdef")}, {"text": "h"}).digest()


def test_a_conversation_is_cut_and_its_kept_part_trained_while_text_is_split(corpus_of):
    corpus = corpus_of(
        MISTRAL, {"messages": said("a", "b" * 20)}, {"messages": said("a" * 20, "b")}, {"text": "c" * 12}
    )

    spans, overlong = Fitting(corpus, Rules(10)).fit()

    assert (spans.length.tolist(), spans.targets.tolist()) == ([10, 10, 10, 4], [5, 0, 9, 3])
    assert (overlong.documents, overlong.cut) == (3, 2)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, r"line 1: .*has none\. Set data\.chat_template"),
        ("{{ raise_exception('Roles must alternate') }}", r"line 1: .*Roles must alternate.*set data\.chat_template"),
        ("{% for m in messages %}{{ m.content[:3] }}{% endfor %}", "hides where the replies are"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_with_the_record(corpus_of, template, words):
    with pytest.raises(UserError, match=words):
        corpus_of(template, {"messages": said("Good morning", "Hello")})
