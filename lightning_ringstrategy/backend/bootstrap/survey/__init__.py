"""Probes the network for the ring's order, and for the addresses by which ranks dial."""

import errno
import socket
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from torch.distributed import Store

from lightning_ringstrategy.backend.bootstrap import delays, interfaces
from lightning_ringstrategy.backend.bootstrap.agreement import labels
from lightning_ringstrategy.backend.bootstrap.interfaces import Address
from lightning_ringstrategy.backend.bootstrap.listening import EVERY_ADDRESS, listen
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.bootstrap.survey.attempts import Attempt, Outcome, SurveyedHost
from lightning_ringstrategy.backend.bootstrap.survey.failure import NoRingError
from lightning_ringstrategy.backend.bootstrap.survey.probes import FAR_SECONDS, Prober
from lightning_ringstrategy.backend.bootstrap.survey.search import Search
from lightning_ringstrategy.backend.bootstrap.survey.store_rounds import StoreRounds
from lightning_ringstrategy.backend.bootstrap.tunnels import tunnels_to_store
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.options import Settings

__all__ = ["Attempt", "Network", "NoRingError", "Outcome", "Path", "survey"]

# A probe takes up to seven, on a path that may be twice as long as any rank's to the store.
_ROUND_TRIPS = 14
_LONGEST_ROUND_TRIP = 5.0  # seconds


@dataclass(frozen=True, kw_only=True)
class Path:
    address: str  # numeric; a link-local IPv6 address ends in "%" and its interface
    port: int
    interface: str  # this host's
    pinned: bool = False  # whether the socket must be bound to that interface
    speed: float = 0.0  # bytes a second; 0 if unknown


@dataclass(frozen=True, kw_only=True)
class Network:
    listeners: list[socket.socket]  # non-blocking, and on one port; the caller owns them
    order: list[int]  # the group's ranks round the ring, with each host's together
    paths: list[list[Path]]  # by rank in the group; empty where no route is known
    attempts: tuple[Attempt, ...] = ()  # all that this host tried
    tunnels: tuple[str, ...] = ()  # to which this host keeps, as MASTER_ADDR lies in them
    hops: delays.Hops = field(default_factory=dict)


def survey(
    store: Store,
    infos: Sequence[RankInfo],
    *,
    rank: int,
    settings: Settings,
    token: bytes,
    watch: Callable[[], None],
) -> Network:
    """Every rank of the group calls it. A connection made just after may have to be made again.

    `rank` indexes `infos`, `token` is fresh for the group, and `watch` raises to end a wait.
    """
    machines: dict[str, list[int]] = {}
    for index, info in enumerate(infos):
        machines.setdefault(info.machine, []).append(index)
    alone = len(machines) == 1
    own = [] if alone and not settings.interfaces else interfaces.own_addresses()
    loopbacks = interfaces.loopbacks(settings.interfaces) or ["127.0.0.1"]
    tunnels: tuple[str, ...] = ()
    if not alone and not settings.interfaces:
        dialled = [info.dialled for info in infos]
        tunnels = tunnels_to_store(own, dialled[rank], dialled)
        settings = replace(settings, interfaces=tunnels or None)
    round_trip = min(max(info.round_trip for info in infos), _LONGEST_ROUND_TRIP)
    delay = _ROUND_TRIPS * round_trip
    rounds = StoreRounds(store, infos, rank, token, watch, settings.timeout.total_seconds())

    with ExitStack() as on_failure:
        post = _introduce(settings, own, alone=alone) | {"grace": rounds.grace}
        post["tunnels"] = tunnels
        post["patience"] += delay
        addresses = loopbacks if alone else _addresses_to_listen_on(settings, own, loopbacks)
        try:
            listeners = [on_failure.enter_context(s) for s in listen(addresses, settings.ports)]
            post["port"] = listeners[0].getsockname()[1]
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            post["problem"] = (
                f"cannot listen on port_range={settings.port_range!r}: {error.strerror}.\n"
                "Widen it: each rank of a host needs a free port of its own."
            )
        posts = rounds.share(post, post["patience"])
        rounds.grace = max(other["grace"] for other in posts)
        for info, other in zip(infos, posts, strict=True):
            if "problem" in other:
                rounds.leave()
                raise RingError(f"{labels([info])} {other['problem']}", [info.rank])

        paths: list[list[Path]] = [[] for _ in infos]
        for member in machines[infos[rank].machine]:
            port = posts[member]["port"]
            paths[member] = [
                Path(address=ip, port=port, interface=interfaces.LOOPBACK) for ip in loopbacks
            ]
        if alone:
            on_failure.pop_all()
            return Network(listeners=listeners, order=list(range(len(infos))), paths=paths)

        hosts = [_host(members, infos, posts) for members in machines.values()]
        patience = max(other["patience"] for other in posts)
        with Prober(listeners, token, infos[rank].rank, watch) as prober:
            search = Search(
                rounds, prober, hosts, rank=rank, own=own, patience=patience, delay=delay
            )
            try:
                ring = search.find_ring()
            except NoRingError:
                rounds.leave()
                raise
            search.measure(ring)
            order = [member for host in ring for member in hosts[host].members]
            names = list(machines)
            pairs = delays.shortcut_pairs([infos[member].machine for member in order])
            wanted = {names.index(far) for near, far in pairs if near == infos[rank].machine}
            hops = search.hops(ring, wanted)
        # A prober that has yet to stop would drop a link's connection, which then waits to redial.
        # On a far link it has the round trip of TCP's handshake to stop in.
        if round_trip < FAR_SECONDS:
            rounds.share(None, patience)

        for host, ways in zip(hosts, search.ways(), strict=True):
            for member in host.members:
                paths[member] += [_path(way, posts[member]["port"]) for way in ways]
        if rank == hosts[search.here].members[0]:
            _warn_of_idle_cables(hosts[search.here], paths)
        on_failure.pop_all()
        return Network(
            listeners=listeners,
            order=order,
            paths=paths,
            attempts=tuple(search.own_attempts()),
            tunnels=tunnels,
            hops={(names[source], names[target]): hop for (source, target), hop in hops.items()},
        )


def _addresses_to_listen_on(
    settings: Settings, own: Sequence[Address], loopbacks: Sequence[str]
) -> list[str]:
    if not settings.interfaces:
        return [EVERY_ADDRESS]
    offered = interfaces.offered(own, settings.interfaces)
    allowed = (f"{a.ip}%{a.interface}" if a.scoped else a.ip for a in offered)
    return list(dict.fromkeys([*loopbacks, *allowed]))


def _introduce(settings: Settings, own: Sequence[Address], *, alone: bool) -> dict[str, Any]:
    listed = settings.interfaces
    offered = interfaces.offered(own, listed)
    post = {
        "addresses": offered,
        "advertise": settings.advertise,
        "listed": bool(listed),
        "patience": min(settings.peer_timeout, settings.timeout / 2).total_seconds(),
    }
    within_machine = (
        alone and listed and (interfaces.loopbacks(listed) or interfaces.LOOPBACK in listed)
    )
    if listed and not offered and not within_machine:
        found = ", ".join(f"{a.interface} ({a.ip})" for a in interfaces.offered(own, None))
        post["problem"] = (
            f"has no address on any of interfaces={list(listed)} that another host could dial.\n"
            f"It has: {found or 'only loopback'}."
        )
    return post


def _host(
    members: list[int], infos: Sequence[RankInfo], posts: Sequence[dict[str, Any]]
) -> SurveyedHost:
    first = posts[members[0]]
    return SurveyedHost(
        members=members,
        ports={infos[member].rank: posts[member]["port"] for member in members},
        name=infos[members[0]].host,
        addresses=[Address(*fields) for fields in first["addresses"]],
        advertise=first["advertise"],
        listed=first["listed"],
        tunnels=tuple(first["tunnels"]),
    )


def _path(way: Attempt, port: int) -> Path:
    return Path(
        address=way.address, port=port, interface=way.interface, pinned=way.pinned, speed=way.speed
    )


def _warn_of_idle_cables(here: SurveyedHost, paths: Sequence[Sequence[Path]]) -> None:
    used = {path.interface for options in paths for path in options}
    idle = sorted({address.interface for address in here.addresses} - used)
    if here.listed and idle and not here.tunnels:
        warnings.warn(
            f"{here} does not use {', '.join(idle)} of `interfaces`: no peer answers there.",
            stacklevel=1,
        )
