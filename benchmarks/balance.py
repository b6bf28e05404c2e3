"""How evenly the ring's work falls on packed rows and on trees, counted in the tiles that the Triton kernel visits.

    python benchmarks/balance.py

Balance is the ranks' mean work ÷ the sum over hops of the busiest rank's work. It is a count, so any machine will do.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp.cp.layout import Layout
from jaxcp.data.trees.layout import Subtree, branches_of
from jaxcp.kernels.attention.mask import Ranges, key_tiles, query_plan
from jaxcp.kernels.attention.triton import TritonKernel

SEQ_LEN, RANKS = 2**17, 8
OWNED, STREAMED = 128, 64  # tokens in the tiles of heads of 128


class Counted(NamedTuple):
    balance: float
    visited_over_touched: float


def seen_in(lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """[range, start or end, token], of one row. Each sequence shares so many tokens with the one before."""
    branches = branches_of(Subtree(np.arange(len(lengths)), lengths, shared))
    seen = np.zeros((1 + max(len(branch.earlier) for branch in branches), 2, SEQ_LEN), np.int32)
    for branch in branches:
        own = np.arange(branch.at, min(branch.at + branch.length, SEQ_LEN))
        seen[-1, 0, own], seen[-1, 1, own] = branch.at, own + 1
        for level, bounds in enumerate(branch.earlier):
            seen[level][:, own] = np.array(bounds)[:, None]
    return seen


def documents(random: np.random.Generator) -> np.ndarray:
    """Log-normal lengths, with median 8,192 and σ 1.2."""
    lengths = random.lognormal(np.log(8192), 1.2, size=1000).astype(int) + 1
    return seen_in(lengths, 0 * lengths)


def agent(random: np.random.Generator) -> np.ndarray:
    """A trunk of 4,096, and then turns with 64 to 1,024 tokens each of reasoning, of answer and from a tool."""
    reasoning, answer, tool = random.integers(64, 1025, (3, 200))
    forks = 4096 + np.cumsum(answer + tool) - (answer + tool)
    turns = np.searchsorted(forks + np.cumsum(reasoning + answer), SEQ_LEN) + 1
    return seen_in((forks + reasoning + answer)[:turns], np.r_[0, forks[: turns - 1]])


def groups(random: np.random.Generator) -> np.ndarray:
    """Prompts of 4,096 to 65,536 tokens, each with 8 completions of 512 to 8,192."""
    prompts = random.integers(4096, 65537, (16, 1))
    return seen_in((prompts + random.integers(512, 8193, (16, 8))).ravel(), (prompts * (np.arange(8) > 0)).ravel())


def touched(ranges: Ranges, query_tile: int, key_tile: int) -> int:
    """The tiles in which some query sees some key, counted without the kernel's help."""
    (start,), (end,) = ranges
    live = np.flatnonzero(start < end)
    edges = np.zeros((len(start) // query_tile, len(start) // key_tile + 1), int)
    np.add.at(edges, (live // query_tile, start[live] // key_tile), 1)
    np.add.at(edges, (live // query_tile, -(-end[live] // key_tile)), -1)
    return int((edges.cumsum(1) > 0).sum())


@jax.jit(static_argnums=0)
def plans(layout: Layout, bounds: jax.Array, rank: int, hop: int) -> tuple[Ranges, jax.Array]:
    index = layout.index(jnp.asarray(rank))[None]
    ranges = Ranges(*(layout.count_before(x[index], (rank - hop) % layout.ranks) for x in bounds))
    loops = (
        jnp.stack(key_tiles(ranges, OWNED, STREAMED), -1),
        query_plan(ranges, STREAMED, OWNED, layout.local_len // OWNED),
    )
    return ranges, jnp.stack([(plan[..., -1] - plan[..., 0]).sum() for plan in loops])


def count(layout: Layout, seen: np.ndarray) -> tuple[Counted, Counted]:
    """For the forward and dq programs, and for the dk/dv program."""
    visited, least = np.zeros((layout.ranks, layout.ranks, 2)), np.zeros(2)
    for level, rank, hop in np.ndindex(len(seen), layout.ranks, layout.ranks):
        ranges, tiles = jax.device_get(plans(layout, seen[level], rank, hop))
        visited[rank, hop] += tiles
        least += touched(ranges, OWNED, STREAMED), touched(ranges, STREAMED, OWNED)
    balance, excess = visited.sum(1).mean(0) / visited.max(0).sum(0), visited.sum((0, 1)) / least
    return Counted(balance[0], excess[0]), Counted(balance[1], excess[1])


def main() -> None:
    ours, zigzag = Layout.fit(SEQ_LEN, RANKS, TritonKernel.tile), Layout(SEQ_LEN, RANKS, SEQ_LEN // RANKS // 2)
    cases: dict[str, tuple[Layout, Callable[[np.random.Generator], np.ndarray]]] = {
        "documents": (ours, documents),
        "documents, in a zigzag": (zigzag, documents),
        "an agent's tree": (ours, agent),
        "GRPO groups": (ours, groups),
    }
    print("| Rows | Program | Balance, mean (worst row) | Visited ÷ touched, worst row |\n|---|---|---|---|")
    for name, (layout, row) in cases.items():
        rows = np.array([count(layout, row(np.random.default_rng(seed))) for seed in range(20)])
        for program, (balance, excess) in zip(("forward, dq", "dk/dv"), rows.transpose(1, 2, 0), strict=True):
            print(f"| {name} | {program} | {balance.mean():.3f} ({balance.min():.3f}) | {excess.max():.3f} |")


if __name__ == "__main__":
    main()
