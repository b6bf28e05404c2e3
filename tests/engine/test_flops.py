import jax.numpy as jnp
import pytest

from jaxcp.engine.flops import Work, attended_pairs, attention_work, count_work, total_flops
from tests.support import TINY, batch_of, engine_for, random_documents, tiny

PACKED = jnp.array([[0, 1, 2, 0, 1, 2, 3, 4, -1]])


def test_documents_of_3_and_5_tokens_have_21_pairs_and_fewer_in_a_window():
    assert attended_pairs(PACKED, None) == 21
    assert attended_pairs(PACKED, 2) == 5 + 9


def test_work_counts_each_layer_with_its_own_window():
    windows = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}

    work = count_work(batch_of([random_documents([3, 5])], 9), engine_for(model={"config": TINY | windows}).spec)

    assert work == (8, 6, (21 + 14) * 24, 0)


def test_flops_count_projections_by_tokens_the_head_by_labels_and_attention_by_pairs():
    in_layers = 2 * (2 * 24 * 24 + 2 * 24 * 12 + 3 * 24 * 37)

    flops = total_flops(engine_for("mesh.tp=2").flop_rates, Work(tokens=8, labels=6, attention=42 * 24))

    assert flops == 6 * 8 * in_layers + 6 * 6 * 97 * 24 + 12 * 42 * 24


def test_sparse_attention_counts_the_keys_that_it_attends_to_and_the_indexers_candidates():
    def work(family, **options):
        return attention_work(PACKED, engine_for(model={"config": tiny(family, **options)}).spec)

    indexer = 24 * 8 / 6
    assert work("deepseek_v3") == 2 * 21 * 6 * (9 + 3) / 2
    assert work("glm_moe_dsa", index_topk=2) == pytest.approx(2 * 14 * 6 * (9 + 3) / 2 + 21 * indexer)
    groups_of_2 = {"compress_rate_csa": 2, "compress_rate_hca": 2}  # the tokens see 0, 1, 1 and 0, 1, 1, 2, 2 of those
    got = work("deepseek_v4", index_topk=1, sliding_window=2, **groups_of_2)
    assert got == pytest.approx((14 + 6 + 14 + 8) * 6 * 12 + 8 * indexer)
