"""Which rank has which rows at each step of an epoch, given its order. It does no communication."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from lightning_ringstrategy.data.shares import block, share

# One pass over a sampler. An item is a sample's key, or a whole batch.
Order = Sequence[Any] | Tensor


@dataclass(frozen=True)
class Batching:
    """How a loader's items make global batches."""

    ranks: int
    batch_size: int | None  # None if an item is a whole batch
    drop_last: bool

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
    mode: str = "max_size"  # a CombinedLoader's
    may_idle: bool = True  # not if the rank reads other loaders in the same step
    equal_parts: bool = False  # a rank's loss is a mean, and counts alike for all of its loaders
    in_blocks: bool = False  # of one loader, so that the ranks' batches follow each other in order
    needs_pairs: bool = False  # batch norm cannot train on one row


@dataclass(frozen=True)
class Plan:
    """Loaders that are read together, as one process would. Rank 0 has rows at every step."""

    tracks: list[Track]
    steps: int
    rules: Rules

    def batches(self, loader: int) -> Iterator[Any]:
        """This rank's, without the steps at which it has none."""
        track, rules = self.tracks[loader], self.rules
        full, size = min(max(0, self._full), self.steps), track.batching.size
        usual = (block if rules.in_blocks else share)(size, rules.rank, rules.ranks)
        for begin in range(track.start, track.start + full * size, size):
            keys = _keys(track.passes[0][begin : begin + size])
            yield [keys[place] for place in usual]
        for step in range(full, self.steps):
            batches = self._global(step)
            if places := self._places(batches)[loader]:
                keys = _keys(batches[loader])
                own = [keys[place] for place in places]
                yield own if track.batching.batch_size else own[0]

    def has_rows(self, step: int) -> bool:
        return step < self.steps and (step < self._full or any(self._places(self._global(step))))

    def is_even(self, step: int) -> bool:
        """Whether all ranks have as many rows."""
        batches = self._global(step)
        return all(len(items) % self.rules.ranks == 0 for items in batches) and all(
            len(set(map(_rows, items))) <= 1 for items in self._whole(batches)
        )

    def weight(self, step: int) -> float:
        """In proportion to this rank's rows, and 1 in a full batch."""
        if step < self._full:
            return 1.0
        batches = self._global(step)
        if not self.rules.may_idle or not any(places := self._places(batches)):
            return 1.0
        if whole := self._whole(batches):
            rows = list(map(_rows, max(whole, key=len)))
            return rows[self.rules.rank] * len(rows) / (sum(rows) or 1)
        own, track = next(pair for pair in zip(places, self.tracks, strict=True) if pair[0])
        return len(own) / (track.batching.batch_size or 1)

    @cached_property
    def full_steps(self) -> int:
        """So many at the start give every rank its full share of each loader."""
        return min((len(x.passes[0]) - x.start) // x.batching.size for x in self.tracks)

    @cached_property
    def _full(self) -> int:
        """So many steps at the start have full batches of samples, and need no working out."""
        return self.full_steps if all(x.batching.batch_size for x in self.tracks) else 0

    def _global(self, step: int) -> list[Order]:
        return [track.at(step) for track in self.tracks]

    def _whole(self, batches: list[Order]) -> list[Order]:
        pairs = zip(batches, self.tracks, strict=True)
        return [items for items, track in pairs if len(items) and not track.batching.batch_size]

    def _places(self, batches: list[Order]) -> list[Sequence[int]]:
        rules, sizes, whole = self.rules, list(map(len, batches)), self._whole(batches)
        if rules.in_blocks and not whole:
            return [block(size, rules.rank, rules.ranks) for size in sizes]
        if rules.may_idle and not whole:
            # A rank has one weight, so it needs the same proportion of every loader's batch.
            units, ranks = math.gcd(*sizes) or 1, rules.ranks
            if rules.needs_pairs and ranks < units < 2 * ranks:
                ranks = units // 2
            return [share(x, rules.rank, ranks, units) if rules.rank < ranks else () for x in sizes]
        # Which ranks have rows is given. What does not split among them goes to each of them.
        ranks = max(map(len, whole)) if rules.may_idle else rules.ranks
        places: list[Sequence[int]] = []
        for size, track in zip(sizes, self.tracks, strict=True):
            if rules.rank >= ranks or not size:
                places.append(())
            elif not track.batching.batch_size:
                places.append([rules.rank % size])
            elif size < ranks or (size % ranks and rules.equal_parts):
                places.append(range(size))
            else:
                places.append(share(size, rules.rank, ranks))
        return places


def _keys(items: Order) -> Sequence[Any]:
    return items.tolist() if isinstance(items, Tensor) else items


def _rows(item: Any) -> int:
    """Any other key stands for a batch that the data set has made, and all of those count alike."""
    return len(item) if isinstance(item, list | range | np.ndarray | Tensor) else 1
