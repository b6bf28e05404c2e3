"""How evenly the ring's work falls on packed rows, counted in the tiles that the fused kernel's loops visit.

    python benchmarks/balance.py

Balance is the ranks' mean work ÷ the sum over hops of the busiest rank's work. It is a count, so any machine will do.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp.cp.layout import Layout
from jaxcp.kernels.attention.mask import Ranges, causal_ranges, key_tiles, query_plan
from jaxcp.kernels.attention.triton import TritonKernel

SEQ_LEN, RANKS = 2**17, 8
OWNED, STREAMED = 128, 64  # tokens in the tiles of heads of 128


class Counted(NamedTuple):
    balance: float
    visited_over_touched: float


def packed_positions(seq_len: int, seed: int) -> np.ndarray:
    """Log-normal lengths, with median 8,192 and σ 1.2. The last document is cut to fill the row."""
    lengths = np.random.default_rng(seed).lognormal(np.log(8192), 1.2, size=1000).astype(int) + 1
    used = lengths[: np.searchsorted(lengths.cumsum(), seq_len) + 1]
    return np.concatenate([np.arange(length) for length in used])[:seq_len]


def touched(ranges: Ranges, query_tile: int, key_tile: int) -> int:
    """The tiles in which some query sees some key, counted without the kernel's help."""
    (start,), (end,) = ranges
    live = np.flatnonzero(start < end)
    edges = np.zeros((len(start) // query_tile, len(start) // key_tile + 1), int)
    np.add.at(edges, (live // query_tile, start[live] // key_tile), 1)
    np.add.at(edges, (live // query_tile, -(-end[live] // key_tile)), -1)
    return int((edges.cumsum(1) > 0).sum())


@jax.jit(static_argnums=0)
def plans(layout: Layout, positions: jax.Array, rank: int, hop: int) -> tuple[Ranges, jax.Array]:
    index = layout.index(jnp.asarray(rank))[None]
    ranges = Ranges(
        *(layout.count_before(x, (rank - hop) % layout.ranks) for x in causal_ranges(index, positions[index]))
    )
    loops = (
        jnp.stack(key_tiles(ranges, OWNED, STREAMED), -1),
        query_plan(ranges, STREAMED, OWNED, layout.local_len // OWNED),
    )
    return ranges, jnp.stack([(plan[..., -1] - plan[..., 0]).sum() for plan in loops])


def count(layout: Layout, positions: np.ndarray) -> tuple[Counted, Counted]:
    """For the forward and dq programs, and for the dk/dv program."""
    visited, least = np.zeros((layout.ranks, layout.ranks, 2)), np.zeros(2)
    for rank, hop in np.ndindex(layout.ranks, layout.ranks):
        ranges, visited[rank, hop] = jax.device_get(plans(layout, positions, rank, hop))
        least += touched(ranges, OWNED, STREAMED), touched(ranges, STREAMED, OWNED)
    balance, excess = visited.sum(1).mean(0) / visited.max(0).sum(0), visited.sum((0, 1)) / least
    return Counted(balance[0], excess[0]), Counted(balance[1], excess[1])


def main() -> None:
    layouts = {
        "jaxcp": Layout.fit(SEQ_LEN, RANKS, TritonKernel.tile),
        "zigzag": Layout(SEQ_LEN, RANKS, SEQ_LEN // RANKS // 2),
    }
    print("| Layout | Program | Balance, mean (worst row) | Visited ÷ touched, worst row |\n|---|---|---|---|")
    for name, layout in layouts.items():
        rows = np.array([count(layout, packed_positions(SEQ_LEN, seed)) for seed in range(20)])
        for program, (balance, excess) in zip(("forward, dq", "dk/dv"), rows.transpose(1, 2, 0), strict=True):
            print(f"| {name} | {program} | {balance.mean():.3f} ({balance.min():.3f}) | {excess.max():.3f} |")


if __name__ == "__main__":
    main()
