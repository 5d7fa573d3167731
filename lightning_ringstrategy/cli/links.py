"""Times each link of the ring, and picks out the slow ones."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from lightning_ringstrategy.backend.bootstrap.topology import Link
from lightning_ringstrategy.cli import units
from lightning_ringstrategy.cli.collectives import from_all

_SMALLEST, _LARGEST = 256 * 1024, 32 * 1024 * 1024
_SECONDS = 0.1  # long enough to outlast a switch's buffer
_PINGS = 100
_ENOUGH = -1

_FAST_ETHERNET = 200e6 / 8  # bytes a second: above 100 Mbit/s, and far below 1 Gbit/s
_LONG_DELAY = 0.005


@dataclass(frozen=True, kw_only=True)
class Timing:
    source: int
    target: int
    transport: str
    interfaces: tuple[str, ...]
    between_hosts: bool
    latency: float  # seconds, one way
    bandwidth: float  # bytes a second


def measure(links: Sequence[Link], hosts: Mapping[int, str]) -> list[Timing]:
    """Every rank calls it, and gets every link's timing. `hosts` has each rank's."""
    rank, own = dist.get_rank(), {}
    for batch in batches(links, hosts):
        dist.barrier()
        for link in batch:
            if rank == link.source:
                own[links.index(link)] = _ask(link.target)
            elif rank == link.target:
                _answer(link.source)
    figures = {links[n]: pair for found in from_all(own) for n, pair in found.items()}
    return [
        Timing(
            source=link.source,
            target=link.target,
            transport=link.transport,
            interfaces=tuple(link.interfaces),
            between_hosts=hosts[link.source] != hosts[link.target],
            latency=figures[link][0],
            bandwidth=figures[link][1],
        )
        for link in links
    ]


def batches(links: Sequence[Link], hosts: Mapping[int, str]) -> Iterator[list[Link]]:
    """Links that share no host can be timed at once."""
    while links:
        busy: set[str] = set()
        batch: list[Link] = []
        later: list[Link] = []
        for link in links:
            ends = {hosts[link.source], hosts[link.target]}
            if ends & busy:
                later.append(link)
            else:
                batch.append(link)
                busy |= ends
        yield batch
        links = later


def slow(timings: Sequence[Timing]) -> dict[Timing, str]:
    """The slow links, each with the reason. Only between hosts is there something to mend."""
    cables = [timing for timing in timings if timing.between_hosts]
    widest = max((cable.bandwidth for cable in cables), default=0.0)
    quickest = min((cable.latency for cable in cables), default=0.0)
    reasons = {}
    for cable in cables:
        carries = f"carries {units.rate(cable.bandwidth)}"
        if cable.bandwidth < widest / 2:
            reasons[cable] = f"{carries}, where the fastest link carries {units.rate(widest)}"
        elif cable.bandwidth < _FAST_ETHERNET:
            reasons[cable] = f"{carries}, far less than Gigabit Ethernet"
        elif cable.latency > max(_LONG_DELAY, 10 * quickest):
            reasons[cable] = (
                f"takes {units.interval(cable.latency)}, where the quickest link takes "
                f"{units.interval(quickest)}"
            )
    return reasons


def _ask(target: int) -> tuple[float, float]:
    payload, reply = torch.ones(_LARGEST, dtype=torch.uint8), torch.zeros(1)

    def trip(size: int) -> float:
        request, start = torch.tensor([size]), time.perf_counter()
        dist.send(request, target)
        if size:
            dist.send(payload[:size], target)
        dist.recv(reply, target)
        return time.perf_counter() - start

    trip(0)  # opens the links
    pings = [trip(0) for _ in range(3)]
    while len(pings) < _PINGS and sum(pings) < _SECONDS:
        pings.append(trip(0))
    size = _SMALLEST
    while (seconds := trip(size)) < _SECONDS + 10 * min(pings) and size < _LARGEST:
        size *= 2
    # Other traffic and busy cores can only slow a trip down.
    seconds = min(seconds, trip(size), trip(size))
    dist.send(torch.tensor([_ENOUGH]), target)
    return min(pings) / 2, size / seconds


def _answer(source: int) -> None:
    payload, reply = torch.ones(_LARGEST, dtype=torch.uint8), torch.zeros(1)
    request = torch.tensor([0])
    while True:
        dist.recv(request, source)
        if (size := int(request)) == _ENOUGH:
            return
        if size:
            dist.recv(payload[:size], source)
        dist.send(reply, source)
