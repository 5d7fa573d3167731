"""From every rank's timings to the figures of the run. They need no common clock.

Ranks keep step, so a slow rank's steps are no longer than the others'. It just waits less.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lightning_ringstrategy.profiling.recording import Timings

MILLISECOND = 1e6

# A rank is slow if it is behind by all of these.
_LEAST_SLOWDOWN = 0.1
_LEAST_LAG = MILLISECOND
_STANDARD_ERRORS = 3


class Laggard(NamedTuple):
    rank: int
    slowdown: float  # 0.3 if its own work takes 30% longer than that of the ranks that wait
    lag: float  # nanoseconds a step
    loading_lag: float  # the part ahead of training_step


class Tally:
    """Sums over steps, in nanoseconds and bytes."""

    def __init__(self, ranks: int) -> None:
        self.steps = 0
        self.time = self.exposed = 0.0  # means over the ranks
        self.transfer = self.transfer_exposed = 0
        self.buckets = self.payload = 0
        self.sent = [0] * ranks
        self._work = [0] * ranks
        self._loading = [0] * ranks
        self._scatter = [0.0] * ranks  # squared distances from each step's mean work

    def add(self, everyones: Sequence[Timings]) -> None:
        first, ranks = everyones[0], len(everyones)
        self.steps += len(first.times)
        self.buckets += first.buckets
        self.payload += first.payload
        # The last rank to arrive waits for nobody, so its time is that of the transfer alone.
        waits = zip(*(own.bucket_waits for own in everyones), strict=True)
        times = zip(*(own.bucket_times for own in everyones), strict=True)
        self.transfer_exposed += sum(map(min, waits))
        self.transfer += sum(map(min, times))

        works = [[t - w for t, w in zip(own.times, own.waits, strict=True)] for own in everyones]
        means = [sum(step) / ranks for step in zip(*works, strict=True)]
        for rank, (own, work) in enumerate(zip(everyones, works, strict=True)):
            self.time += sum(own.times) / ranks
            self.exposed += sum(own.waits) / ranks
            self.sent[rank] += own.sent
            self._loading[rank] += own.loading
            self._work[rank] += sum(work)
            self._scatter[rank] += math.dist(work, means) ** 2

    @property
    def overlap(self) -> float:
        return max(0.0, 1 - self.transfer_exposed / self.transfer)

    @property
    def megabytes_a_second(self) -> float:
        return self.payload / self.transfer * 1e3

    def laggards(self) -> list[Laggard]:
        """The ranks that the others wait for, slowest first."""
        steps, ranks = self.steps, len(self._work)
        if ranks == 1:
            return []
        work = [total / steps for total in self._work]
        order = sorted(range(ranks), key=work.__getitem__)
        cut = max(range(1, ranks), key=lambda at: work[order[at]] - work[order[at - 1]])
        usual = fmean(work[rank] for rank in order[:cut])
        usual_loading = fmean(self._loading[rank] for rank in order[:cut])
        found, mean = [], fmean(work)
        for rank in reversed(order[cut:]):
            # One hiccup, or ranks that take turns at being last, leave a wide scatter.
            distance = work[rank] - mean
            variance = max(0.0, self._scatter[rank] / steps - distance**2)
            steady = distance > _STANDARD_ERRORS * math.sqrt(variance / max(steps - 1, 1))
            lag = work[rank] - usual
            if steady and lag > max(_LEAST_SLOWDOWN * usual, _LEAST_LAG):
                loading_lag = (self._loading[rank] - usual_loading) / steps
                found.append(Laggard(rank, lag / usual, lag, loading_lag))
        return found

    def figures(self) -> dict[str, float]:
        """For loggers. docs/profiling.md defines them."""
        slowest = next(iter(self.laggards()), Laggard(-1, 0.0, 0.0, 0.0))
        figures = {
            "step_ms": self.time / self.steps / MILLISECOND,
            "exposed_ms": self.exposed / self.steps / MILLISECOND,
            "transfer_exposed_ms": self.transfer_exposed / self.steps / MILLISECOND,
            "payload_bytes": self.payload / self.steps,
            "slowest_rank": float(slowest.rank),
            "slowdown": slowest.slowdown,
        }
        if any(self.sent):
            figures["wire_bytes"] = max(self.sent) / self.steps
        if self.transfer:
            figures |= {"overlap": self.overlap, "bandwidth_mb_s": self.megabytes_a_second}
        return {f"ring/{name}": value for name, value in figures.items()}
