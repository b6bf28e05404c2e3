import numpy as np
import pytest

from benchmarks.balance import RANKS, SEQ_LEN, agent, count, documents, groups
from jaxcp.cp.layout import Layout
from jaxcp.kernels.attention.triton import TritonKernel


@pytest.mark.parametrize("row", [documents, agent, groups])
def test_documents_and_trees_load_the_ranks_evenly_and_the_kernel_visits_few_idle_tiles(row):
    for counted in count(Layout.fit(SEQ_LEN, RANKS, TritonKernel.tile), row(np.random.default_rng(0))):
        assert counted.balance >= 0.95
        assert 1 <= counted.visited_over_touched <= 1.15
