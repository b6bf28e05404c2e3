import pytest

from jaxcp import UserError
from jaxcp.data.formats import parse_record

IDS = [5, 6, 7, 8]
X = -100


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
        ({"input_ids": []}, [([], [])]),
    ],
)
def test_tokenized_rows_keep_their_meaning(record, documents):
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
    ],
)
def test_a_bad_row_says_what_is_wrong(record, words):
    with pytest.raises(UserError, match=words):
        parse_record(record, vocab=10)
