"""Times all-reduce on the user's own hosts."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import median

import torch
import torch.distributed as dist

from lightning_ringstrategy.backend.bootstrap.interfaces import LOOPBACK
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.bootstrap.topology import counted
from lightning_ringstrategy.backend.group import NAME, RingGroup
from lightning_ringstrategy.cli import units
from lightning_ringstrategy.cli.collectives import sample, verify
from lightning_ringstrategy.cli.joining import bounded
from lightning_ringstrategy.cli.report import Report
from lightning_ringstrategy.errors import RingError

_TURN_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Measurement:
    backend: str
    bytes: int
    latency: float  # seconds a call: the median of the rounds
    bus_bandwidth: float  # bytes a second that each rank sends
    rounds: list[float]


def bench(
    group: RingGroup,
    infos: Sequence[RankInfo],
    report: Report,
    *,
    sizes: Sequence[int],
    rounds: int,
    compare: str | None,
) -> None:
    groups: dict[str, dist.ProcessGroup] = {NAME: group}
    if compare:
        with report.step(compare) as step:
            groups[compare] = _open_gloo(group, infos)
            step.summary = f"over {os.environ['GLOO_SOCKET_IFNAME']}"
    with report.step("bench") as step:
        by_size = [_time(groups, size, rounds) for size in sizes]
        report.facts["all_reduce"] = [asdict(figure) for row in by_size for figure in row]
        report.pool_warnings()
        step.summary = f"float32 all_reduce, median of {counted(rounds, 'round')}"
    report.say("\n" + "\n".join(_table(by_size)))


def _open_gloo(group: RingGroup, infos: Sequence[RankInfo]) -> dist.ProcessGroup:
    # Left alone, Gloo takes the address of the host's name, which is often 127.0.1.1.
    here = infos[group.rank()].machine
    outward = [
        link.interfaces[0]
        for link in group.links
        if infos[link.source].machine == here != infos[link.target].machine
    ]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", outward[0] if outward else LOOPBACK)
    timeout = group.settings.timeout
    try:
        made: dist.ProcessGroup = bounded(
            "Gloo's set-up", group.settings, lambda: dist.new_group(backend="gloo", timeout=timeout)
        )
    except RuntimeError as error:
        raise RingError(
            f"Gloo cannot connect over {os.environ['GLOO_SOCKET_IFNAME']}: {error}\n"
            "It needs a route and any port between every two ranks. Set GLOO_SOCKET_IFNAME to an "
            "interface that has them, or leave out --compare."
        ) from error
    return made


def _time(groups: Mapping[str, dist.ProcessGroup], size: int, rounds: int) -> list[Measurement]:
    ranks, count = dist.get_world_size(), size // 4
    calls = {}
    for name, group in groups.items():
        dist.all_reduce(tensor := sample([dist.get_rank()], count), group=group)
        verify(f"{name}'s all_reduce", (tensor, sample(range(ranks), count)))
        tensor.zero_()  # sums of anything else would soon overflow
        calls[name] = 1
        while (seconds := _turn(group, tensor, calls[name])) * calls[name] < _TURN_SECONDS / 4:
            calls[name] *= 4
        calls[name] = max(1, round(_TURN_SECONDS / seconds))
    samples: dict[str, list[float]] = {name: [] for name in groups}
    for index in range(rounds):
        # Odd rounds run backwards, so that neither always leads.
        for name in list(groups)[:: -1 if index % 2 else 1]:
            samples[name].append(_turn(groups[name], tensor, calls[name]))
    return [
        Measurement(
            backend=name,
            bytes=size,
            latency=median(times),
            bus_bandwidth=size * 2 * (ranks - 1) / ranks / median(times),
            rounds=times,
        )
        for name, times in samples.items()
    ]


def _turn(group: dist.ProcessGroup, tensor: torch.Tensor, calls: int) -> float:
    """Seconds a call, back to back, on the slowest rank."""
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def _table(by_size: Sequence[Sequence[Measurement]]) -> list[str]:
    rows = [["size"]]
    for figure in by_size[0]:
        rows[0] += [f"{figure.backend} latency", "spread", "bus bandwidth"]
    rows[0] += [f"{other.backend} / ring" for other in by_size[0][1:]]
    for ring, *others in by_size:
        rows.append(row := [units.size(ring.bytes)])
        for figure in ring, *others:
            spread = (max(figure.rounds) - min(figure.rounds)) / figure.latency
            row += [
                units.interval(figure.latency),
                f"{spread:.0%}",
                units.rate(figure.bus_bandwidth),
            ]
        row += [f"{other.latency / ring.latency:.2f}x" for other in others]
    return units.table(rows, labels=0)
