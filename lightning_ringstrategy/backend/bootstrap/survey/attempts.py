"""The ways in which one host might dial another, and the choice among those that work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from ipaddress import ip_address, ip_network
from itertools import count

from lightning_ringstrategy.backend.bootstrap.interfaces import Address, source_towards

_MOST_GUESSES = 32  # for one peer: any interface might lead to any of its link-local addresses
_AS_FAST = 0.8  # of the best speed: closer than this is noise, and preference decides

_subnet = cache(ip_network)


class Outcome(str, Enum):
    OK = "ok"
    PLANNED = "planned"
    SKIPPED = "skipped"
    UNREACHABLE = "unreachable"
    REFUSED = "refused"
    SILENT = "silent"
    STRANGER = "stranger"
    BLACK_HOLE = "black hole"

    __str__ = str.__str__


@dataclass(kw_only=True)
class Attempt:
    """One address that a host dials, and what came of it. Ranks are global."""

    source: int
    target: int
    address: str
    port: int
    interface: str = ""  # the dialler's
    far_interface: str = ""
    subnet: str = ""  # if both hosts are on it
    pinned: bool = False
    outcome: str = Outcome.PLANNED
    detail: str = ""
    speed: float = 0.0  # bytes a second; 0 if it was not measured
    round_trip: float = 0.0  # seconds, once it has worked
    stated_rate: float = 0.0  # bytes a second, of the dialler's interface

    @property
    def link_local(self) -> bool:
        return bool(self.subnet) and _subnet(self.subnet).is_link_local

    def record(self, outcome: Outcome, detail: str = "") -> None:
        self.outcome, self.detail = outcome, detail

    def __str__(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        way = f" from {self.interface}" if self.interface else ""
        return f"{address}:{self.port}{way}: {self.detail or self.outcome}"


@dataclass(frozen=True, kw_only=True)
class SurveyedHost:
    members: list[int]  # its ranks in the group; the first probes for all of them
    ports: dict[int, int]  # by global rank
    name: str
    addresses: list[Address]
    advertise: str | None
    listed: bool  # whether it keeps to some of its interfaces
    tunnels: tuple[str, ...] = ()  # if those are the tunnels of MASTER_ADDR

    @property
    def rank(self) -> int:
        return next(iter(self.ports))

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.name})"


class Planner:
    """Lists attempts from this host, whose addresses, offered or not, are `own`."""

    def __init__(
        self, here: SurveyedHost, own: Sequence[Address], hosts: Sequence[SurveyedHost]
    ) -> None:
        self._here = here
        self._interface_of = {address.ip: address.interface for address in own}
        self._crowd = Counter(address.subnet for host in hosts for address in host.addresses)

    def plan(self, peer: SurveyedHost, advertised: Sequence[str]) -> list[Attempt]:
        """Best first. `advertised` has the addresses that the peer's `advertise` resolves to."""
        attempts = [
            attempt for ip in advertised for attempt in self._ways(peer, Address("", ip, "", True))
        ]
        if peer.advertise and not advertised:
            attempts.append(self._attempt(peer, peer.advertise))
            attempts[0].record(Outcome.SKIPPED, "the name does not resolve")
        # Hosts behind one NAT may not reach its outer address.
        if peer.advertise in (None, self._here.advertise):
            attempts += [way for address in peer.addresses for way in self._ways(peer, address)]
        guesses = count()
        return [
            attempt
            for attempt in sorted(attempts, key=self._preference)
            if not attempt.link_local or next(guesses) < _MOST_GUESSES
        ]

    def _preference(self, attempt: Attempt) -> tuple[int, ...]:
        """A cable of their own comes before a switch, and that before a router."""
        return (
            attempt.outcome != Outcome.PLANNED,
            not attempt.subnet,
            "%" not in attempt.address if attempt.pinned else -1,
            self._crowd[attempt.subnet],
            ":" in attempt.address,
        )

    def _ways(self, peer: SurveyedHost, far: Address) -> list[Attempt]:
        here, ip = self._here, ip_address(far.ip)
        near = {a.interface: a for a in here.addresses if a.up and ip in _subnet(a.subnet)}
        attempt = self._attempt(peer, far.ip, far.interface)
        if not far.up:
            attempt.record(Outcome.SKIPPED, f"{far.interface} is down on {peer.name}")
        elif far.scoped:
            return [self._pinned(peer, far, address) for address in near.values()]
        elif far.interface and far.ip in self._interface_of:
            attempt.record(Outcome.SKIPPED, "both hosts have this address")
        elif len(near) > 1 and (here.listed or far.link_local):
            return [self._pinned(peer, far, address) for address in near.values()]
        else:
            try:
                attempt.interface = self._interface_of.get(source_towards(far.ip), "")
            except OSError:
                attempt.record(Outcome.UNREACHABLE, "no route")
                return [attempt]
            if attempt.interface in near:
                attempt.subnet = near.pop(attempt.interface).subnet
                # The route takes one interface to a subnet, and another there may be faster.
                return [attempt, *(self._pinned(peer, far, address) for address in near.values())]
            if here.listed and near:
                return [self._pinned(peer, far, address) for address in near.values()]
            if here.listed and all(a.interface != attempt.interface for a in here.addresses):
                allowed = "the tunnel" if here.tunnels else "in `interfaces`"
                attempt.record(Outcome.SKIPPED, f"that interface is not {allowed}")
        return [attempt]

    def _pinned(self, peer: SurveyedHost, far: Address, near: Address) -> Attempt:
        address = f"{far.ip}%{near.interface}" if far.scoped else far.ip
        attempt = self._attempt(peer, address, far.interface)
        attempt.interface, attempt.subnet, attempt.pinned = near.interface, near.subnet, True
        return attempt

    def _attempt(self, peer: SurveyedHost, address: str, far_interface: str = "") -> Attempt:
        return Attempt(
            source=self._here.rank,
            target=peer.rank,
            address=address,
            port=peer.ports[peer.rank],
            far_interface=far_interface,
        )


def working(attempts: Sequence[Attempt]) -> list[Attempt]:
    return [attempt for attempt in attempts if attempt.outcome == Outcome.OK]


def cables(attempts: Sequence[Attempt]) -> list[Attempt]:
    """One attempt for each pair of interfaces: the first, unless another is sure of both ends."""
    kept: dict[tuple[str, str], Attempt] = {}
    for attempt in attempts:
        ends = attempt.interface, attempt.far_interface
        if ends not in kept or "%" in attempt.address:
            kept[ends] = attempt
    # Linux answers for any of its addresses on any interface, so an attempt may only seem to join
    # two interfaces that are each known to be cabled elsewhere.
    sure = [ends for ends, attempt in kept.items() if "%" in attempt.address]
    nears, fars = {near for near, _ in sure}, {far for _, far in sure}
    return [
        attempt
        for (near, far), attempt in kept.items()
        if (near, far) in sure or near not in nears or far not in fars
    ]


def choose(attempts: Sequence[Attempt], *, listed: bool) -> list[Attempt]:
    """The fastest cable. If they are listed, also the fastest on other interfaces, and so on."""
    options = free = cables(attempts)
    taken: list[Attempt] = []
    while free and (listed or not taken):
        best = max(option.speed for option in free)
        new = next(option for option in free if option.speed >= _AS_FAST * best)
        taken.append(new)
        free = [
            option
            for option in free
            if option.interface != new.interface and option.far_interface != new.far_interface
        ]
    return [option for option in options if option in taken]
