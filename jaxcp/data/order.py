"""The order of the rows. A checkpoint stores only the seed, so a continued run relies on this never changing."""

from functools import cache
from importlib.metadata import version

import grain

from jaxcp.errors import UserError

# What every release of jaxcp has given: for a count of rows and a seed, the rows in `_places`. Grain's shuffle is a
# cipher whose width depends on the count, and whose key depends on the seed and the epoch.
_KNOWN = {
    (23, 42): [14, 18, 1, 2, 20],
    (1000, 1): [733, 7, 346, 833, 973],
    (2**16, 7): [8812, 17398, 20879, 39611, 3648],
    (1_000_003, 42): [42268, 341132, 909093, 366320, 279667],
    (2**31, 2**32 - 1): [503722993, 258372712, 1413108653, 525226579, 1365453569],
}


def row_order(count: int, seed: int | None) -> grain.MapDataset:
    """Place `epoch * count + n` holds the epoch's row `n`. With a seed, each epoch has an order of its own."""
    rows = grain.MapDataset.range(count)
    if seed is None:
        return rows
    # Grain's cipher is one bit too narrow for 4ⁿ + 1 rows, from 65,537 on. It then gives an epoch's last place the
    # row of its first, and never gives the last row.
    is_too_narrow = count > 2**16 and 4 ** ((count - 1).bit_length() // 2) == count - 1
    shuffled = rows.shuffle(seed)
    return (
        shuffled.map_with_index(lambda at, row: count - 1 if at % count == count - 1 else row)
        if is_too_narrow
        else shuffled
    )


@cache
def require_known_shuffle() -> None:
    """Grain doesn't promise that its next release shuffles as this one does."""
    for (count, seed), known in _KNOWN.items():
        order = row_order(count, seed)
        if [order[place] for place in _places(count)] != known:
            raise UserError(
                f"Grain {version('grain')} shuffles rows in another order than jaxcp expects, so a continued run would "
                "repeat some rows and skip others. Install a release that jaxcp knows: pip install grain==0.2.19"
            )


def _places(count: int) -> tuple[int, ...]:
    return 0, 1, count - 1, count, 2 * count + 1
