"""Prefix trees, from their records to their rows."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcp import UserError
from jaxcp.data.trees.stored import Sharing
from tests.completions import rows_of
from tests.trees import X, labels_apart, labels_in, random_sequences

GRPO = "objective.type=grpo"
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def everything(rows):
    return rows.batch(np.arange(len(rows)))


def beginnings(sequences):
    return len({tuple(each["input_ids"][: n + 1]) for each in sequences for n in range(len(each["input_ids"]))})


def turn(prompt, completion, **more):
    return {"prompt_ids": prompt, "completion_ids": completion} | more


@seeded
@given(st.integers(0, 10**6), st.integers(2, 24), st.sampled_from([2, 97]))
def test_a_row_has_each_beginning_once_and_every_label_in_its_own_context(tmp_path_factory, seed, count, vocab):
    sequences = random_sequences(seed, count, vocab=vocab)
    room = beginnings(sequences) + count

    rows = rows_of(
        tmp_path_factory.mktemp("tree"), [{"sequences": sequences}], f"data.seq_len={room} data.overlong=error"
    )

    assert labels_in(everything(rows)) == labels_apart(sequences)
    assert rows.tree_shape.ranges <= math.log2(count)
    assert rows.spans.apart.sum() == sum(len(each["input_ids"]) for each in sequences)


@seeded
@given(st.integers(0, 10**6), st.integers(0, 20), st.sampled_from(Sharing))
def test_a_tree_that_is_parted_loses_no_label(tmp_path_factory, seed, spare, sharing):
    trees = [random_sequences(seed + n, 12, vocab=3) for n in range(2)]
    room = max(len(each["input_ids"]) for tree in trees for each in tree) + spare
    records, overrides = [{"sequences": tree} for tree in trees], f"data.seq_len={room} data.packing=true"

    rows = rows_of(tmp_path_factory.mktemp("tree"), records, overrides, sharing=sharing)

    assert labels_in(everything(rows)) == labels_apart(trees[0] + trees[1]) and rows.overlong.labels_lost == 0


def test_a_tree_is_parted_where_the_least_is_repeated(tmp_path):
    """Filling the first row as far as it goes would repeat the second subtree's 8 tokens."""
    tails = [[10] * 3 + [11], [10] * 3 + [12], *([20] * 8 + [n] for n in (21, 22, 23))]
    sequences = [{"input_ids": [1, 2, *tail]} for tail in tails]

    rows = rows_of(tmp_path, [{"sequences": sequences}], "data.seq_len=18")

    assert rows.spans.sequences.tolist() == [2, 3] and rows.spans.length.tolist() == [8, 15]


def test_a_sequence_longer_than_a_row_is_cut_and_counted(tmp_path):
    sequences = [{"input_ids": [1, 2, 3]}, {"input_ids": [1, 2, 4, 5, 6, 7, 8]}]
    rows = rows_of(tmp_path, [{"sequences": sequences}], "data.seq_len=5")
    kept = [{"input_ids": each["input_ids"][:5], "labels": each["input_ids"][:5]} for each in sequences]
    assert labels_in(everything(rows)) == labels_apart(kept) and (rows.overlong.cut, rows.overlong.labels_lost) == (
        1,
        2,
    )


def test_labels_that_are_not_the_next_token_stay_each_sequences_own(tmp_path):
    sequences = [{"input_ids": [1, 2, 3, 4], "labels": labels} for labels in ([X, 2, 3, 4], [X, 2, 9, 4], [X, X, X, 8])]
    assert labels_in(everything(rows_of(tmp_path, [{"sequences": sequences}]))) == labels_apart(sequences)


def test_the_weights_of_a_token_that_two_sequences_label_add_up(tmp_path):
    record = {"sequences": [{"input_ids": [1, 2, 3]}, {"input_ids": [1, 2, 4], "W": -2}], "w": 2}
    row = rows_of(tmp_path, [record], "data.weight_column=w data.seq_len=5").batch(np.array(0))
    assert row.loss_weights.tolist() == [0, 2, 0, -2, 0] and row.label_counts.tolist() == [2, 1, 0, 1, 0]


def test_a_column_called_sequences_beside_text_is_no_tree(tmp_path):
    assert rows_of(tmp_path, [{"input_ids": [1, 2], "sequences": ["MKV"]}]).labels == 1


def test_each_turn_has_its_rollouts_advantage_and_its_own_context_and_logprobs(tmp_path):
    first = [turn([1, 2], [3, 4], logprobs=[-1, -2]), turn([1, 2, 4, 5], [6, 7], completion_mask=[0, 1], logprobs=None)]
    record = {"rollouts": [first, [turn([1, 2], [3, 8], logprobs=[-3, -4])]], "advantages": [1, -1]}

    batch = everything(rows := rows_of(tmp_path, [record], GRPO))

    contexts = [(1, 2), (1, 2, 3), (1, 2, 4, 5, 6), (1, 2), (1, 2, 3)]
    assert sorted(labels_in(batch).elements()) == sorted(zip(contexts, [3, 4, 7, 3, 8], strict=True))
    own, is_label = batch.records, batch.records.places >= 0
    assert own.completions[is_label].tolist() == [0, 0, 0, 1, 1]
    assert own.columns["advantages"][is_label].tolist() == [1, 1, 1, -1, -1]
    np.testing.assert_array_equal(own.columns["logprobs"][is_label], [-1, -2, np.nan, -3, -4])
    assert rows.statistics(np.array([0]))["completions/mean_length"] == 2.5


def test_equal_rollouts_have_more_labels_than_the_row_has_tokens(tmp_path):
    record = {"prompt_ids": [1], "completion_ids": [[2, 3, 4]] * 5, "advantages": list(range(5))}
    batch = everything(rows_of(tmp_path, [record], f"{GRPO} data.seq_len=4"))
    assert batch.records.places[batch.records.places >= 0].tolist() == [0, 1, 2] * 5


@pytest.mark.parametrize("policy", ["auto", "drop", "cut"])
@pytest.mark.parametrize(("level", "rows_wanted", "left_out"), [("token", 3, 0), ("sequence", 1, 1)])
def test_a_rollout_is_parted_only_if_its_loss_allows_it(policy, level, rows_wanted, left_out, tmp_path):
    long = [turn([1, 2], [3] * 5), turn([1, 2, 9], [4] * 4)]
    record = {"rollouts": [long, *[[turn([1, 2], [7])]] * 9], "rewards": list(range(10))}

    rows = rows_of(
        tmp_path, [record], f"{GRPO} data.seq_len=7 data.overlong={policy} objective.importance_sampling_level={level}"
    )

    assert (len(rows), rows.overlong.rollouts_dropped) == (rows_wanted, left_out)
    own = everything(rows).records
    shares = {round(float(share), 6) for share in own.shares[(own.completions == 0) & (own.places >= 0)]}
    assert shares == (set() if left_out else {round(5 / 9, 6), round(4 / 9, 6)})


@pytest.mark.parametrize(
    ("overrides", "record", "words"),
    [
        ("", {"sequences": []}, "sequences is .*a list with an item for each sequence"),
        (
            "",
            {"sequences": [{"input_ids": [1, 2]}, {"input_ids": [1], "labels": []}]},
            r"in sequences\[1\], labels has 0",
        ),
        (
            "",
            {"sequences": [{"input_ids": [1, 2]}, {"input_ids": []}]},
            r"in sequences\[1\], the sequence has no tokens",
        ),
        ("", {"sequences": [{"input_ids": [1, 2]}, 7]}, r"in sequences\[1\], a record is 7"),
        ("", {"sequences": [{"sequences": [{"input_ids": [1, 2]}]}]}, "within sequences"),
        ("", {"sequences": [{"input_ids": [1, 2]}], "input_ids": [1, 2]}, "both sequences and input_ids"),
        ("", {"sequences": [{"input_ids": [1, 2]}], "rewards": [1]}, "objective.type=grpo"),
        (GRPO, {"rollouts": [], "rewards": []}, "an item for each rollout"),
        (GRPO, {"rollouts": [[turn([1], [2])], []], "rewards": [0, 1]}, r"rollouts\[1\] is \[\]"),
        (
            GRPO,
            {"rollouts": [[turn([1], [2]), turn([1], [])]], "advantages": [1]},
            r"rollouts\[0\]\[1\], .*no completion",
        ),
        (GRPO, {"rollouts": [[{"prompt_ids": [1]}]], "advantages": [1]}, r"rollouts\[0\]\[0\], .*no completion"),
        (GRPO, {"rollouts": [[turn([1], [2])]] * 2, "rewards": [1]}, "one for each of 2"),
        (GRPO, {"rollouts": [[turn([1], [2], logprobs=[-1, -1])]], "advantages": 1}, r"\[0\]\[0\], logprobs has 2"),
        (GRPO, {"rollouts": [[turn([1], [2], logprobs=[3])]], "advantages": 1}, "never above 0"),
        (GRPO, {"rollouts": [[turn([1], [2], completion_mask=[1, 1])]], "advantages": 1}, "completion_mask has 2"),
        (GRPO, {"rollouts": [[turn([1], [2], loss_mask=[0])]], "advantages": 1}, "Call it completion_mask"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_its_place(overrides, record, words, tmp_path):
    with pytest.raises(UserError, match=rf"records\.jsonl, line 1: .*{words}"):
        rows_of(tmp_path, [record], overrides)


def test_a_tree_deeper_than_pythons_stack_is_one_path_with_its_leaves(tmp_path):
    sequences = [{"input_ids": [1] * depth + [2]} for depth in range(1, 1201)]
    rows = rows_of(tmp_path, [{"sequences": sequences}], "data.seq_len=3600 data.overlong=error")
    assert rows.tree_shape.ranges == 1 and everything(rows).label_counts.sum() == 1200 * 1201 // 2


def test_ten_thousand_sequences_make_one_row(tmp_path):
    sequences = [{"input_ids": [1, *ids]} for ids in itertools.product(range(10), repeat=4)]
    rows = rows_of(tmp_path, [{"sequences": sequences}], "data.seq_len=21111 data.overlong=error")
    assert rows.tree_shape.ranges == 3 and everything(rows).label_counts.sum() == 40_000
