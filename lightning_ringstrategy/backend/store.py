"""Opens the c10d store without waiting for every rank, so that set-up can name a missing one."""

import os
import secrets
import socket
import threading
import warnings
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, Store, TCPStore

from lightning_ringstrategy.backend.errand import Errand, WaitingWarning, warning_delay
from lightning_ringstrategy.errors import MismatchError, RingTimeoutError
from lightning_ringstrategy.options import duration, host_name

_DIAL_SECONDS = 3
_REDIAL_SECONDS = 0.05


def open_store(
    address: str, port: int, rank: int, world_size: int, timeout: float | timedelta
) -> TCPStore:
    """The store at MASTER_ADDR and MASTER_PORT. Rank 0 serves it, unless torchrun's agent does."""
    address, timeout = host_name("MASTER_ADDR", address), duration("timeout", timeout)
    if not (0 < port < 2**16 or (port == 0 and world_size == 1)):
        raise ValueError(f"MASTER_PORT must be from 1 to 65535; got {port}")
    if not 0 <= rank < world_size:
        raise ValueError(
            f"rank {rank} is outside a world of size {world_size}. Ranks count from 0."
        )
    serves = rank == 0 and not _agent_serves()
    opening, seconds = _Opening(address, port, serves, timeout), timeout.total_seconds()
    who = f"rank {rank} ({socket.gethostname()})"
    whose = "its own store" if serves else "rank 0's store"
    where = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    # torch's constructor ignores Ctrl-C, overruns its timeout, and waits for good on a silent port.
    with Errand(opening.run) as errand:
        if not errand.ends_by(warning_delay(seconds)):
            message = f"{who} is waiting for {whose} at {where}: {opening.obstacle()}"
            warnings.warn(message, WaitingWarning, stacklevel=2)
        if not errand.ends_by(seconds):
            raise RingTimeoutError(
                f"{who} waited {seconds:g} s for {whose} at {where}: {opening.obstacle()}", [0]
            )
        return errand.result()


def served_by_rank_0(store: Store) -> bool:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return isinstance(store, TCPStore) and not _agent_serves()


def _agent_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


class _Opening:
    def __init__(self, address: str, port: int, serves: bool, timeout: timedelta) -> None:
        self._address, self._port, self._serves, self._timeout = address, port, serves, timeout
        self._failure: Exception = TimeoutError()
        self._answered = False

    def run(self, abandoned: threading.Event) -> TCPStore:
        server = self._serve() if self._serves else None
        pause = 0.005
        while not abandoned.is_set():
            try:
                store = self._dial()
            except (OSError, UnicodeError, DistError) as error:
                self._failure = error
                abandoned.wait(pause := min(_REDIAL_SECONDS, pause * 1.5))
                continue
            if server is not None:
                self._expect_same(server, store)
                # Lets in all who were waiting, so that set-up sees it if they are too many.
                abandoned.wait(2 * _REDIAL_SECONDS)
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
        if isinstance(failure, ConnectionRefusedError):
            return (
                "connection refused.\nStart rank 0, and check that MASTER_ADDR is its host and "
                "that every rank has the same MASTER_PORT."
            )
        return (
            f"{reason.lower()}.\nCheck that MASTER_ADDR is an address of rank 0's host that this "
            f"host can reach, and that no firewall blocks port {self._port}."
        )

    def _serve(self) -> TCPStore:
        try:
            server = self._store("127.0.0.1")
        except DistError as error:
            raise MismatchError(
                f"rank 0 ({socket.gethostname()}) cannot serve the store on port {self._port}: "
                f"{str(error).splitlines()[0]}\n"
                "Either two processes claim rank 0, or another program or an earlier job holds "
                "the port. Give each process its own rank, or choose another MASTER_PORT.",
                [0],
            ) from None
        self._port = server.port
        return server

    def _dial(self) -> TCPStore:
        # A plain connection first: it tells why it fails, where torch logs pages and tries again.
        self._answered = False
        socket.create_connection((self._address, self._port), _DIAL_SECONDS).close()
        self._answered = True
        return self._store(self._address)

    def _store(self, address: str) -> TCPStore:
        """On rank 0, every store made here shares the process's one server on this port."""
        store = TCPStore(
            address,
            self._port,
            is_master=self._serves,
            timeout=timedelta(seconds=_DIAL_SECONDS),
            wait_for_workers=False,
            multi_tenant=True,
        )
        store.set_timeout(self._timeout)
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
                "Either two processes claim rank 0, or MASTER_ADDR is not this host. Give each "
                "process its own rank, and rank 0 to the host that MASTER_ADDR names.",
                [0],
            )
