"""Finds where ranks differ, and which of them are at fault."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from lightning_ringstrategy.errors import MismatchError


def sides(values: Sequence[Hashable]) -> list[list[int]]:
    """The ranks that share each value, the largest side first."""
    holders: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, value in enumerate(values):
        holders[value].append(rank)
    return sorted(holders.values(), key=len, reverse=True)


def at_fault(values: Sequence[Hashable]) -> list[int]:
    """The ranks outside the majority. With no majority, all of them."""
    largest, *others = sides(values)
    if 2 * len(largest) <= len(values):
        others.append(largest)
    return sorted(rank for side in others for rank in side)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}"


def expect_same(values: Sequence[Hashable], what: str, advice: str) -> None:
    """`values` has every rank's, so every rank raises the same."""
    if len(groups := sides(values)) > 1:
        width = max(len(name_ranks(side)) for side in groups)
        lines = "".join(f"  {name_ranks(side):{width}}  {values[side[0]]}\n" for side in groups)
        raise MismatchError(f"ranks disagree on {what}\n{lines}{advice}", at_fault(values))
