"""Opens the c10d store without waiting for every rank, so that set-up can name a missing one."""

import errno
import math
import os
import secrets
import socket
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address

import psutil
from torch.distributed import DistError, PrefixStore, Store, TCPStore

from lightning_ringstrategy.backend.bootstrap.background_call import (
    BackgroundCall,
    WaitingWarning,
    warning_delay,
)
from lightning_ringstrategy.backend.bootstrap.descriptors import enough_descriptors, is_shortage
from lightning_ringstrategy.backend.bootstrap.interfaces import own_addresses
from lightning_ringstrategy.backend.bootstrap.launch_info import is_on_one_machine, started_together
from lightning_ringstrategy.backend.bootstrap.listening import (
    EVERY_ADDRESS,
    confine_to_loopback,
    drop_other_hosts,
    listen_on,
    own_listener,
)
from lightning_ringstrategy.backend.bootstrap.tunnels import is_tunnel
from lightning_ringstrategy.errors import MismatchError, RingTimeoutError
from lightning_ringstrategy.options import Settings, host_name

_LOCALHOST = "127.0.0.1"
_DIAL_SECONDS = 3  # at first; it doubles while nothing answers
_REDIAL_SECONDS = 0.025
_FILLING_SECONDS = _REDIAL_SECONDS + 0.05
_SPARE_DESCRIPTORS = 16  # for the server's event loop, and to dial it
_CONNECT_TIME = timedelta(seconds=60)


def open_store(address: str, port: int, rank: int, world_size: int, settings: Settings) -> TCPStore:
    """The store at MASTER_ADDR and MASTER_PORT. Rank 0 serves it, unless torchrun's agent does."""
    address = host_name("MASTER_ADDR", address)
    if not (0 < port < 2**16 or (port == 0 and world_size == 1)):
        raise ValueError(f"MASTER_PORT must be from 1 to 65535; got {port}")
    if not 0 <= rank < world_size:
        raise ValueError(
            f"rank {rank} is outside a world of size {world_size}. Ranks count from 0."
        )
    serves = rank == 0 and not _agent_serves()
    seconds = settings.timeout.total_seconds()
    if _agent_serves():  # it was up before this rank started
        seconds = min(seconds, settings.peer_timeout.total_seconds())
    elif is_on_one_machine(world_size) and not _is_loopback(address):
        address = _LOCALHOST
    opening = _Opening(address, port, serves, settings)
    # A rank 0 with no store can tell nobody, so the ranks that share its limit fail with it.
    spare = _SPARE_DESCRIPTORS + world_size * (
        serves or (_is_loopback(address) and not _agent_serves())
    )
    starting = not serves and 0 in started_together(world_size)
    who = f"rank {rank} ({socket.gethostname()})"
    whose = "its own store" if serves else "rank 0's store"
    where = _where(address, port)
    # torch's constructor ignores Ctrl-C, overruns its timeout, and waits for good on a silent port.
    with (
        enough_descriptors(rank, world_size, at_least=spare),
        BackgroundCall(opening.run) as call,
    ):
        if not call.ends_by(warning_delay(seconds, starting=starting)):
            message = f"{who} is waiting for {whose} at {where}: {opening.obstacle()}"
            warnings.warn(message, WaitingWarning, stacklevel=2)
        if not call.ends_by(seconds):
            raise RingTimeoutError(
                f"{who} waited {seconds:g} s for {whose} at {where}: {opening.obstacle()}", [0]
            )
        return call.result()


def root(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def served_by_rank_0(store: Store) -> bool:
    return isinstance(root(store), TCPStore) and not _agent_serves()


def is_served_here(store: Store) -> bool:
    return isinstance(tcp := root(store), TCPStore) and own_listener(tcp.port) is not None


def is_filling() -> bool:
    """Whether processes that were waiting for this one's store may have yet to dial it again."""
    return time.monotonic() - _Opening.served_at < _FILLING_SECONDS


def endpoint(store: Store) -> tuple[str, str]:
    """The store's host, and where the store is, for a message."""
    if isinstance(tcp := root(store), TCPStore):
        return tcp.host, _where(tcp.host, tcp.port)
    return "HOST", "the store"


def dialled_address(store: Store) -> str | None:
    """The numeric address at which this process reaches the store."""
    if not isinstance(tcp := root(store), TCPStore):
        return None
    with suppress(ValueError):
        return str(ip_address(tcp.host))
    # torch has resolved the name, and a second lookup may be slow or give another answer.
    connections = psutil.Process().net_connections("tcp")
    ends = [ip_address(each.raddr[0]) for each in connections if each.raddr[1:] == (tcp.port,)]
    return str(getattr(ends[0], "ipv4_mapped", None) or ends[0]) if ends else None


def close_to_other_hosts(store: Store, dialled: Sequence[str | None]) -> None:
    """For a job that has turned out to be on one machine. `dialled` has each rank's address."""
    tcp = root(store)
    if not isinstance(tcp, TCPStore) or (descriptor := own_listener(tcp.port)) is None:
        return
    if all(address and _is_loopback(address) for address in dialled):
        confine_to_loopback(descriptor)
    elif os.environ.get("MASTER_PORT") == str(tcp.port):  # else the program's own, for any use
        drop_other_hosts(descriptor)


def _where(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _is_loopback(address: str) -> bool:
    """By its text alone: a host's own name may resolve to loopback there, and not elsewhere."""
    with suppress(ValueError):
        return ip_address(address).is_loopback
    return address.lower() == "localhost"


def _address_to_serve(address: str, settings: Settings) -> str:
    if _is_loopback(address) and not settings.advertise:
        return _LOCALHOST if address.lower() == "localhost" else address
    # Behind NAT, or by a name that leads elsewhere from here, others dial an unknown address.
    found = {entry[4][0] for entry in socket.getaddrinfo(address, None)}
    for own in sorted(own_addresses(), key=lambda own: ":" in own.ip):
        is_meant = own.ip in found and not own.scoped and not _is_loopback(own.ip)
        if is_meant and (settings.interfaces or is_tunnel(own.interface)):
            return own.ip
    return EVERY_ADDRESS


def _agent_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


class _Opening:
    served_at = -math.inf  # when this process last began to serve a store

    def __init__(self, address: str, port: int, serves: bool, settings: Settings) -> None:
        self._address, self._port, self._serves, self._settings = address, port, serves, settings
        self._dial_seconds = _DIAL_SECONDS
        self._failure: Exception = TimeoutError()
        self._answered = False

    def run(self, abandoned: threading.Event) -> TCPStore:
        server, pause = None, 0.005
        while not abandoned.is_set():
            try:
                if self._serves and server is None:
                    server = self._serve()
                store = self._dial()
            except (OSError, UnicodeError, DistError) as error:
                if is_shortage(error):
                    raise
                if isinstance(error, TimeoutError):
                    self._dial_seconds = min(2 * self._dial_seconds, 24)
                self._failure = error
                abandoned.wait(pause := min(_REDIAL_SECONDS, pause * 1.5))
                continue
            if server is not None:
                self._expect_same(server, store)
                _Opening.served_at = time.monotonic()
            # An earlier failure's traceback would keep this frame, and so the store, open.
            self._failure = TimeoutError()
            return store
        raise self._failure

    def obstacle(self) -> str:
        """Why the store is not open yet, and what to change."""
        failure = self._failure
        if self._answered:
            return (
                "the port takes connections, but no store answers.\n"
                "If another program has it, choose another MASTER_PORT. Else rank 0 may be frozen."
            )
        if isinstance(failure, socket.gaierror | UnicodeError):
            return f"the name does not resolve ({failure}).\nSet MASTER_ADDR to rank 0's address."
        reason = getattr(failure, "strerror", None) or "no answer"
        if self._serves:
            return (
                f"{reason.lower()}.\nOn rank 0, MASTER_ADDR must be an address of its own host, "
                f"with port {self._port} open in the firewall."
            )
        if _agent_serves():
            return (
                f"{reason.lower()}.\ntorchrun's agent on that host serves it. For a job that goes "
                "on without that host, start every agent with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 "
                f"and --rdzv-backend=c10d. Else open port {self._port} in its firewall."
            )
        if isinstance(failure, ConnectionRefusedError):
            return (
                "connection refused.\nStart rank 0, and check that MASTER_ADDR is its host and "
                "that every rank, rank 0 too, has the same MASTER_ADDR and MASTER_PORT."
            )
        return (
            f"{reason.lower()}.\nCheck that MASTER_ADDR is an address of rank 0's host that this "
            f"host can reach, and that no firewall blocks port {self._port}."
        )

    def _serve(self) -> TCPStore:
        """torch would listen on every address, so it gets a socket that is already bound."""
        address = _address_to_serve(self._address, self._settings)
        try:
            listener = listen_on(address, self._port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            if own_listener(self._port) is not None:  # an earlier store of this process's
                with suppress(DistError):
                    return self._store(address or _LOCALHOST)
            raise MismatchError(
                f"rank 0 ({socket.gethostname()}) cannot serve the store on port {self._port}, "
                "which is in use.\n"
                "Either another job or program holds the port, or two processes claim rank 0. "
                "Give each job its own MASTER_PORT, and each process its own rank.",
                [0],
            ) from None
        self._port = listener.getsockname()[1]
        return self._store(address or _LOCALHOST, listener.detach())

    def _dial(self) -> TCPStore:
        # A plain connection first: it tells why it fails, where torch logs pages and tries again.
        self._answered = False
        with socket.create_connection((self._address, self._port), self._dial_seconds) as trial:
            # A link-local address keeps the interface that it came with.
            address = self._address if "%" in self._address else trial.getpeername()[0]
        self._answered = True
        return self._store(address)

    def _store(self, address: str, listener: int | None = None) -> TCPStore:
        """On rank 0, every store made here shares the process's one server on this port."""
        # Both ends look up the other's name, which can take many seconds. It counts as a timeout.
        patience = self._settings.timeout if self._serves else _CONNECT_TIME
        store = TCPStore(
            address,
            self._port,
            is_master=self._serves,
            timeout=patience,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener,
        )
        store.set_timeout(self._settings.timeout)
        return store

    def _expect_same(self, server: TCPStore, store: TCPStore) -> None:
        key = f"ring/{secrets.token_hex(8)}"
        server.add(key, 1)  # unlike `set`, it returns only once the server has it
        same = store.check([key])
        server.delete_key(key)
        if not same:
            raise MismatchError(
                f"rank 0 ({socket.gethostname()}) found another host's store at {self._address}, "
                f"port {self._port}.\n"
                "Either another job holds the port there, two processes claim rank 0, or "
                "MASTER_ADDR is not this host. Give rank 0 to the host that MASTER_ADDR names, "
                "and each job its own MASTER_PORT.",
                [0],
            )
