"""The faults of the fault benchmark, and the job that they strike."""

import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from benchmarks.common.cluster import Host
from benchmarks.faults.network import alter_bytes, reset_connections

RANKS = 4
MBIT = 100
FLOATS = 32 * 1024
OUTAGE = 3  # seconds


@dataclass(frozen=True, kw_only=True)
class Step:
    """A small broadcast and an all-reduce."""

    count: int = FLOATS
    dtype: torch.dtype = torch.float32
    reduction: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM
    root: int = 0
    reverse: bool = False

    def run(self, rank: int, number: int) -> bool:
        """Whether the results are right."""
        base = torch.arange(number, number + self.count, dtype=self.dtype)
        tensor, label = base * (rank + 1), torch.tensor([rank, number])
        calls = [
            lambda: dist.broadcast(label, self.root),
            lambda: dist.all_reduce(tensor, self.reduction),
        ]
        for call in calls[:: -1 if self.reverse else 1]:
            call()
        factor = RANKS if self.reduction == dist.ReduceOp.MAX else RANKS * (RANKS + 1) // 2
        return label.tolist() == [self.root, number] and torch.equal(tensor, base * factor)


@dataclass(frozen=True, kw_only=True)
class Victim:
    pid: int
    host: Host
    switch: Host | None  # the last of them
    port: str  # the switch's, to this host


@dataclass(frozen=True, kw_only=True)
class Fault:
    """It strikes from `outside` at any instant, or the rank does `instead` of its next step.

    `instead` takes the trial's number and a second group, and gives the step to make, if any.
    """

    title: str
    cables: int = 0  # a host; with none, the ranks share one host
    outside: Callable[[Victim], None] | None = None
    repair: Callable[[Victim], None] | None = None  # after OUTAGE; the clock starts here
    instead: Callable[[int, dist.ProcessGroup], Step | None] | None = None
    victim_reports: bool = True
    on_link: bool = False  # the rank that sends to the victim is at fault with it
    mendable: bool = False


def _signal(number: int) -> Callable[[Victim], None]:
    return lambda victim: os.kill(victim.pid, number)


def _unplug(victim: Victim) -> None:
    assert victim.switch
    victim.switch.down(victim.port)


def _plug_in(victim: Victim) -> None:
    assert victim.switch
    victim.switch.up(victim.port)


def _raise(*_: object) -> None:
    raise ValueError("a bad batch")


def _other_step(trial: int, _: object) -> Step:
    changes = [
        {"count": FLOATS // 2},
        {"dtype": torch.int32},
        {"reduction": dist.ReduceOp.MAX},
        {"root": 1},
        {"reverse": True},
    ]
    return replace(Step(), **changes[trial % len(changes)])


_killed = Fault(title="killed, on one host", outside=_signal(signal.SIGKILL), victim_reports=False)

FAULTS = {
    "killed": _killed,
    "killed-tcp": replace(_killed, title="killed, on four hosts", cables=1),
    "frozen": Fault(title="frozen", outside=_signal(signal.SIGSTOP), victim_reports=False),
    "host": Fault(title="host drops off", cables=1, outside=_unplug, victim_reports=False),
    "slow": Fault(title="slow", instead=lambda *_: time.sleep(3600), victim_reports=False),
    "raises": Fault(title="raises", instead=_raise, victim_reports=False),
    "exits": Fault(title="exits", instead=lambda *_: sys.exit(), victim_reports=False),
    "mismatch": Fault(title="makes another call", instead=_other_step),
    "groups": Fault(title="waits in another group", instead=lambda _, group: dist.barrier(group)),
    "corrupt": Fault(
        title="bytes keep being altered",
        cables=1,
        outside=lambda victim: alter_bytes(victim.host),
        on_link=True,
    ),
    "altered": Fault(
        title="bytes altered once",
        cables=1,
        outside=lambda victim: alter_bytes(victim.host, packets=1),
        mendable=True,
    ),
    "reset": Fault(
        title="connections reset",
        cables=1,
        outside=lambda victim: reset_connections(victim.host),
        mendable=True,
    ),
    "outage": Fault(
        title=f"link down for {OUTAGE} s", cables=1, outside=_unplug, repair=_plug_in, mendable=True
    ),
    "cable": Fault(title="one of two cables cut", cables=2, outside=_unplug, mendable=True),
}
