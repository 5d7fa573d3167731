"""The connections to all hosts, and the signals that arrive while they are open."""

import math
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, Queue
from types import FrameType

from lightning_ringstrategy.cli.run.connection import Connection, Event, Message
from lightning_ringstrategy.cli.run.hosts import Host
from lightning_ringstrategy.cli.run.request import Request

_TICK_SECONDS = 0.1
_BOUNCE_SECONDS = 0.4
_CLOSING_SECONDS = 3


class CannotStart(Exception):
    """Its text is for the user."""


class Interrupted(Exception):
    """A signal has come before the ranks have started."""


class Fleet:
    """Each connection begins with `first`, to which the agent replies with "facts"."""

    def __init__(self, request: Request, first: Message) -> None:
        self._request, self._first = request, first
        self._events: Queue[Event] = Queue(64)  # bounded, so that a slow terminal slows the ranks
        self._signalled_at = -math.inf
        self.connections: dict[Host, Connection] = {}
        self.signals: list[int] = []

    @contextmanager
    def open(self) -> Iterator[None]:
        for signum in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(signum) != signal.SIG_IGN:  # as under nohup
                signal.signal(signum, self._note)
        try:
            for host in self._request.hosts:
                self.connect(host)
            yield
        finally:
            deadline = time.monotonic() + _CLOSING_SECONDS
            for connection in self.connections.values():
                connection.close()
            for connection in self.connections.values():
                connection.kill(deadline)

    def connect(self, host: Host) -> None:
        try:
            self.connections[host] = Connection(host, self._request, self._first, self._events)
        except OSError as error:
            raise CannotStart(f"cannot run {self._request.ssh[0]}: {error.strerror}") from None

    def send(self, hosts: Iterable[Host], kind: str, **details: object) -> None:
        for host in hosts:
            if connection := self.connections.get(host):
                connection.send(kind, **details)

    def hear(self) -> tuple[Host, Message] | None:
        """None after a moment with no message."""
        with suppress(Empty):
            connection, message = self._events.get(timeout=_TICK_SECONDS)
            if message["kind"] == "lost":
                del self.connections[connection.host]
            return connection.host, message
        return None

    def replies(self, hosts: list[Host]) -> list[Message]:
        """One from each of these. Raises if any host is lost, or cannot do what it was asked."""
        heard: dict[Host, Message] = {}
        while not heard.keys() >= set(hosts):
            if self.signals:
                raise Interrupted
            if event := self.hear():
                heard[event[0]] = event[1]
        failed = [host for host in self._request.hosts if "reason" in heard.get(host, ())]
        lines = [f"  {host.destination}: {heard[host]['reason']}" for host in failed]
        if lost := [host for host in failed if heard[host]["kind"] == "lost" and not host.is_here]:
            command = " ".join([*self._request.ssh, lost[0].destination, "true"])
            lines.append(f"On every host, a command such as `{command}` must work with no prompt.")
        if failed:
            raise CannotStart("\n".join(["not every host is ready", *lines]))
        return [heard[host] for host in hosts]

    def _note(self, signum: int, frame: FrameType | None) -> None:
        # A wrapper such as `timeout` sends its signal twice: to the process, and to the group.
        if time.monotonic() > self._signalled_at + _BOUNCE_SECONDS:
            self._signalled_at = time.monotonic()
            self.signals.append(signum)
