"""A rank's share of a global batch. It is pure, so every rank can work out any rank's."""

import math
from collections.abc import Sequence
from functools import lru_cache

# A positive number for each rank. Only their proportions count.
Shares = tuple[float, ...]


def equal(ranks: int) -> Shares:
    return (1.0,) * ranks


@lru_cache(256)
def share(
    size: int,
    rank: int,
    shares: Shares,
    units: int | None = None,
    *,
    least: int = 1,
    in_blocks: bool = False,
) -> Sequence[int]:
    """The places that `rank` takes in a global batch of `size` items.

    The ranks take turns until each has its count, or with `in_blocks` take theirs side by side.
    With `units`, they do so in each stretch of that many. Batches that are cut by the same units
    are split in the same proportions.
    """
    units = units or size
    taken = counts(units, shares, least)
    own: Sequence[int] = range(rank, units, len(shares))
    if in_blocks:
        own = range(sum(taken[:rank]), sum(taken[: rank + 1]))
    elif len(set(shares)) > 1:
        own = tuple(
            sum(min(count, turn + (other < rank)) for other, count in enumerate(taken))
            for turn in range(taken[rank])
        )
    if units == size:
        return own
    return tuple(start + place for start in range(0, size, units) for place in own)


def counts(size: int, shares: Shares, least: int = 1) -> list[int]:
    """How many items each rank takes, so that with `shares` for speeds the last is done soonest.

    Each has `least` if there are enough. Which ranks have any does not depend on the shares.
    """
    ranks = range(len(shares))
    each, more = divmod(size, len(shares))
    if not each or len(set(shares)) == 1:
        return [each + (rank < more) for rank in ranks]
    least, total = min(least, each), math.fsum(shares)
    spare = size - least * len(shares)
    taken = [max(least, int(own / total * spare)) for own in shares]
    for _ in range(size - sum(taken)):
        taken[min(ranks, key=lambda rank: (taken[rank] + 1) / shares[rank])] += 1
    return taken
