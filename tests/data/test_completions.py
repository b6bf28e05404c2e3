"""Pairs and groups, from their records to their rows. ⟦ and ⟧ enclose labels, and | parts the completions."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcp import UserError
from jaxcp.data.reference import ReferenceFile
from jaxcp.data.trees.parting import cut_evenly
from jaxcp.data.trees.stored import Sharing
from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from tests.chats import CHATML, said, save_tokenizer
from tests.completions import rows_of
from tests.trees import sequences_of

DPO, GRPO, X = "objective.type=dpo", "objective.type=grpo", -100
PAIR = {"prompt_ids": [1, 2, 3], "chosen_ids": [4, 5], "rejected_ids": [6]}
GROUP = {"prompt_ids": [1, 2], "completion_ids": [[3, 4, 5], [6]], "rewards": [1, 0]}
ASKED, GOOD, BAD = said("Hi", "Yo", "2+2?"), said("", "4")[1], said("", "5")[1]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer("test", save_tokenizer(tmp_path_factory.mktemp("tokenizer")), CHATML)


@pytest.fixture
def shown(tokenizer, tmp_path):
    def show(record, overrides=DPO):
        rows = rows_of(tmp_path, [record], f"{overrides} data.seq_len=256", tokenizer)
        (first, *others), texts = sequences_of(rows), []
        for part in (first.tolist(), *(each[rows.index["length"][0] + 1 :].tolist() for each in others)):
            runs = itertools.groupby(part, lambda token: token[1] != X)
            decoded = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
            texts.append("".join(f"⟦{text}⟧" if trained else text for trained, text in decoded))
        return "|".join(texts).replace("<|start|>", "").replace("<|eot|>", "§").replace("\n", " ")

    return show


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
        {"Prompt": json.dumps(ASKED), "CHOSEN": json.dumps(GOOD), "rejected": "5", "score": 3},
        {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
        {"prompt": "2+2?", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD], "messages": [*ASKED, GOOD]},
        {"prompt": ASKED, "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
        {"conversations": list(map(sharegpt, ASKED)), "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
        {"instruction": "2+2?", "history": [["Hi", "Yo"]], "chosen": "4", "rejected": "5"},
        {"prompt": "2+2?", "history": [["Hi", "Yo"]], "chosen": "4", "rejected": "5"},
        {"instruction": "2+2?", "history": [["Hi", "Yo"]], "output": ["4", "5"]},
        {"query": "2+2?", "history": [["Hi", "Yo"]], "response": "4", "rejected_response": "5"},
        {"messages": [*ASKED, GOOD], "rejected_response": "5"},
        {"messages": [*ASKED, GOOD], "rejected_response": [BAD]},
        {"messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
        {"chosen_messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
        {"input": {"messages": ASKED, "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_every_form_of_a_chat_gives_the_same_pair(record, shown):
    assert shown(record) == "user Hi§ assistant Yo§ user 2+2?§ assistant ⟦4§⟧|⟦5§⟧"


@pytest.mark.parametrize(
    ("record", "want"),
    [
        ({"prompt": "Sky:", "chosen": " blue", "rejected": ""}, "<s>Sky:⟦ blue</s>⟧|⟦</s>⟧"),
        ({"chosen": "Sky: blue", "rejected": "Sky: red"}, "<s>Sky:⟦ blue</s>⟧|⟦ red</s>⟧"),
        ({"prompt": "Ok? ", "chosen": "yes", "rejected": "no"}, "<s>Ok?⟦ yes</s>⟧| ⟦no</s>⟧"),  # " y" is one token
        ({"system": "S", "prompt": "?", "chosen": "a", "rejected": "b"}, "system S§ user ?§ assistant ⟦a§⟧|⟦b§⟧"),
        ({"chosen": said("?", "a"), "rejected": said("?", "a")}, "user ?§ assistant ⟦a§⟧|⟦a§⟧"),
        (
            {"chosen": said("?", "a", "!", "b"), "rejected": said("?", "c")},
            "user ?§ assistant ⟦a§⟧ user !§ assistant ⟦b§⟧|⟦c§⟧",
        ),
    ],
)
def test_a_completion_has_the_labels_that_sft_would_train(record, want, shown):
    assert shown(record) == want


def test_a_group_may_be_text(shown):
    record = {"prompt": said("?"), "completions": ["a", [GOOD], BAD], "rewards": [0, 1, 0]}
    assert shown(record, GRPO) == "user ?§ assistant ⟦a§⟧|⟦4§⟧|⟦5§⟧"


def test_a_prompt_that_has_been_rendered_is_not_rendered_again(shown):
    pair = {"system": "S", "prompt": "<|start|>S ?", "chosen": "a", "rejected": "b", "tools": [{"name": "f"}]}
    assert shown(pair) == "<s>S ?⟦a</s>⟧|⟦b</s>⟧"
    with pytest.raises(UserError, match="lacks the system message"):
        shown(pair | {"system": "Other"})


@pytest.mark.parametrize(
    ("shared", "want"),
    [
        (
            Sharing.ALL,
            [
                "1 2 3 4 5 3 6 0 0",
                ". . 4 5 . 6 . . .",
                "1 1 1 1 1 2 2 0 0",
                "0 1 2 3 4 2 3 0 0",
                "2 3 5 -1 -1 -1 -1 -1 -1",
            ],
        ),
        (
            Sharing.NOTHING,
            [
                "1 2 3 4 5 1 2 3 6",
                ". . 4 5 . . . 6 .",
                "1 1 1 1 1 2 2 2 2",
                "0 1 2 3 4 0 1 2 3",
                "2 3 7 -1 -1 -1 -1 -1 -1",
            ],
        ),
    ],
)
def test_a_record_lies_in_its_row_with_its_prompt_shared_or_repeated(shared, want, tmp_path):
    row = rows_of(tmp_path, [PAIR], f"{DPO} data.seq_len=9", sharing=shared).batch(np.array(0))

    fields = row.input_ids, row.targets, row.segment_ids, row.position_ids, row.records.places
    assert [" ".join(map(str, x)).replace(str(X), ".") for x in fields] == want


@pytest.mark.parametrize("sample", [json.dumps(GOOD), '{"from":"Ann","value":5}', '[{"role":"admin"}]', str([GOOD])])
def test_a_sampled_string_that_looks_like_a_message_is_text(sample, shown):
    record = {"prompt": "JSON:", "completions": [sample, "x"], "rewards": [1, 0]}
    assert shown(record, GRPO) == f"<s>JSON:⟦{sample}</s>⟧|⟦x</s>⟧"


@pytest.mark.parametrize(
    ("column", "more", "targets", "values"),
    [
        ("completion_mask", {"completion_mask": [0, 0, 1, 1]}, [3, 4], [1, 1]),
        ("label", {"label": False}, [2, 3, 4], [0, 0, 0]),
        ("t", {"attention_mask": [0, 1, 1, 1], "t": [5, 6, 7, 8]}, [3, 4], [7, 8]),
    ],
)
def test_a_column_of_the_users_loss_leaves_the_labels_as_they_are(column, more, targets, values, tmp_path):
    record = {"input_ids": [1, 2, 3, 4]} | more
    overrides = f"objective.type=custom objective.columns={column} data.weight_column=w"

    row = rows_of(tmp_path, [record | {"w": 0}, record | {"w": 1}], overrides).batch(np.array(0))

    assert row.targets[row.targets != X].tolist() == targets and row.records.record_ids.max() == 1
    assert row.records.columns[column][row.records.places >= 0].tolist() == values


def test_columns_stand_at_their_labels(tmp_path):
    masked = {"completion_mask": [[1, 0, 1], [1]], "logprobs": [[-1.0, None, -3.0], [-4]], "w": 2}
    records = [GROUP | masked, GROUP | {"advantages": [[1, 2, 3], 4], "w": 1}, GROUP | {"w": 0}]

    row = rows_of(tmp_path, records, f"{GRPO} data.weight_column=w").batch(np.array(0))

    labelled, scaled = row.records.places >= 0, 0.5 / (math.sqrt(0.5) + 1e-4)
    assert row.targets[row.records.places[labelled]].tolist() == [3, 5, 6, 3, 4, 5, 6]
    assert row.records.weights[labelled].tolist() == [2, 2, 2, 1, 1, 1, 1]
    np.testing.assert_allclose(row.records.columns["advantages"][labelled], [scaled, scaled, -scaled, 1, 2, 3, 4])
    np.testing.assert_array_equal(row.records.columns["logprobs"][labelled], [-1, -3, -4, *[np.nan] * 4])


@pytest.mark.parametrize(
    ("overrides", "record", "words"),
    [
        (GRPO, GROUP | {"rewards": [1]}, "one for each of 2 completions"),
        (GRPO, GROUP | {"rewards": [1, math.nan]}, "finite"),
        (GRPO, GROUP | {"rewards": [1, None]}, "finite"),
        (GRPO, GROUP | {"advantages": [1, math.inf]}, "finite"),
        (GRPO, GROUP | {"rewards": None}, "neither rewards nor advantages"),
        (GRPO, GROUP | {"completion_ids": [[3]], "rewards": [1]}, "group of one"),
        (GRPO, GROUP | {"completion_ids": [3, 4]}, "list of integers"),
        (GRPO, GROUP | {"completion_ids": [[3], [300]]}, "vocabulary"),
        (GRPO, GROUP | {"logprobs": [[-1.0], [-1.0]]}, "has 1 values, and its completion has 3"),
        (GRPO, GROUP | {"logprobs": [[-1.0] * 3]}, "has 1 items"),
        (GRPO, GROUP | {"logprobs": [-3.0, -1.0]}, "a list for each completion"),
        (GRPO, GROUP | {"logprobs": [[2.0] * 3, [1.0]]}, "never above 0"),
        (GRPO, GROUP | {"logprobs": [[-9999.0] * 3, [-1.0]]}, "no sampler draws"),
        (GRPO, GROUP | {"labels": [[X, 4, 5], [6]]}, "Mask tokens by completion_mask"),
        (DPO, PAIR | {"chosen_loss_mask": [0, 1]}, "Call it completion_mask"),
        (DPO, PAIR | {"chosen_ids": []}, "chosen completion has no token"),
        (DPO, PAIR | {"completion_mask": [[1, 1], [0]]}, "rejected completion has no token"),
        (GRPO, GROUP | {"completion_mask": [[1, 1], [1]]}, "has 2 values"),
        (GRPO, GROUP | {"tool_mask": [[1, 0, 1], [1]]}, "Call it completion_mask"),
        (GRPO, GROUP | {"old_logprobs": [[-1] * 3, [-1]]}, "Call it logprobs"),
        (GRPO, GROUP | {"prompt_mask": [0, 1]}, "without padding"),
        (GRPO, GROUP | {"prompt_ids": []}, "prompt has no tokens"),
        (GRPO, GROUP | {"images": ["a.png"]}, "sees images"),
        (GRPO, PAIR, "objective.type=grpo needs"),
        (DPO, {"messages": ASKED}, "objective.type=dpo needs"),
        (DPO, PAIR | {"sample_weight": 2}, "data.weight_column"),
        (DPO, {"question": "Sky?", "chosen": "It is blue", "rejected": "It is red"}, "Rename that to prompt"),
        (DPO, {"chosen": "blue", "rejected": "red"}, "no common beginning"),
        (DPO, {"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        (DPO, {"chosen": said("a", "b"), "rejected": said("c", "b")}, "the same question"),
        (DPO, {"chosen": [*ASKED, GOOD], "rejected": [BAD]}, "Make them alike"),
        (DPO, {"prompt": "Else", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}, "not in the conversations"),
        (DPO, {"messages": [*ASKED, GOOD], "chosen": "4", "rejected": "5"}, "ends with a reply"),
        (DPO, {"prompt": "2+2?", "messages": ASKED, "chosen": "4", "rejected": "5"}, "either could be the prompt"),
        (DPO, {"prompt": ASKED, "chosen": [GOOD | {"train": False}], "rejected": "5"}, "chosen has no token to train"),
        (f"{DPO} data.seq_len=6 data.overlong=error", PAIR, "take 7 tokens"),
        ("objective.type=custom objective.columns=teacher", {"input_ids": [1, 2]}, "no 'teacher'"),
        ("objective.type=custom objective.columns=t", {"text": "abc", "t": [0.0]}, "has 1 values"),
    ],
)
def test_a_record_that_cannot_be_trained_is_refused_with_its_line(overrides, record, words, tokenizer, tmp_path):
    with pytest.raises(UserError, match=rf"records\.jsonl, line 1: .*{words}"):
        rows_of(tmp_path, [record], overrides, tokenizer)


@pytest.mark.parametrize(
    ("policy", "cut", "dropped", "labels"), [("cut", 1, 1, [4, 5, 6, 7, 7, 7, 8]), ("drop", 0, 2, [4, 5, 6])]
)
def test_on_request_an_overlong_record_is_cut_or_dropped(policy, cut, dropped, labels, tmp_path):
    records = [PAIR, PAIR | {"chosen_ids": [7] * 9, "rejected_ids": [8]}, PAIR | {"prompt_ids": [1] * 6}]

    rows = rows_of(tmp_path, records, f"{DPO} data.seq_len=8 data.overlong={policy}")

    targets = rows.batch(np.arange(len(rows))).targets
    assert targets[targets != X].tolist() == labels and rows.labels == len(labels)
    assert (rows.overlong.cut, rows.overlong.dropped, rows.overlong.labels_lost) == (cut, dropped, 16 - len(labels))


def test_a_pair_that_is_too_long_is_left_out_and_too_many_stop_the_run(tmp_path):
    long = PAIR | {"chosen_ids": [7] * 9}
    rows = rows_of(tmp_path, [long, *[PAIR] * 9], f"{DPO} data.seq_len=8")
    assert (rows.labels, rows.overlong.dropped, rows.overlong.cut) == (27, 1, 0)
    with pytest.raises(UserError, match=r"data\.seq_len=14 holds them all"):
        rows_of(tmp_path, [long, *[PAIR] * 8], f"{DPO} data.seq_len=8")


@pytest.mark.parametrize("shared", [Sharing.ALL, Sharing.NOTHING])
def test_a_long_group_is_parted_after_it_has_its_advantages(shared, tmp_path):
    lengths, rewards = [3, 4, 2, 12, 5, 1, 3, 3, 2, 6], np.arange(10.0) ** 2
    completions = [[number + 10] * length for number, length in enumerate(lengths)]
    group = {"prompt_ids": [1, 2, 3], "completion_ids": completions, "rewards": rewards.tolist()}

    rows = rows_of(tmp_path, [group], f"{GRPO} data.seq_len=12", sharing=shared)

    batch = rows.batch(np.arange(len(rows)))
    labelled, advantages = batch.targets != X, (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
    assert batch.targets[labelled].tolist() == [token for each in completions if len(each) < 12 for token in each]
    np.testing.assert_allclose(
        batch.records.columns["advantages"][batch.records.places >= 0], advantages[batch.targets[labelled] - 10], 1e-6
    )
    assert (batch.input_ids[:, :3] == [1, 2, 3]).all() and rows.overlong.rollouts_dropped == 1
    assert [each.document - 1 for row in range(len(rows)) for each in rows.labelled(row)] == [0, 1, 2, 4, 5, 6, 7, 8, 9]


def test_a_steps_rewards_and_lengths_are_trls(tmp_path):
    groups = [GROUP | {"finish_reason": ["length", "stop"]}, GROUP | {"rewards": [3, 3], "finish_reason": "stop"}]
    assert rows_of(tmp_path, groups, GRPO).statistics(np.array([0, -1])) == {
        "reward": 1.75,
        "reward_std": 1.5,
        "frac_reward_zero_std": 0.5,
        "completions/mean_length": 2,
        "completions/min_length": 1,
        "completions/max_length": 3,
        "completions/clipped_ratio": 0.25,
    }


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(6, 100))
def test_completions_are_cut_to_the_greatest_length_that_fits(lengths, room):
    limit = max(n for n in range(1, 31) if np.minimum(lengths, n).sum() <= room)
    assert cut_evenly(np.array(lengths), room).tolist() == np.minimum(lengths, limit).tolist()


def test_a_reference_file_knows_which_rows_it_has_whole(tmp_path):
    file, rows = ReferenceFile(tmp_path / "reference", np.array([2, 0, 3, 1])), np.arange(4)
    for row, values in ((2, [0, 0, 0]), (0, [-1, -2])):
        file[row] = np.array(values)
    assert (file.checksums(rows) > 0).tolist() == [True, False, True, False] and file[0].tolist() == [-1, -2]

    file.path.write_bytes(file.path.read_bytes()[:-1] + b"x")

    assert (file.checksums(rows) > 0).tolist() == [True, False, False, False]
