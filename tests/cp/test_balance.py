import pytest

from benchmarks.balance import RANKS, SEQ_LEN, count, packed_positions
from jaxcp.cp.layout import Layout
from jaxcp.kernels.attention.triton import TritonKernel


@pytest.mark.parametrize("seed", range(3))
def test_packed_rows_load_the_ranks_evenly_and_the_kernel_visits_few_idle_tiles(seed):
    for counted in count(Layout.fit(SEQ_LEN, RANKS, TritonKernel.tile), packed_positions(SEQ_LEN, seed)):
        assert counted.balance >= 0.95
        assert 1 <= counted.visited_over_touched <= 1.15
