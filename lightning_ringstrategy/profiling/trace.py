"""Brings every rank's events to rank 0 as the run goes, so that it can write them on its own."""

import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.bootstrap.launch_info import machine
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.profiling import chrome, clocks
from lightning_ringstrategy.profiling.recording import EVENT

MOST_EVENTS = 500_000  # of all ranks together; the latest are kept

# Collections are a second apart, or so many times their own length if that is more.
_INTERVAL_NS = 10**9
_INTERVAL_LENGTHS = 200
_MOST_GROWTH = 4  # of the steps from one to the next


class _Instalment(NamedTuple):
    events: list[bytes]  # by rank, all from before the fixes
    fixes: list[clocks.Fix]


class Trace:
    def __init__(
        self, path: Path, exchange: Exchange, recorder: _core.Recorder, hosts: Sequence[str]
    ) -> None:
        self.share = MOST_EVENTS // exchange.size  # what a rank keeps between collections
        self.due = 0  # the step after which to collect next; the same on every rank
        self._path = path
        self._exchange = exchange
        self._recorder = recorder
        self._hosts = hosts
        self._machines = exchange.gather(machine())
        self._instalments: deque[_Instalment] = deque()
        self._earlier_fixes: list[clocks.Fix] | None = None  # of the last instalment dropped
        self._kept = 0  # bytes
        self._unsent = b""  # if a collection fails
        self._last_step, self._last_time, self._interval = 0, recorder.now(), _INTERVAL_NS

    def collect(self, step: int) -> None:
        """Every rank calls it."""
        exchange, now = self._exchange, self._recorder.now
        begin = now()
        steps, elapsed = step - self._last_step, begin - self._last_time
        ahead = max(1, min(steps * self._interval // max(elapsed, 1), _MOST_GROWTH * steps))
        rounds = clocks.time_rounds(exchange, now)
        self._unsent = own = self._recorder.take()
        notes = exchange.gather((rounds, len(own), step + ahead), "shares its trace")
        everyones, lengths, dues = zip(*notes, strict=True)
        events = self._to_rank_0(own, lengths)
        self._unsent = b""
        if exchange.rank == 0:
            self._instalments.append(
                _Instalment(events, clocks.fixes_from(everyones, self._machines))
            )
            self._kept += sum(lengths)
            self._make_room(0)
        self.due, self._last_step, self._last_time = dues[0], step, now()
        self._interval = max(_INTERVAL_NS, _INTERVAL_LENGTHS * (self._last_time - begin))

    def write(self) -> None:
        """What has been collected, and rank 0's own events since. Makes no collective call."""
        if self._exchange.rank != 0 or not self._instalments:
            return
        latest = self._unsent + self._recorder.take()
        self._make_room(len(latest))
        ranks = range(self._exchange.size)
        events = [b"".join(part.events[rank] for part in self._instalments) for rank in ranks]
        events[0] += latest
        fixes = [part.fixes for part in self._instalments]
        if self._earlier_fixes:
            fixes.insert(0, self._earlier_fixes)
        self._instalments.clear()
        rank_clocks = [clocks.Clock(own) for own in zip(*fixes, strict=True)]
        try:
            with self._path.open("w", encoding="utf-8") as file:
                file.writelines(chrome.lines(events, rank_clocks, self._hosts))
        except OSError as error:
            # The training is worth more than its trace.
            rank_zero_warn(f"The trace could not be written to {self._path}: {error}")
        else:
            cut = f" It holds only the last events, {MOST_EVENTS:,} at most."
            note = cut if self._earlier_fixes else ""
            rank_zero_info(f"The trace for ui.perfetto.dev is in {self._path}.{note}")

    def _make_room(self, extra: int) -> None:
        while len(self._instalments) > 1 and self._kept + extra > MOST_EVENTS * EVENT.size:
            oldest = self._instalments.popleft()
            self._kept -= sum(map(len, oldest.events))
            self._earlier_fixes = oldest.fixes

    def _to_rank_0(self, own: bytes, lengths: Sequence[int]) -> list[bytes]:
        exchange, width = self._exchange, max(*lengths, 1)
        row = torch.frombuffer(bytearray(own.ljust(width)), dtype=torch.int8).to(exchange.device)
        if exchange.rank != 0:
            dist.gather(row, group=exchange.group, group_dst=0)
            return []
        rows = bytearray(width * exchange.size)
        on_host = torch.frombuffer(rows, dtype=torch.int8)
        gathered = on_host.to(exchange.device)
        dist.gather(row, list(gathered.split(width)), group=exchange.group, group_dst=0)
        on_host.copy_(gathered)
        return [bytes(memoryview(rows)[rank * width :][:n]) for rank, n in enumerate(lengths)]


def why_unwritable(path: Path) -> str | None:
    """Makes the file's folder, and leaves the file as it is."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = os.path.lexists(path)
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        return f"{path}: {error}"
    return None
