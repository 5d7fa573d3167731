"""Works out a group's ring order, hosts and links. Pure, and the same on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo

KIB = 1024

# By the group's slowest transport. docs/performance.md says how they were chosen.
GEOMETRY = {
    "shm": _core.Geometry(piece_bytes=128 * KIB, slots=4, small_bytes=32 * KIB),
    "tcp": _core.Geometry(piece_bytes=512 * KIB, slots=4, small_bytes=32 * KIB),
}


@dataclass(frozen=True)
class Link:
    """Between two ranks of a group. `interfaces` are the source's, and none for shm."""

    source: int
    target: int
    transport: str
    interfaces: tuple[str, ...] = ()


class Layout:
    def __init__(self, infos: Sequence[RankInfo], order: Sequence[int]) -> None:
        """`order` goes round the ring, with each host's ranks together."""
        self.infos = infos
        self.hosts = [list(ranks) for _, ranks in groupby(order, lambda r: infos[r].machine)]
        self.topology: str = infos[0].topology
        if self.topology in ("auto", "hierarchical"):
            # A second lane halves each link's load but not each host's, so "auto" does without.
            self.topology = "hierarchical" if 1 < len(self.hosts) < len(infos) else "ring"
        self.lanes = [list(order)]
        if self.topology == "bidirectional":
            self.lanes.append(list(order)[::-1])

    def hops(self) -> list[tuple[int, int]]:
        """Lane by lane, in the ring's order."""
        if len(self.infos) == 1:
            return []
        return [hop for lane in self.lanes for hop in zip(lane, [*lane[1:], lane[0]], strict=True)]

    def describe(self, links: Sequence[Link]) -> str:
        """One line, in which "0>1>2 tcp (eth0)" stands for the links from 0 to 1 and 1 to 2."""
        stretches = []
        size, medium = len(self.infos), attrgetter("transport", "interfaces")
        for lane in (links[start : start + size] for start in range(0, len(links), size)):
            for (transport, interfaces), alike in groupby(lane, medium):
                run = list(alike)
                ranks = ">".join(map(str, [run[0].source, *(link.target for link in run)]))
                by = f" ({'+'.join(interfaces)})" if interfaces else ""
                stretches.append(f"{ranks} {transport}{by}")
        return (
            f"ring: {counted(size, 'rank')} on {counted(len(self.hosts), 'host')}, "
            f"topology {self.topology}, links {', '.join(stretches) or 'none'}"
        )


def transport_between(info: RankInfo, other: RankInfo) -> str:
    return "tcp" if info.transport == "tcp" or info.machine != other.machine else "shm"


def crosses_network(infos: Sequence[RankInfo]) -> bool:
    return any(transport_between(infos[0], info) == "tcp" for info in infos[1:])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
