"""Finds the way between a group's ranks: the ring's order, and how each rank dials the others."""

import socket
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch.distributed import Store

from lightning_ringstrategy.backend.rendezvous import Card
from lightning_ringstrategy.backend.survey import interfaces
from lightning_ringstrategy.backend.survey.attempts import Attempt, Host, Outcome
from lightning_ringstrategy.backend.survey.board import Board
from lightning_ringstrategy.backend.survey.failure import NoRingError
from lightning_ringstrategy.backend.survey.interfaces import Address
from lightning_ringstrategy.backend.survey.probes import Prober
from lightning_ringstrategy.backend.survey.search import Search
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.options import Settings

__all__ = ["Attempt", "Network", "NoRingError", "Outcome", "Path", "survey"]


@dataclass(frozen=True, kw_only=True)
class Path:
    address: str  # numeric; a link-local IPv6 address ends in "%" and its interface
    port: int
    interface: str  # this host's
    pinned: bool = False  # whether the socket must be bound to that interface
    speed: float = 0.0  # bytes a second; 0 if unknown


@dataclass(frozen=True, kw_only=True)
class Network:
    listener: socket.socket  # non-blocking; the caller owns it
    order: list[int]  # the group's ranks round the ring, with each host's together
    paths: list[list[Path]]  # by rank in the group; empty where no route is known
    attempts: tuple[Attempt, ...] = ()  # all that this host tried


def survey(
    store: Store,
    cards: Sequence[Card],
    *,
    rank: int,
    settings: Settings,
    token: bytes,
    watch: Callable[[], None],
) -> Network:
    """Every rank of the group calls it, and none accepts a connection once any has returned.

    `rank` indexes `cards`, `token` is fresh for the group, and `watch` raises to end a wait.
    """
    machines: dict[str, list[int]] = {}
    for index, card in enumerate(cards):
        machines.setdefault(card["machine"], []).append(index)
    alone = len(machines) == 1
    own = [] if alone and not settings.interfaces else interfaces.own_addresses()
    loopbacks = interfaces.loopbacks(settings.interfaces) or ["127.0.0.1"]
    board = Board(store, cards, rank, token, watch, settings.timeout.total_seconds())

    with ExitStack() as on_failure:
        post = _introduce(settings, own, alone=alone) | {"grace": board.grace}
        try:
            listener = interfaces.listen(settings.ports, loopbacks if alone else ())
            post["port"] = on_failure.enter_context(listener).getsockname()[1]
        except OSError as error:
            post["problem"] = (
                f"cannot listen on port_range={settings.port_range!r}: {error.strerror}.\n"
                "Widen it: each rank of a host needs a free port of its own."
            )
        posts = board.share(post, post["patience"])
        board.grace = max(other["grace"] for other in posts)
        for card, other in zip(cards, posts, strict=True):
            if "problem" in other:
                board.leave()
                culprit = f"rank {card['rank']} ({card['host']})"
                raise RingError(f"{culprit} {other['problem']}", [card["rank"]])

        paths: list[list[Path]] = [[] for _ in cards]
        for member in machines[cards[rank]["machine"]]:
            port = posts[member]["port"]
            paths[member] = [
                Path(address=ip, port=port, interface=interfaces.LOOPBACK) for ip in loopbacks
            ]
        if alone:
            on_failure.pop_all()
            return Network(listener=listener, order=list(range(len(cards))), paths=paths)

        hosts = [_host(members, cards, posts) for members in machines.values()]
        patience = max(other["patience"] for other in posts)
        with Prober(listener, token, cards[rank]["rank"], watch) as prober:
            search = Search(board, prober, hosts, rank=rank, own=own, patience=patience)
            try:
                ring = search.find_ring()
            except NoRingError:
                board.leave()
                raise
            search.measure(ring)
        board.share(None, patience)  # every rank has stopped accepting

        for host, ways in zip(hosts, search.ways(), strict=True):
            for member in host.members:
                paths[member] += [_path(way, posts[member]["port"]) for way in ways]
        if rank == hosts[search.here].members[0]:
            _warn_of_idle_cables(hosts[search.here], paths)
        on_failure.pop_all()
        return Network(
            listener=listener,
            order=[member for host in ring for member in hosts[host].members],
            paths=paths,
            attempts=tuple(search.own_attempts()),
        )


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


def _host(members: list[int], cards: Sequence[Card], posts: Sequence[dict[str, Any]]) -> Host:
    first = posts[members[0]]
    return Host(
        members=members,
        ports={cards[member]["rank"]: posts[member]["port"] for member in members},
        name=cards[members[0]]["host"],
        addresses=[Address(*fields) for fields in first["addresses"]],
        advertise=first["advertise"],
        listed=first["listed"],
    )


def _path(way: Attempt, port: int) -> Path:
    return Path(
        address=way.address, port=port, interface=way.interface, pinned=way.pinned, speed=way.speed
    )


def _warn_of_idle_cables(here: Host, paths: Sequence[Sequence[Path]]) -> None:
    used = {path.interface for options in paths for path in options}
    idle = sorted({address.interface for address in here.addresses} - used)
    if here.listed and idle:
        warnings.warn(
            f"{here} does not use {', '.join(idle)} of `interfaces`: no peer answers there.",
            stacklevel=1,
        )
