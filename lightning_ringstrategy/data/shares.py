"""A rank's share of an epoch. It is pure, so every rank can work out any rank's."""

from collections.abc import Sequence
from typing import Literal, TypeVar

T = TypeVar("T")

Ending = Literal["uneven", "pad", "drop"]


def share(order: Sequence[T], position: int, rank: int, ranks: int, ending: Ending) -> list[T]:
    """The ranks take turns through the epoch's `order`, from `position` on.

    If the last turn is short, it stays "uneven", is filled up from the epoch's start as
    DistributedSampler would ("pad"), or is left out ("drop").
    """
    left = max(0, len(order) - position)
    taken = left + {"uneven": 0, "pad": -left % ranks, "drop": -(left % ranks)}[ending]
    return [order[index % len(order)] for index in range(position + rank, position + taken, ranks)]
