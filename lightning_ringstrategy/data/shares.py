"""A rank's share of a global batch. It is pure, so every rank can work out any rank's."""

from collections.abc import Sequence


def share(size: int, rank: int, ranks: int, units: int | None = None) -> Sequence[int]:
    """The places that `rank` takes in a global batch of `size` items. The ranks take turns.

    With `units`, they take turns through that many equal parts of it. Batches that are cut into
    the same number of units are split in the same proportions.
    """
    if units is None or units == size or units % ranks == 0:
        return range(rank, size, ranks)
    return [place for place in range(size) if place % units % ranks == rank]


def block(size: int, rank: int, ranks: int) -> Sequence[int]:
    """As many places as `share` gives, but side by side."""
    each, more = divmod(size, ranks)
    return range(rank * each + min(rank, more), (rank + 1) * each + min(rank + 1, more))
