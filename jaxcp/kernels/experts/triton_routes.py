"""The GPU programs that group the tokens' choices by expert, and that sum each token's results afterwards.

    rows    │ expert 0       ··│ ······ │ expert 2             ···│ expert 3 ·│ ··········· │
    tiles   │    0    │    0   │  none  │    2    │    2   │   2  │     3     │ none │ none │

Each expert's rows are filled up to whole tiles, so that a tile meets one expert's weights. Its first tile follows from
the number of choices of earlier experts alone. That leaves some tiles unused, and lets one launch do all the sorting.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(128)  # rows
NONE = tl.constexpr(-1)


@triton.jit
def route(
    choices: tl.tensor, count: tl.tensor, tiles: tl.tensor, of_row: tl.tensor, of_tile: tl.tensor, spans: tl.tensor,
    STREAMED: tl.constexpr,
) -> None:  # fmt: skip
    """A block finds one expert's choices, in their order.

    `of_row` gets each row's choice, counted through all tokens. `of_tile` gets each tile's expert, and `spans` each
    expert's first row and the one after its last.
    """
    expert, experts, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, STREAMED)
    earlier = tl.zeros([STREAMED], tl.int32)
    for at in range(0, count, STREAMED):
        earlier += (tl.load(choices + at + lane, at + lane < count, experts) < expert).to(tl.int32)
    before = tl.sum(earlier)
    first = before // TILE + expert

    end = first * TILE
    for at in range(0, count, STREAMED):
        own = (tl.load(choices + at + lane, at + lane < count, experts) == expert).to(tl.int32)
        tl.store(of_row + end + tl.cumsum(own, 0) - 1, at + lane, own == 1)
        end += tl.sum(own)
    tl.store(spans + 2 * expert, first * TILE)
    tl.store(spans + 2 * expert + 1, end)

    used, filling = (end + (TILE - 1)) // TILE, end + tl.arange(0, TILE)
    tl.store(of_row + filling, NONE, filling < used * TILE)
    stop = tl.where(expert == experts - 1, tiles, (before + end - first * TILE) // TILE + expert + 1)
    for at in range(first, stop, STREAMED):
        tl.store(of_tile + at + lane, tl.where(at + lane < used, expert, NONE), at + lane < stop)


@triton.jit
def sum_choices(
    choices: tl.tensor, parts: tl.tensor, drouting_parts: tl.tensor, tokens: tl.tensor, out: tl.tensor,
    drouting: tl.tensor, S: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each token's sum of `parts`, and in the backward pass its row of `drouting`.

    Nothing is read for a choice of no expert. Under expert parallelism most choices are such.
    """
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows = rows.to(tl.int64)[:, None]
    inside, total = columns[None, :] < S.width, tl.zeros([ROWS, COLUMNS], tl.float32)
    for number in tl.static_range(tl.constexpr(S.top_k)):
        choice = rows * S.top_k + number
        real = tl.load(choices + choice, rows < tokens, S.experts) < S.experts
        total += tl.load(parts + choice * S.width + columns[None, :], real & inside, 0.0).to(tl.float32)
    tl.store(out + rows * S.width + columns[None, :], total, (rows < tokens) & inside)

    if drouting is not None:  # noqa: SIM102 (the first is decided when it compiles)
        if tl.program_id(1) == 0:
            experts, strips = tl.arange(0, S.experts_tile)[None, :], tl.arange(0, S.strips_tile)[None, :]
            by_expert = tl.zeros([ROWS, S.experts_tile], tl.float32)
            for turn in range(S.top_k):
                at = rows * S.top_k + turn
                expert = tl.load(choices + at, rows < tokens, S.experts)
                found = tl.load(drouting_parts + at * S.strips + strips, (expert < S.experts) & (strips < S.strips), 0)
                by_expert += tl.where(experts == expert, tl.sum(found, 1)[:, None], 0.0)
            tl.store(drouting + rows * S.experts + experts, by_expert, (rows < tokens) & (experts < S.experts))
