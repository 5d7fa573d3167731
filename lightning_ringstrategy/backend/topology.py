"""From options and the ranks' cards to a connected communicator."""

import os
import secrets
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.distributed import PrefixStore, Store, TCPStore

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.agreement import check_cards
from lightning_ringstrategy.backend.rendezvous import Card, meet
from lightning_ringstrategy.options import Settings

KIB = 1024

# By the group's slowest transport. docs/performance.md says how they were chosen.
GEOMETRY = {
    "shm": _core.Geometry(piece_bytes=128 * KIB, slots=4, small_bytes=32 * KIB),
    "tcp": _core.Geometry(piece_bytes=512 * KIB, slots=4, small_bytes=32 * KIB),
}


def connect(
    store: Store,
    settings: Settings,
    *,
    world: _core.World,
    name: str,
    rank: int,
    members: Sequence[int],
    watch: Callable[[], None],
) -> _core.Communicator:
    """`members` are the group's global ranks, and `rank` is this one's index in them."""
    alone = len(members) == 1
    local_name = "" if alone or settings.transport == "tcp" else f"ring-{secrets.token_hex(12)}"
    address = "" if alone or settings.transport == "shm" else _address_towards(store)
    listeners = _core.Listeners(local_name=local_name, tcp_address=address)
    card = {
        "protocol": _core.PROTOCOL_VERSION,
        "size": len(members),
        "transport": settings.transport,
        "topology": settings.topology,
        "rank": members[rank],
        "host": socket.gethostname(),
        "machine": _machine(),
        "local_name": local_name,
        "address": address,
        "port": listeners.port,
    }
    if alone:
        token, cards = bytes(16), [card]
    else:
        token, cards = meet(
            store,
            card,
            rank=rank,
            members=members,
            timeout=settings.timeout,
            check=check_cards,
            watch=watch,
        )
    uses_tcp = any(_needs_tcp(card, other) for other in cards)
    return _core.Communicator(
        world=world,
        listeners=listeners,
        name=name,
        rank=rank,
        routes=[_route(card, other) for other in cards],
        lanes=lanes(settings.topology, len(members)),
        hosts=[],
        token=list(token),
        geometry=GEOMETRY["tcp" if uses_tcp else "shm"],
        timeout=settings.timeout.total_seconds(),
    )


def lanes(topology: str, ranks: int) -> list[list[int]]:
    """A second lane halves each link's load but not each host's, so "auto" does without."""
    order = list(range(ranks))
    return [order, order[::-1]] if topology == "bidirectional" else [order]


def innermost(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def _machine() -> str:
    """Ranks can share memory when they share a boot and a network namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def _address_towards(store: Store) -> str:
    """This host's address on its route to the store, which every rank can reach."""
    base = innermost(store)
    host = base.host if isinstance(base, TCPStore) else os.environ.get("MASTER_ADDR", "127.0.0.1")
    # IPv4 first: its family has the lower number.
    family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # picks a route, and sends nothing
        return str(probe.getsockname()[0])


def _needs_tcp(card: Card, other: Card) -> bool:
    return bool(card["transport"] == "tcp" or card["machine"] != other["machine"])


def _route(card: Card, other: Card) -> _core.Route:
    tcp = _needs_tcp(card, other)
    return _core.Route(
        rank=other["rank"],
        host=other["host"],
        transport=_core.Transport.TCP if tcp else _core.Transport.SHM,
        address=other["address"] if tcp else other["local_name"],
        port=other["port"],
    )
