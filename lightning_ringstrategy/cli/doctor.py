"""The doctor's steps on a running ring."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from textwrap import fill

import torch.distributed as dist

from lightning_ringstrategy.backend.bootstrap.agreement import labels
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.cli import advice, collectives, links, units
from lightning_ringstrategy.cli.collectives import sample, verify
from lightning_ringstrategy.cli.links import Timing
from lightning_ringstrategy.cli.report import Report
from lightning_ringstrategy.errors import PeerLostError

_MIB = 2**20
_LARGE_MIB = 64
_TRANSFER_SECONDS = 1.0  # on the slowest link
# Small messages take a path of their own. The large one is several pieces, and a ragged end.
_COUNTS = (7, 300_007)


def examine(group: RingGroup, infos: Sequence[RankInfo], report: Report) -> None:
    with report.step("links") as step:
        timings = links.measure(group.links, {info.rank: info.machine for info in infos})
        slow = links.slow(timings)
        report.facts["links"] = [asdict(timing) | {"slow": timing in slow} for timing in timings]
        if slow:
            report.warn(*_advice(slow, infos))
        step.summary = _table(timings, slow, infos) if timings else "one rank has none"
        step.summary = f"{step.summary}\n{advice.in_words(timings)}".rstrip()
        report.facts["advice"] = advice.options_for(timings)
    with report.step("transfer") as step:
        step.summary = _transfer(timings)
    with report.step("collectives") as step:
        step.summary = _run_ring_collectives(group)
        report.pool_warnings()
    # Last, as its failure ends the ring.
    with report.step("all-to-all") as step:
        step.summary = _run_all_to_all(group, infos, report)


def _table(timings: Sequence[Timing], slow: Mapping[Timing, str], infos: Sequence[RankInfo]) -> str:
    rows = [
        [
            labels([infos[timing.source]]),
            labels([infos[timing.target]]),
            f"{timing.transport} {'+'.join(timing.interfaces)}",
            units.interval(timing.latency),
            units.rate(timing.bandwidth),
            "slow" if timing in slow else "",
        ]
        for timing in timings
    ]
    heading = ["from", "to", "over", "latency", "bandwidth", ""]
    return "\n".join(units.table([heading, *rows], labels=3))


def _advice(slow: Mapping[Timing, str], infos: Sequence[RankInfo]) -> tuple[str, list[int]]:
    lines = ["the ring is only as fast as its slowest link"]
    for link, reason in slow.items():
        lines.append(f"  {labels([infos[link.source]])} to {labels([infos[link.target]])} {reason}")
    # A host that is on every slow link is the likely cause.
    ends = [{infos[link.source].machine, infos[link.target].machine} for link in slow]
    common = set.intersection(*ends) or set.union(*ends)
    ranks = {rank for link in slow for rank in (link.source, link.target)}
    suspects = [infos[rank] for rank in sorted(ranks) if infos[rank].machine in common]
    hosts = ", ".join(dict.fromkeys(info.host for info in suspects))
    lines.append(
        f"Check the cable, the switch port and the negotiated speed (`ethtool`) on {hosts}.\n"
        "If the speed is as it should be, take the `compression` that is advised above."
    )
    return "\n".join(lines), [info.rank for info in suspects]


def _transfer(timings: Sequence[Timing]) -> str:
    fitting = [int(timing.bandwidth * _TRANSFER_SECONDS / _MIB) for timing in timings]
    size = max(1, min([_LARGE_MIB, *fitting])) * _MIB
    tensor = sample([dist.get_rank()], size // 4)
    dist.barrier()
    start = time.perf_counter()
    dist.all_reduce(tensor)
    seconds = time.perf_counter() - start
    call = f"all_reduce of {units.size(size)}"
    verify(call, (tensor, sample(range(dist.get_world_size()), size // 4)))
    return f"{call} is exact, and took {units.interval(seconds)}"


def _run_ring_collectives(group: RingGroup) -> str:
    rank, size = group.rank(), group.size()
    for call in collectives.ON_THE_RING:
        for count in _COUNTS:
            verify(call.__name__, call(rank, size, count))
    names = [call.__name__ for call in collectives.ON_THE_RING]
    if size > 1:
        lane = group.links[:size]
        [source] = [link.source for link in lane if link.target == rank]
        [target] = [link.target for link in lane if link.source == rank]
        for count in _COUNTS:
            verify("recv", collectives.send_and_recv(source, target, count))
        names += ["send", "recv"]
    return fill(f"exact: {', '.join(names)}")


def _run_all_to_all(group: RingGroup, infos: Sequence[RankInfo], report: Report) -> str:
    try:
        dist.barrier()  # so that no rank is still in the last step when this one fails
        for count in _COUNTS:
            verify("all_to_all", collectives.all_to_all(dist.get_rank(), len(infos), count))
    except PeerLostError as error:
        # A missing route names both of its ends. Anything else would end a job too.
        ends = {infos[rank].machine for rank in error.ranks}
        hops = [{infos[hop.source].machine, infos[hop.target].machine} for hop in group.links]
        if len(error.ranks) != 2 or len(ends) != 2 or ends in hops:
            raise
        report.warn(
            f"all_to_all failed: {str(error).splitlines()[0]}\n"
            "Training needs only the ring. all_to_all, and send and recv between other ranks than "
            "neighbours, need a route between every two hosts.",
            error.ranks,
        )
        return "needs hosts that are not neighbours to reach each other"
    return "exact: every rank reaches every other"
