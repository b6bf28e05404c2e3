import json
import re
from functools import partial

import numpy as np
import pytest

from jaxcp import Trainer, UserError
from jaxcp.config.load import load_config
from jaxcp.data.splits import SplitReader
from jaxcp.inspect import main
from jaxcp.loop.reporting.console import Console
from tests.chats import CHATML, MISTRAL, QWEN, said, save_tokenizer
from tests.support import TINY, tiny_config, write_jsonl


def read(tmp_path, documents=(), names=("train", "eval"), **data):
    config = load_config(tiny_config(tmp_path, documents), data=data)
    return SplitReader(config, None, 97, Console()).read(names)


def first_ids(rows):
    return rows.corpus.tokens()[rows.spans.start, 0].tolist()


def test_held_out_rows_are_whole_and_not_trained_on(tmp_path):
    documents = [{"input_ids": [n] * 40} for n in range(20)]  # each is split in two

    rows = read(tmp_path, documents, eval_fraction=0.25)

    train, held_out = set(first_ids(rows["train"])), set(first_ids(rows["eval"]))
    assert (len(train), len(held_out), len(train | held_out), rows["eval"].tokens) == (15, 5, 20, 200)
    assert first_ids(read(tmp_path, documents, ("eval",), eval_fraction=0.25)["eval"]) == first_ids(rows["eval"])


def test_weights_are_shares_of_the_tokens_all_through_the_epoch(tmp_path):
    long = write_jsonl(tmp_path / "long.jsonl", [{"input_ids": [n] * 30} for n in range(40)])
    short = write_jsonl(tmp_path / "short.jsonl", [{"input_ids": [n] * 4} for n in range(50, 90)])

    rows = read(tmp_path, train=[{"path": str(long), "weight": 3}, {"path": str(short), "weight": 1}])["train"]

    ids, lengths = np.array(first_ids(rows)), rows.spans.length
    assert np.bincount(ids)[:40].tolist() == [1] * 40 and set(np.bincount(ids)[50:]) == {2, 3}
    for part in np.array_split(np.arange(len(ids)), 2):
        assert lengths[part][ids[part] < 50].sum() / lengths[part].sum() == pytest.approx(0.75, abs=0.02)
    with pytest.raises(UserError, match="would repeat source 2"):
        read(tmp_path, train=[{"path": str(long), "weight": 1e-9}, {"path": str(short), "weight": 1}])


def test_inspect_marks_the_trained_tokens_and_keeps_text_from_steering_the_terminal(tmp_path, capsys):
    rows = [{"messages": said("[red]\x1b[2J", "yes")}, {"messages": said("a" * 70, "b")}]
    (tmp_path / "chat.jinja").write_text(MISTRAL)
    config = tiny_config(tmp_path, rows)
    config["model"] = {"config": TINY | {"vocab_size": 300}, "tokenizer": save_tokenizer(tmp_path / "tokenizer")}
    config["data"] |= {"chat_template": tmp_path / "chat.jinja", "packing": False}
    (tmp_path / "run.yaml").write_text(json.dumps(config, default=str))

    assert main([str(tmp_path / "run.yaml")]) == 0

    shown = capsys.readouterr().out
    for words in (
        r"[red]\x1b[2J[/INST]⟦ yes</s>⟧",
        "1 cut",
        "1 document in 1 row",
        "1 document left out",
        "line 2 has 77 tokens",
        "█",
    ):
        assert words in shown
    assert not (tmp_path / "run").exists()


def test_inspect_shows_a_whole_record_on_request(tmp_path, capsys):
    ids = np.random.default_rng(0).integers(97, size=900).tolist()
    config = tiny_config(tmp_path, [{"input_ids": [1, 2]}, {"input_ids": ids}, {"input_ids": [3, 4]}])

    (tmp_path / "run.yaml").write_text(json.dumps(config, default=str))

    assert main([str(tmp_path / "run.yaml"), "data.seq_len=800", "data.overlong=cut", "--whole", "--line=2"]) == 0

    shown = capsys.readouterr().out.partition("line 2: ")[2].partition("\n")[2]
    assert list(map(int, re.findall(r"\d+", shown))) == [*ids, 799] and "keeps 799 labels" in shown


def test_a_weight_column_reaches_the_labels_through_padding_packing_and_splitting(tmp_path):
    documents = [
        {"input_ids": [1, 2, 3], "W": "2"},
        {"input_ids": [4, 5], "W": 1},
        {"input_ids": [0, 6, 7, 8, 9, 1], "attention_mask": [0, 1, 1, 1, 1, 1], "W": [9, 9, 0.5, 0, 9, -1]},
    ]
    rows = read(tmp_path, documents, weight_column="w", seq_len=3, packing=False)["train"]

    batch = rows.batch(np.arange(4))

    assert batch.loss_weights.tolist() == [[2, 2, 0], [1, 0, 0], [0.5, 0, 0], [-1, 0, 0]]
    assert rows.labels == 5 == np.count_nonzero(batch.targets != -100)
    for weight, words in ((None, "no 'w'"), ([1], "1 values.*2 tokens"), ("nan", "finite")):
        with pytest.raises(UserError, match=f"line 1.*{words}"):
            read(tmp_path, [{"input_ids": [4, 5], "w": weight}], weight_column="w")


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(rows, **data):
        config = tiny_config(tmp_path, rows, seq_len=64)
        config["model"] = {"config": TINY | {"vocab_size": 300}, "tokenizer": save_tokenizer(tmp_path / "tokenizer")}
        config["data"] |= {"chat_template": QWEN} | data
        Trainer(config).inspect()
        return "".join(capsys.readouterr())

    return run


def test_bad_records_are_skipped_on_request_but_mistakes_of_the_config_are_not(inspect):
    good, skipping = {"messages": said("a", "b"), "Source": "web"}, partial(inspect, bad_rows="skip")
    rows = [good, *[{"messages": "none"}] * 6, good | {"label": False}, good]

    for shown in (skipping(rows), skipping(rows)):  # the second time from the cache
        assert "Skipped 6 bad records" in shown and "line 6: messages is 'none'" in shown and "line 7" not in shown
        assert "label: false are 1 record" in shown and "2 documents" in shown and "ignored: Source\n" in shown
    for run, words in (
        (partial(inspect, rows), "line 2: messages is 'none'"),
        (partial(skipping, rows[1:3]), "2 bad records, and no good one.*line 1"),
        (partial(skipping, [{"text": "a"}, good], chat_template=None), "line 2.*needs a chat template"),
        (partial(skipping, [good, good | {"rewards": 1}]), "line 2.*rewards"),
    ):
        with pytest.raises(UserError, match=words):
            run()


def test_a_template_that_drops_all_reasoning_or_calls_is_refused_until_the_key_allows_it(inspect):
    early = {"messages": said("a", "<think>b</think>c", "d", "e")}
    calling = {"messages": [*said("a"), {"role": "assistant", "tool_calls": [{"name": "f"}]}]}
    thoughtless = QWEN.replace("loop.index > last.at", "false")

    assert "template drops" not in inspect([early], chat_template=QWEN)
    for rows, template, name in (([early], thoughtless, "reasoning"), ([calling], CHATML, "tool_calls")):
        with pytest.raises(UserError, match=rf"line 1.*data.chat_template.*allow_dropped=\[{name}\]"):
            inspect(rows, chat_template=template)
        assert "template drops" in inspect(rows, chat_template=template, allow_dropped=name)
