"""Puts every rank's times on rank 0's clock.

No rank leaves an all-reduce before another has entered it. Each one thus bounds the offset between
two clocks from both sides, however late either rank is.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_ringstrategy.parallel.exchange import Exchange

_ROUNDS = 8

Rounds = list[tuple[int, int]]  # when a rank entered and left each


class Fix(NamedTuple):
    """At `time` on a rank's clock, rank 0's was ahead by between `low` and `high` nanoseconds."""

    time: int
    low: int
    high: int


def time_rounds(exchange: Exchange, now: Callable[[], int]) -> Rounds:
    token, rounds = torch.zeros(1, dtype=torch.int32, device=exchange.device), []
    for _ in range(_ROUNDS):
        entered = now()
        dist.all_reduce(token, group=exchange.group)
        token.cpu()  # waits for a device
        rounds.append((entered, now()))
    return rounds


def fixes_from(everyones: Sequence[Rounds], machines: Sequence[str]) -> list[Fix]:
    """One for each rank. Ranks of one machine share theirs, unless their clocks prove to differ."""
    fixes = []
    for own in everyones:
        pairs = list(zip(everyones[0], own, strict=True))
        low = max(entered - left for (entered, _), (_, left) in pairs)
        high = min(left - entered for (_, left), (entered, _) in pairs)
        fixes.append(Fix(own[-1][1], *sorted((low, high))))  # drift may cross the two
    fixes[0] = fixes[0]._replace(low=0, high=0)
    for machine in set(machines):
        mates = [rank for rank, other in enumerate(machines) if other == machine]
        low, high = max(fixes[r].low for r in mates), min(fixes[r].high for r in mates)
        if low <= high:
            for rank in mates:
                fixes[rank] = Fix(fixes[mates[0]].time, low, high)
    return fixes


class Clock:
    """One rank's. A line through its fixes gives the drift, and is bent to stay within each."""

    def __init__(self, fixes: Sequence[Fix]) -> None:
        self._times = [fix.time for fix in fixes]
        # Relative to the first, as a float cannot hold the nanoseconds of a long uptime.
        times = [fix.time - fixes[0].time for fix in fixes]
        middles = [(fix.low + fix.high) // 2 - fixes[0].low for fix in fixes]
        weights = [(fix.high - fix.low + 1) ** -2.0 for fix in fixes]
        time, middle = _mean(times, weights), _mean(middles, weights)
        spread = _mean([(t - time) ** 2 for t in times], weights)
        products = [(t - time) * (m - middle) for t, m in zip(times, middles, strict=True)]
        drift = _mean(products, weights) / spread if spread else 0.0
        line = (fixes[0].low + round(middle + drift * (t - time)) for t in times)
        self._offsets = [min(max(at, f.low), f.high) for at, f in zip(line, fixes, strict=True)]
        self.error = max(
            max(at - fix.low, fix.high - at) for at, fix in zip(self._offsets, fixes, strict=True)
        )

    def on_rank_0(self, time: int) -> int:
        times, offsets = self._times, self._offsets
        after = bisect_right(times, time)
        if not 0 < after < len(times):
            return time + offsets[-1 if after else 0]
        start, offset = times[after - 1], offsets[after - 1]
        return time + offset + (offsets[after] - offset) * (time - start) // (times[after] - start)


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return math.fsum(x * w for x, w in zip(values, weights, strict=True)) / math.fsum(weights)
