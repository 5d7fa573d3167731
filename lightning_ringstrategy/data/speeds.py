"""Makes shares from the ranks' compute times. It does no communication."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from operator import mul, truediv
from statistics import geometric_mean, quantiles

from lightning_ringstrategy.data.shares import Shares, equal
from lightning_ringstrategy.parallel.record import Pace

# Batches are timed in spans. A few show a large change soon, and many a small one amid noise.
_FEW_SPANS, _MANY_SPANS = 8, 64
_LEAST_SECONDS = 0.05  # of a span, or a host's hiccup would fill several
_MOST_STRETCH = 16  # spans double when a change is taken back, and halve after many without one
_LEAST_GAIN = 0.05
_ERRORS = 2  # about so many standard errors of a median


class Speeds:
    """Every rank feeds its own the same numbers, so all come to the same shares."""

    def __init__(self, ranks: int) -> None:
        self.shares = equal(ranks)
        self._paces: list[Sequence[Pace]] = []  # of the span so far
        self._seconds = 0.0  # their slowest ranks'
        self._spans: deque[list[float]] = deque(maxlen=_MANY_SPANS)  # each rank's time for a row
        self._stretch = 1
        self._quiet = 0
        self._move = [0] * ranks  # the rows that each gained by the last change

    def add(self, paces: Sequence[Pace], counts: Callable[[Shares], list[int]]) -> None:
        """Takes each rank's pace. `counts` gives the rows that shares make of a usual batch."""
        self._paces.append(paces)
        self._seconds += max(pace.seconds for pace in paces)
        if len(self._paces) < self._stretch or self._seconds < self._stretch * _LEAST_SECONDS:
            return
        times = list(map(_seconds_a_row, zip(*self._paces, strict=True)))
        usual = geometric_mean(times)  # a batch may be hard on all ranks alike
        self._spans.append([time / usual for time in times])
        self._paces, self._seconds = [], 0.0
        self._quiet += 1
        if self._quiet % _MANY_SPANS == 0:
            self._stretch = max(1, self._stretch // 2)
        if len(self._spans) >= _FEW_SPANS:
            self._consider(list(self._spans)[-_FEW_SPANS:], counts)
        if len(self._spans) == _MANY_SPANS and self._quiet % _FEW_SPANS == 0:
            self._consider(self._spans, counts)

    def _consider(
        self, spans: Sequence[list[float]], counts: Callable[[Shares], list[int]]
    ) -> None:
        """A new split must be faster even if every rank's time is off to its disadvantage."""
        quartiles = [quantiles(own) for own in zip(*spans, strict=True)]
        times = [middle for _, middle, _ in quartiles]
        doubts = [(high / low) ** (_ERRORS / math.sqrt(len(spans))) for low, _, high in quartiles]
        shares = tuple(1 / time for time in times)
        old, new = counts(self.shares), counts(shares)
        old_at_best = max(map(mul, old, map(truediv, times, doubts)))
        if max(map(mul, new, map(mul, times, doubts))) > (1 - _LEAST_GAIN) * old_at_best:
            return
        move = [after - before for before, after in zip(old, new, strict=True)]
        if sum(map(mul, move, self._move)) < 0:
            self._stretch = min(2 * self._stretch, _MOST_STRETCH)
        self.shares, self._move, self._quiet = shares, move, 0
        self._spans.clear()


def _seconds_a_row(paces: Sequence[Pace]) -> float:
    return max(1e-9, sum(pace.seconds for pace in paces)) / sum(pace.rows for pace in paces)
