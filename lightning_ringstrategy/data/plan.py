"""Which rank has which rows at each step of an epoch, given its order. It does no communication."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from lightning_ringstrategy.data.shares import Shares, counts, equal, share

# One pass over a sampler. An item is a sample's key, or a whole batch.
Order = Sequence[Any] | Tensor


@dataclass(frozen=True)
class Batching:
    """How a loader's items make global batches."""

    ranks: int  # a global batch is for so many, however many split it
    batch_size: int | None  # None if an item is a whole batch
    drop_last: bool
    can_join: bool = False  # such an item lists its rows

    @property
    def size(self) -> int:
        return self.ranks * (self.batch_size or 1)

    def steps(self, items: int) -> int:
        return items // self.size if self.drop_last else -(-items // self.size)


class Track:
    """One loader's global batches, from item `start` on. A cycled loader has several passes."""

    def __init__(self, batching: Batching, start: int = 0) -> None:
        self.batching, self.start = batching, start
        self.passes: list[Order] = []
        self._steps = [0]  # before each pass, and after the last
        self._items = [0]

    @property
    def steps(self) -> int:
        return self._steps[-1]

    @property
    def first_steps(self) -> int:
        return self._steps[1]

    def add(self, order: Order) -> None:
        left = max(0, len(order) - max(0, self.start - self._items[-1]))
        self.passes.append(order)
        self._steps.append(self.steps + self.batching.steps(left))
        self._items.append(self._items[-1] + len(order))

    def position(self, step: int) -> int:
        """How many items come before a step."""
        return self._items[-1] if step >= self.steps else self._find(step)[1]

    def at(self, step: int) -> Order:
        if step >= self.steps:
            return ()
        number, position = self._find(step)
        begin = position - self._items[number]
        return self.passes[number][begin : begin + self.batching.size]

    def _find(self, step: int) -> tuple[int, int]:
        number = bisect_right(self._steps, step) - 1
        first = max(self.start, self._items[number])
        return number, first + (step - self._steps[number]) * self.batching.size


@dataclass(frozen=True, kw_only=True)
class Rules:
    rank: int
    ranks: int
    shares: Shares | None = None
    mode: str = "max_size"  # a CombinedLoader's
    may_idle: bool = True  # not if the rank reads other loaders in the same step
    equal_parts: bool = False  # a rank's loss is a mean, and counts alike for all of its loaders
    in_blocks: bool = False  # of one loader, so that the ranks' batches follow each other in order
    needs_pairs: bool = False  # batch norm cannot train on one row


@dataclass
class Plan:
    """Loaders that are read together, as one process would. Rank 0 has rows at every step."""

    tracks: list[Track]
    steps: int
    rules: Rules
    unread: int = 0  # the steps from this one on have not gone to a loader
    _switches: list[tuple[int, Shares]] = field(default_factory=list)

    def batches(self, loader: int) -> Iterator[Any]:
        """This rank's, without the steps at which it has none."""
        for step in range(self.steps):
            batches = self._global(step)
            if places := self._places(step, batches, self.rules.rank)[loader]:
                self.unread = max(self.unread, step + 1)
                keys = _keys(batches[loader])
                own = [keys[place] for place in places]
                yield own if self._by_rows[loader] else own[0]

    def shares(self, step: int) -> Shares:
        later = (shares for first, shares in reversed(self._switches) if first <= step)
        return next(later, self.rules.shares) or equal(self.rules.ranks)

    def switch(self, step: int, shares: Shares) -> None:
        """To other shares, from that step on. The same ranks have rows as before."""
        assert step >= self.unread
        self._switches.append((step, shares))

    def counts(self, shares: Shares) -> list[int]:
        """The proportions in which those shares would split the first batch."""
        return counts(_units(self._global(0)), shares, 1 + self.rules.needs_pairs)

    def has_rows(self, step: int) -> bool:
        if step < self._full or step >= self.steps:
            return step < self.steps
        return any(self._places(step, self._global(step), self.rules.rank))

    def is_even(self, step: int) -> bool:
        """Whether all ranks have as many rows."""
        batches, ranks = self._global(step), self.rules.ranks
        return (
            all(len(items) % ranks == 0 for items in batches)
            and all(len(set(map(_rows, items))) <= 1 for items in self._whole(batches))
            and len({self.weight(step, rank) for rank in range(ranks)}) == 1
        )

    def weight(self, step: int, rank: int) -> float:
        """In proportion to that rank's rows. In a full batch, the ranks' mean is 1."""
        rules = self.rules
        if not rules.may_idle or (step < self._full and self.is_usual):
            return 1.0
        batches = self._global(step)
        if not any(places := self._places(step, batches, rank)):
            return 0.0
        if whole := self._whole(batches):
            rows = list(map(_rows, max(whole, key=len)))
            return rows[rank] * len(rows) / (sum(rows) or 1)
        number = next(number for number, own in enumerate(places) if own)
        batching = self.tracks[number].batching
        full = batching.size if batching.batch_size else len(batches[number])
        return len(places[number]) * rules.ranks / full

    @cached_property
    def is_usual(self) -> bool:
        """Whether a full batch gives each rank its `batch_size`, or one whole batch."""
        rules = self.rules
        return not rules.shares and all(x.batching.ranks == rules.ranks for x in self.tracks)

    @cached_property
    def takes_shares(self) -> bool:
        return self.rules.may_idle and all(self._by_rows)

    @cached_property
    def full_steps(self) -> int:
        """So many at the start give every rank its full share of each loader."""
        units = math.gcd(*(track.batching.size for track in self.tracks))
        if units < self.rules.ranks or (len(self.tracks) > 1 and any(self._joins)):
            return 0
        return min((len(x.passes[0]) - x.start) // x.batching.size for x in self.tracks)

    @cached_property
    def _full(self) -> int:
        """So many steps at the start have full batches of samples, and need no working out."""
        return self.full_steps if all(x.batching.batch_size for x in self.tracks) else 0

    @cached_property
    def _joins(self) -> list[bool]:
        """For each loader, whether a step's whole batches are joined, and their rows dealt out."""
        rules = self.rules
        for_shares = bool(rules.shares) and rules.may_idle and len(self.tracks) == 1
        batchings = (track.batching for track in self.tracks)
        return [x.can_join and (for_shares or x.ranks != rules.ranks) for x in batchings]

    @cached_property
    def _by_rows(self) -> list[bool]:
        pairs = zip(self.tracks, self._joins, strict=True)
        return [bool(track.batching.batch_size) or joins for track, joins in pairs]

    def _global(self, step: int) -> list[Order]:
        pairs = zip((track.at(step) for track in self.tracks), self._joins, strict=True)
        return [list(chain(*map(_keys, items))) if joins else items for items, joins in pairs]

    def _whole(self, batches: list[Order]) -> list[Order]:
        pairs = zip(batches, self._by_rows, strict=True)
        return [items for items, by_rows in pairs if not by_rows and len(items)]

    def _places(self, step: int, batches: list[Order], rank: int) -> list[Sequence[int]]:
        rules, sizes, whole = self.rules, list(map(len, batches)), self._whole(batches)
        if rules.may_idle and not whole:
            # A rank has one weight, so it needs the same proportion of every loader's batch.
            units, shares = _units(batches), self.shares(step)
            if rules.needs_pairs and rules.ranks < units < 2 * rules.ranks:
                shares = shares if step < self.full_steps else shares[: units // 2]
            # Blocks mix the fewest of a batch sampler's batches.
            least, blocks = 1 + rules.needs_pairs, rules.in_blocks or any(self._joins)
            if rank >= len(shares):
                return [()] * len(sizes)
            return [share(x, rank, shares, units, least=least, in_blocks=blocks) for x in sizes]
        # Which ranks have rows is given. What does not split among them goes to each of them.
        ranks = max(map(len, whole)) if rules.may_idle else rules.ranks
        places: list[Sequence[int]] = []
        for size, by_rows in zip(sizes, self._by_rows, strict=True):
            if rank >= ranks or not size:
                places.append(())
            elif not by_rows:
                places.append([rank % size])
            elif size < ranks or (size % ranks and rules.equal_parts):
                places.append(range(size))
            else:
                places.append(share(size, rank, equal(ranks)))
        return places


def _units(batches: list[Order]) -> int:
    return math.gcd(*map(len, batches)) or 1


def _keys(items: Order) -> Sequence[Any]:
    return items.tolist() if isinstance(items, Tensor) else items


def _rows(item: Any) -> int:
    """Any other key stands for a batch that the data set has made, and all of those count alike."""
    return len(item) if isinstance(item, list | range | np.ndarray | Tensor) else 1
