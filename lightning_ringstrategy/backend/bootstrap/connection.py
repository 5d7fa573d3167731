"""Sets up a group: the rendezvous, the network's survey, and then the core's communicator."""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from functools import partial

from torch.distributed import Store

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.bootstrap import delays, topology
from lightning_ringstrategy.backend.bootstrap.agreement import check_options
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.bootstrap.rendezvous import Gather, meet, meet_again
from lightning_ringstrategy.backend.bootstrap.secret import Secret, Source, find_secret
from lightning_ringstrategy.backend.bootstrap.store import close_to_other_hosts, dialled_address
from lightning_ringstrategy.backend.bootstrap.survey import Path, survey
from lightning_ringstrategy.backend.bootstrap.topology import Layout, Link, transport_between
from lightning_ringstrategy.errors import PeerLostError
from lightning_ringstrategy.options import Settings

# A call that stands still for this long brings a warning.
WARN_AFTER_SECONDS = 30.0

_WORLD = 0  # in place of a group's id
_INTERFACES_BYTES = 256
_VERDICT_SECONDS = 3  # the longest that an inquiry takes

_gather: ContextVar[Gather | None] = ContextVar("gather", default=None)


@dataclass(frozen=True, kw_only=True)
class Connection:
    communicator: _core.Communicator
    world: _core.World
    settings: Settings
    crosses_network: bool
    links: tuple[Link, ...]
    description: str
    tunnels: tuple[str, ...]  # to which this host keeps, as MASTER_ADDR lies in them
    # For subgroups, which share the default group's secret and listeners.
    secret: Secret | None
    local_name: str
    order: list[int]
    infos: list[RankInfo] = field(repr=False)
    paths: list[list[Path]] = field(repr=False)
    hops: delays.Hops = field(repr=False)


def connect(
    store: Store,
    settings: Settings,
    *,
    parent: Connection | None,
    name: str,
    rank: int,
    members: Sequence[int],
) -> Connection:
    """`members` are the group's global ranks, and `rank` is this one's index in them."""
    world = parent.world if parent else _core.World()
    world.check()
    watch = partial(world.expect_alive, members)
    local_name = parent.local_name if parent else f"ring-{secrets.token_hex(12)}"
    own = RankInfo.here(
        rank,
        members,
        transport=settings.transport,
        topology=settings.topology,
        local_name=local_name,
        dialled=dialled_address(store),
        inherits_network=bool(
            parent and parent.crosses_network and _network(parent.settings) == _network(settings)
        ),
    )
    token, infos = secrets.token_bytes(16), [own]
    secret = parent.secret if parent else None
    listeners = []
    gather = _gather.get()
    if gather and parent and secret:
        token, infos = meet_again(gather, parent.infos, own, secret=secret)
    elif len(members) > 1:
        secret = secret or find_secret(trust_network=settings.trust_network)
        if not parent:
            listeners.append(_core.Listener.local(local_name))
        token, infos = meet(
            store,
            own,
            secret=secret,
            timeout=settings.timeout,
            check=check_options,
            watch=watch,
            clean_up=parent is not None and len(members) == len(parent.order),
        )

    one_machine = len({other.machine for other in infos}) == 1
    if one_machine and not parent and rank == 0 and not settings.advertise:
        close_to_other_hosts(store, [other.dialled for other in infos])
    if secret and not one_machine:
        secret.note_shared()

    crosses_network = topology.crosses_network(infos)
    tunnels: tuple[str, ...] = ()
    order = list(range(len(infos)))
    paths: list[list[Path]] = [[] for _ in infos]
    hops: delays.Hops = {}
    if crosses_network and parent and all(other.inherits_network for other in infos):
        order.sort(key=lambda index: parent.order.index(members[index]))
        paths = [parent.paths[member] for member in members]
        hops = parent.hops
    elif crosses_network:
        network = survey(store, infos, rank=rank, settings=settings, token=token, watch=watch)
        listeners += [_core.Listener.adopt(each.detach()) for each in network.listeners]
        order, paths, tunnels = network.order, network.paths, network.tunnels
        hops = network.hops

    layout = Layout(infos, order)
    machines = [infos[index].machine for index in order]
    window = delays.window_bytes(machines, hops)
    routes = [_route(own, other, ways) for other, ways in zip(infos, paths, strict=True)]
    peer_timeout = settings.peer_timeout.total_seconds()
    if secret and not parent:
        # A handshake shows the token, so a network needs a proof that cannot be played back.
        is_exposed = not one_machine and secret.source is not Source.NONE
        world.open(
            rank=members[rank],
            routes=routes,
            order=[members[index] for index in order],
            token=list(token),
            secret=secret.derive(f"links {token.hex()}") if is_exposed else b"",
            peer_timeout=peer_timeout,
            warn_after=WARN_AFTER_SECONDS,
        )
    # The default group's token is the job's proof, so no part of it may travel as an id.
    group_id = int.from_bytes(token[:8], "big") | 2 if parent else 1
    for listener in listeners:
        world.listen(listener, group_id if parent else _WORLD)
    communicator = _core.Communicator(
        world=world,
        name=name,
        id=group_id,
        rank=rank,
        routes=routes,
        lanes=layout.lanes,
        hosts=layout.hosts if layout.topology == "hierarchical" else [],
        geometry=topology.GEOMETRY["tcp" if crosses_network else "shm"],
        shortcut_bytes=delays.shortcut_bytes(machines, hops),
        window_bytes=window,
        streams=delays.streams(window),
        timeout=settings.timeout.total_seconds(),
        peer_timeout=peer_timeout,
    )
    try:
        if gather and parent and _has_same_links(infos, parent):
            links = parent.links  # and these connect while the ranks go on
        else:
            links = _prove_links(communicator, layout, rank, paths)
    except BaseException:
        communicator.close()
        raise
    return Connection(
        communicator=communicator,
        world=world,
        settings=settings,
        crosses_network=crosses_network,
        links=links,
        description=layout.describe(links),
        tunnels=tunnels,
        secret=secret,
        local_name=local_name,
        order=order,
        infos=infos,
        paths=paths,
        hops=hops,
    )


@contextmanager
def meeting_by(gather: Gather) -> Iterator[None]:
    """Around `new_group` of all ranks, which then meet by a call on the default group."""
    before = _gather.set(gather)
    try:
        yield
    finally:
        _gather.reset(before)


@contextmanager
def verdict_first(parent: Connection | None, members: Sequence[int]) -> Iterator[None]:
    """The store is lost when rank 0 ends, which may be only the effect of the world's fault."""
    try:
        yield
    except PeerLostError:
        end = time.monotonic() + _VERDICT_SECONDS
        while parent and time.monotonic() < end:
            parent.world.expect_alive(members)
            time.sleep(0.05)
        raise


def _has_same_links(infos: Sequence[RankInfo], parent: Connection) -> bool:
    options = [(each[0].transport, each[0].topology) for each in (infos, parent.infos)]
    same_paths = not parent.crosses_network or all(info.inherits_network for info in infos)
    return options[0] == options[1] and same_paths


def _network(settings: Settings) -> object:
    return settings.interfaces, settings.port_range, settings.advertise


def _route(own: RankInfo, other: RankInfo, paths: Sequence[Path]) -> _core.Route:
    if transport_between(own, other) == "tcp":
        transport, ways = _core.Transport.TCP, [_core.Path(**asdict(path)) for path in paths]
    else:
        transport, ways = _core.Transport.SHM, [_core.Path(address=other.local_name)]
    return _core.Route(rank=other.rank, host=other.host, transport=transport, paths=ways)


def _prove_links(
    communicator: _core.Communicator, layout: Layout, rank: int, paths: Sequence[Sequence[Path]]
) -> tuple[Link, ...]:
    """The group's first call, in which each rank tells the others which interfaces it sends by."""
    infos, hops = layout.infos, layout.hops()
    if not hops:
        return ()
    outward = [paths[target] for source, target in hops if source == rank]
    text = " ".join(",".join(dict.fromkeys(path.interface for path in ways)) for ways in outward)
    size = _INTERFACES_BYTES * len(layout.lanes)
    joined = communicator.gather_bytes(
        os.fsencode(text)[:size].ljust(size), _core.PURPOSES["set_up"]
    )
    told = [
        iter(os.fsdecode(joined[at : at + size]).split(" ")) for at in range(0, len(joined), size)
    ]
    links = []
    for source, target in hops:
        transport = transport_between(infos[source], infos[target])
        names = next(told[source], "").split(",")
        links.append(Link(source, target, transport, tuple(names) if transport == "tcp" else ()))
    return tuple(links)
