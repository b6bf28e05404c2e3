import json

import pytest

from jaxcp import UserError
from jaxcp.data.chat.conversations import Chat
from jaxcp.data.findings import Kind
from jaxcp.data.formats import Columns, Completion

IDS = [5, 6, 7, 8]
X = -100


def parse_record(record, vocab=10, **columns):
    return Columns(**columns).parse(record, vocab)[0]


@pytest.mark.parametrize(
    ("record", "documents"),
    [
        ({"input_ids": IDS, "text": "ignored", "labels": None, "id": 1}, [(IDS, IDS)]),
        ({"Input_IDs": [5.0, 6.0], "LABELS": [X, 9]}, [([5, 6], [X, 9])]),
        ({"input_ids": [-1, 6, 7, 0], "attention_mask": [False, True, True, False]}, [([6, 7], [6, 7])]),
        ({"input_ids": IDS, "completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 0, 1]}, [(IDS, [X, 6, X, 8])]),
        ({"input_ids": IDS, "position_ids": [0, 0, 1, 0]}, [([5], [5]), ([6, 7], [6, 7]), ([8], [8])]),
        ({"input_ids": IDS, "seq_lengths": [3, 1]}, [([5, 6, 7], [5, 6, 7]), ([8], [8])]),
        ({"input_ids": IDS, "seq_lengths": [1, 1], "attention_mask": [0, 0, 1, 1]}, [([7], [7]), ([8], [8])]),
        ({"input_ids": IDS, "position_ids": [1, 1, 0, 1], "attention_mask": [0, 0, 1, 1]}, [([7, 8], [7, 8])]),
        ({"input_ids": IDS, "loss_mask": [0, 0, 1, 1]}, [(IDS, [X, X, 7, 8])]),
        ({"input_ids": []}, [([], [])]),
    ],
)
def test_tokenized_records_keep_their_meaning(record, documents):
    assert [(d.ids.tolist(), d.labels.tolist()) for d in parse_record(record, vocab=10)] == documents


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ([1, 2], "must be an object"),
        ({"sentence": "a"}, "sentence.*input_ids or text"),
        ({"text": None}, r"text \(null\)"),
        ({"text": "a", "Text": "b"}, "twice"),
        ({"text": ["a"]}, "must be a string"),
        ({"text": "caf\udce9"}, "UTF-8"),
        ({"input_ids": "5 6"}, "list of integers"),
        ({"input_ids": [[5, 6]]}, "flat list"),
        ({"input_ids": [5, 6.5]}, "6.5"),
        ({"input_ids": [5, True]}, "True"),
        ({"input_ids": [5, 10**30]}, "too large"),
        ({"input_ids": [5, 10]}, "token 10"),
        ({"input_ids": [5, 6], "labels": [5, -1]}, "labels has the token -1"),
        ({"input_ids": [5, 6], "labels": [5]}, "labels has 1 values"),
        ({"input_ids": [5, 6], "attention_mask": [1, 2]}, "attention_mask has the value 2"),
        ({"input_ids": [5, 6], "position_ids": [0, 9]}, "jump from 0 to 9"),
        ({"input_ids": [5, 6], "seq_lengths": [3]}, "seq_lengths"),
        ({"messages": []}, "messages is empty"),
        ({"messages": "[{'role': 'user'}]"}, "must be a list"),
        ({"messages": [{"role": "bot", "content": "a"}]}, r"messages\[0\] has the role 'bot'"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "video"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": None}]}]}, "whose text is missing"),
        ({"conversations": [{"from": "function_call", "value": "f()"}]}, "JSON with a name"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "pairs"),
        ({"prompt": "[{'role': 'user', 'content': 'a'}]", "completion": "b"}, "as Python prints them"),
        ({"prompt": "a"}, "prompt and completion"),
    ],
)
def test_a_bad_record_says_what_is_wrong(record, words):
    with pytest.raises(UserError, match=words):
        parse_record(record, vocab=10)


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]


TALK = said(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c\nd"), ("assistant", "42"))
PARTS = [{"type": "text", "text": "c\n"}, {"type": "text", "text": "d"}]


@pytest.mark.parametrize(
    "record",
    [
        {"Messages": json.dumps(TALK), "prompt": "ignored", "tools": ""},
        {"system": "s", "messages": [*TALK[1:3], {"Role": "User", "content": PARTS, "name": None}, TALK[4]]},
        {
            "system": "s",
            "conversations": [
                {"from": f, "value": m["content"]} for f, m in zip(["human", "gpt"] * 2, TALK[1:], strict=True)
            ],
        },
        {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in TALK]},
        {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 42},
    ],
)
def test_each_spelling_of_a_conversation_gives_the_same_messages(record):
    assert parse_record(record) == Chat(TALK, [False, False, True, False, True])


def test_sharegpts_calls_and_openais_become_the_same():
    call, tool = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "parameters": {}}
    turns = [("human", "a"), ("function_call", json.dumps(call)), ("observation", "r")]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([tool])}
    calls = [{"type": "function", "function": call | {"arguments": '{"x": 1}'}}]
    messages = [*said(("user", "a")), {"role": "assistant", "content": None, "tool_calls": calls}, *said(("tool", "r"))]

    chat = parse_record({"messages": messages, "tools": [{"type": "function", "function": tool}]})

    by_role = said(("user", "a"), ("tool_call", json.dumps(call)), ("tool_response", "r"))
    by_part = said(("user", "a"), ("assistant", [{"type": "tool_call", "value": json.dumps(call)}]), ("tool", "r"))
    assert chat == parse_record(sharegpt)
    assert chat == parse_record({"messages": by_role, "functions": [tool]})
    assert chat == parse_record({"messages": by_part, "functions": [tool], "tools": [tool]})
    assert chat.messages[1] == {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": call}],
    }


def test_only_the_completion_is_trained_and_no_reply_of_weight_0():
    assert parse_record({"prompt": "a", "completion": '["b"]'}) == Completion('a["b"]', 1)
    assert parse_record({"prompt": TALK[:4], "completion": TALK[4:]}).weights == [False] * 4 + [True]
    assert parse_record({"messages": [TALK[1], TALK[2] | {"weight": 0}]}).weights == [False, False]


def test_a_conversation_is_trained_and_not_the_text_beside_it_unless_that_is_named():
    record = {"text": "t", "messages": TALK, "Body": "b"}
    content, findings, *_ = Columns().parse(record, 10)
    assert content.messages == TALK and findings == ((Kind.IGNORED_COLUMN, "text"), (Kind.IGNORED_COLUMN, "Body"))
    assert parse_record(record, format="text") == "t" and parse_record(record, text="body") == "b"
    assert parse_record({"text": "t", "prompt": "", "completion": ""}) == "t"
    assert parse_record({"instruction": "Q", "output": "A", "text": "### Q ### A"}) == "### Q ### A"
    assert parse_record({"instruction": "Q", "output": "A", "text": "On Q"}).weights == [0, 1]


@pytest.mark.parametrize(
    ("column", "value", "beside"),
    [
        ("objects", {"ref": ["buoy"], "bbox": [[1, 2, 3, 4]]}, {"messages": TALK}),
        ("boxes", [[1, 2, 3, 4]], {"prompt": "Where?", "completion": "<bbox>"}),
        ("rejected_images", ["b.png"], {"messages": TALK}),
        ("second_image", "b.png", {"messages": TALK}),
        ("video_path", "a.mp4", {"messages": TALK, "images": []}),
        ("history", [["a", "b"]], {"messages": TALK}),
        ("image_2", "b.png", {"messages": TALK}),
        ("image_path", "a.png", {"messages": TALK}),
        ("documents", [{"title": "Tides", "text": "High."}], {"messages": TALK}),
        ("shift_labels", [6, 7, X, X], {"input_ids": IDS}),
        ("cu_seqlens", [0, 2, 4], {"input_ids": IDS}),
        ("segment_ids", [1, 1, 2, 2], {"input_ids": IDS}),
    ],
)
def test_a_column_that_changes_what_a_record_means_is_refused_by_name(column, value, beside):
    with pytest.raises(UserError, match=rf"data\.ignore_columns=\[{column}\]"):
        parse_record(beside | {column: value})
    assert parse_record(beside | {column: value}, ignored=(column,))
    assert parse_record({"text": "A page.", column: value}) == "A page."


def test_turns_of_the_role_tool_call_join_the_reply_before_them():
    calls = [("tool_call", json.dumps({"name": name, "arguments": {}})) for name in "fg"]
    chat = parse_record({"messages": said(("user", "a"), ("assistant", "Let me see."), *calls)})
    assert chat.weights == [0, 1] and chat.messages[1]["content"] == "Let me see."
    assert [call["function"]["name"] for call in chat.messages[1]["tool_calls"]] == ["f", "g"]


@pytest.mark.parametrize(
    ("flags", "weight"),
    [
        *(({key: off}, 0) for key in ("loss", "Train", "training", "trainable") for off in (False, "False", 0)),
        *(({key: off}, 0) for key in ("weight", "loss_weight") for off in (0, 0.0, "0")),
        ({"masked": True}, 0),
        ({"loss": True, "weight": None}, 1),
        ({"loss": True, "weight": "0.5"}, 0.5),
        ({"loss": False, "weight": 2}, 0),
    ],
)
def test_a_replys_flags_give_its_weight(flags, weight):
    record = {"messages": [TALK[1] | {"weight": 1, "train": False}, TALK[2] | flags]}
    assert parse_record(record).weights == [0, weight]
    assert parse_record(record, ignored=tuple(map(str.lower, flags))).weights == [0, 1]


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": TALK[:4], "chosen": TALK[4], "rejected": TALK[2]}, "chosen"),
        ({"messages": TALK, "chosen": "another"}, "chosen"),
        ({"instruction": "a", "output": "b", "Chosen": json.dumps(TALK)}, "chosen"),
        ({"input_ids": IDS, "chosen_ids": IDS}, "chosen_ids"),
        ({"input_ids": IDS, "advantages": 0.0}, "advantages"),
        ({"text": "a", "rewards": [1, 0]}, "rewards"),
        ({"text": "a", "images": ["a.png"]}, "images"),
        ({"messages": TALK, "image": "a.png"}, "image"),
        ({"input_ids": IDS, "loss_weights": [1, 1, 0, 1]}, "loss_weights"),
        ({"messages": [TALK[1] | {"train": True}, TALK[2]]}, "train"),
        ({"messages": [TALK[1], TALK[2] | {"train_detail": [{"begin_offset": 0}]}]}, "train_detail"),
        ({"messages": [TALK[1], TALK[2] | {"content": [PARTS[0] | {"loss": False}]}]}, "loss"),
        ({"messages": [TALK[1], TALK[2] | {"loss": 0.37}]}, "loss"),
        ({"messages": [TALK[1], TALK[2] | {"weight": "heavy"}]}, "weight"),
        ({"messages": [TALK[1], TALK[2] | {"mask": True}]}, "mask"),
        ({"messages": [TALK[1], TALK[2] | {"label": False}]}, "label"),
        ({"messages": TALK, "weight": 0}, "weight"),
        ({"messages": TALK, "loss_mask": [0, 0, 1, 0, 0]}, "loss_mask"),
        ({"messages": TALK, "system": "Another."}, "system"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name_until_the_key_lets_it_through(record, name):
    with pytest.raises(UserError, match=rf"data.ignore_columns=\[{name}\]"):
        parse_record(record)
    assert parse_record(record, ignored=(name,))


def test_a_chosen_reply_that_is_trained_and_empty_images_pass_and_are_listed():
    record = {"messages": TALK, "chosen": TALK, "rejected": TALK[:3], "images": [], "label": 0}
    ignored = [(Kind.IGNORED_COLUMN, name) for name in list(record)[1:]]
    assert list(Columns().parse(record, 10).findings) == ignored
    assert parse_record({"chosen": "a", "rejected": "b"}, text="chosen") == "a"
    with pytest.raises(UserError, match="preference tuning"):
        parse_record({"prompt": "a", "chosen": "b", "rejected": "c"})


@pytest.mark.parametrize("verdict", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": False}, {"train": False}])
def test_a_record_marked_as_a_bad_example_is_left_out(verdict):
    assert parse_record({"messages": TALK} | verdict) is None
    assert parse_record({"messages": TALK} | verdict, ignored=("label", "kto_tag", "train")).messages == TALK


def test_tools_may_stand_in_the_first_message():
    tools = [{"name": "add", "parameters": {}}]
    chat = parse_record({"messages": [TALK[0] | {"tools": json.dumps(tools)}, *TALK[1:]]})
    assert chat.tools == [{"type": "function", "function": tools[0]}]
