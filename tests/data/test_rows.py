from concurrent.futures import ThreadPoolExecutor

import grain
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcp import UserError
from jaxcp.data.batch import TreeShape, abstract_batch
from jaxcp.data.corpus import Tokenizing
from jaxcp.data.fitting import Fitting, Overlong, Rules
from jaxcp.data.loader import DataLoader
from jaxcp.data.order import require_known_shuffle, row_order
from jaxcp.data.packing import pack_in_order, pack_tightly
from jaxcp.data.rows import Rows, pack
from jaxcp.hf.tokenizer.tokenizer import Tokenizer
from tests.support import write_jsonl

X = -100


@pytest.fixture
def rows_of(tmp_path):
    def build(records, seq_len, tokenizer=None, overlong="auto", packing=True):
        records = [{"input_ids": record} if isinstance(record, list) else record for record in records]
        corpus = Tokenizing(tokenizer, 300).of_files([write_jsonl(tmp_path / "rows.jsonl", records)])
        spans, overlong = (fitting := Fitting(corpus, Rules(seq_len, overlong))).fit()
        return Rows(fitting, spans, overlong, *pack(spans, seq_len, packing, seed=None))

    return build


def whole(rows):
    """Ids, targets, and positions with -1 for padding."""
    batch = rows.batch(np.arange(len(rows)))
    assert (batch.loss_weights == (batch.targets != X)).all()
    assert (np.diff(batch.segment_ids, prepend=0) > 0).tolist() == (
        (batch.position_ids == 0) & (batch.segment_ids > 0)
    ).tolist()
    return [x.tolist() for x in (batch.input_ids, batch.targets, np.where(batch.segment_ids, batch.position_ids, -1))]


def test_labels_shift_within_each_document_and_padding_is_known_by_its_segment(rows_of):
    rows = rows_of([[1, 2, 0], [], [4, 0]], 6)  # 0 is both EOS and the filler

    assert whole(rows) == [[[1, 2, 0, 4, 0, 0]], [[2, 0, X, 0, X, X]], [[0, 1, 2, 0, 1, -1]]]
    assert (rows.tokens, rows.labels) == (5, 3)  # a document's first token is never counted


def test_without_packing_a_row_is_one_record_even_if_that_holds_several_documents(rows_of):
    rows = rows_of([[1], {"input_ids": [2, 3, 4], "seq_lengths": [1, 2]}, [5, 6]], 4, packing=False)

    assert whole(rows)[2] == [[0, -1, -1, -1], [0, 0, 1, -1], [0, 1, -1, -1]]


@pytest.mark.parametrize(
    ("policy", "ids", "lost"),
    [
        ("split", [[1, 2, 3], [4, 5, 6], [7, 0, 0], [8, 9, 0]], 2),
        ("cut", [[1, 2, 3], [8, 9, 0]], 4),
        ("drop", [[8, 9, 0]], 6),
    ],
)
def test_an_overlong_document_is_handled_as_asked_and_counted(rows_of, policy, ids, lost):
    rows = rows_of([[1, 2, 3, 4, 5, 6, 7], [8, 9]], 3, overlong=policy, packing=False)

    assert whole(rows)[0] == ids
    assert [row[0] for row in whole(rows)[2]] == [0] * len(ids)
    assert rows.overlong == Overlong(
        documents=1, labels=6, labels_lost=lost, cut=policy == "cut", dropped=policy == "drop"
    )
    assert rows.labels == (np.array(whole(rows)[1]) != X).sum() == 7 - lost


def test_an_overlong_document_can_be_an_error(rows_of):
    with pytest.raises(UserError, match=r"rows\.jsonl, line 2: a document has 4 tokens"):
        rows_of([[1], [1, 2, 3, 4]], 3, overlong="error")


def test_text_needs_a_tokenizer(rows_of):
    assert whole(rows_of([{"text": "hi"}, [7]], 4, Tokenizer("bytes", None)))[0] == [[104, 105, 256, 7]]
    with pytest.raises(UserError, match=r"line 1.*model\.tokenizer"):
        rows_of([{"text": "hi"}], 4)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=80), st.integers(0, 9))
def test_packing_overfills_no_row_and_leaves_no_two_that_would_fit_in_one(lengths, seed):
    lengths = np.array(lengths)
    tight, ordered = pack_tightly(lengths, 50, seed), pack_in_order(lengths, 50, np.ones(len(lengths), bool))

    for rows in (tight, ordered):
        assert np.bincount(rows).all() and np.bincount(rows, lengths).max() <= 50
    assert (np.diff(ordered) >= 0).all()
    filled = np.sort(np.bincount(tight, lengths))
    assert len(filled) == 1 or filled[:2].sum() > 50


def test_each_epoch_has_every_row_once_in_an_order_set_by_the_seed(rows_of):
    rows = rows_of([[n, n] for n in range(1, 24)], 2)

    def first_ids(seed, numbers):
        like = abstract_batch((4, 2), jax.sharding.SingleDeviceSharding(jax.devices()[0]), None, TreeShape())
        with DataLoader(rows, len(rows), like, seed).stream(numbers) as batches:
            return np.concatenate([np.asarray(batch.input_ids)[:, 0] for batch in batches]).tolist()

    first, second = first_ids(1, range(6)), first_ids(1, range(6, 12))
    assert sorted(first) == sorted(second) == list(range(24)) and first[-1] == second[-1] == 0  # one empty row
    assert first != second and first != first_ids(2, range(6))
    assert first_ids(1, range(12)) == first + second
    assert first_ids(None, range(6)) == [*range(1, 24), 0]


def test_an_epoch_has_every_row_once_where_grains_cipher_is_too_narrow():
    count, order = 4**8 + 1, row_order(4**8 + 1, seed=3)
    assert sorted(order[count + place] for place in range(count)) == list(range(count))


def test_a_grain_that_shuffles_in_another_order_is_refused(monkeypatch):
    require_known_shuffle()
    require_known_shuffle.cache_clear()
    shuffle = grain.MapDataset.shuffle
    monkeypatch.setattr(grain.MapDataset, "shuffle", lambda rows, seed: shuffle(rows, seed ^ 1))

    with pytest.raises(UserError, match="shuffles rows in another order"):
        require_known_shuffle()


def test_files_are_read_once_until_they_or_the_cache_change(tmp_path):
    path, reads = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [11, 12]}]), []

    def load():
        return Tokenizing(None, 99).of_files([path], progress=lambda _, count: reads.append(count))

    assert load().folder == load().folder and reads == [1]
    (load().folder / "tokens.bin").write_bytes(b"")
    assert load().tokens()[:, 0].tolist() == [11, 12]
    write_jsonl(path, [{"input_ids": [11, 13]}])
    assert load().tokens()[:, 0].tolist() == [11, 13]


def test_readers_that_start_together_build_the_cache_once(tmp_path):
    path, reads = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [21, 22]}] * 3000), []

    with ThreadPoolExecutor(4) as pool:
        corpora = list(
            pool.map(
                lambda _: Tokenizing(None, 99).of_files([path], progress=lambda _, count: reads.append(count)), range(4)
            )
        )

    assert reads == [3000]
    assert [len(corpus.tokens()) for corpus in corpora] == [6000] * 4
