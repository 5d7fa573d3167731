"""Listening sockets, on no more addresses than a job needs."""

import ctypes
import errno
import os
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import psutil

from lightning_ringstrategy.backend.bootstrap.interfaces import LOOPBACK, pin

EVERY_ADDRESS = ""

_BACKLOG = 4096  # conda's Python has a SOMAXCONN of 128. The kernel lowers it to its own limit
_SO_ATTACH_FILTER = 26
# In classic BPF: load the type of the packet's device, and keep the packet if that is loopback.
_FROM_LOOPBACK = [(0x20, 0, 0, 0xFFFFF01C), (0x15, 0, 1, 772), (6, 0, 0, 0xFFFFFFFF), (6, 0, 0, 0)]


def listen(addresses: Sequence[str], ports: range) -> list[socket.socket]:
    """Non-blocking sockets that share the first free port of `ports`. Port 0 stands for any."""
    # The kernel picks a port that is free on the first address, but perhaps not on the others.
    for port in ports if ports[0] else [0] * 8:
        try:
            return _listen_on_each(addresses, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, "every port is taken")


def listen_on(address: str, port: int) -> socket.socket:
    dual = address == EVERY_ADDRESS and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in address else socket.AF_INET
    ip, _, scope = address.partition("%")
    endpoint = (ip, port, 0, socket.if_nametoindex(scope)) if scope else (ip, port)
    listener = socket.create_server(endpoint, family=family, backlog=_BACKLOG, dualstack_ipv6=dual)
    listener.setblocking(False)
    return listener


def own_listener(port: int) -> int | None:
    """The descriptor with which this process listens on `port`."""
    for connection in psutil.Process().net_connections("tcp"):
        if (
            connection.status == psutil.CONN_LISTEN
            and connection.laddr
            and connection.laddr[1] == port
        ):
            return connection.fd
    return None


def confine_to_loopback(descriptor: int) -> None:
    """For a socket that torch has bound to every address. It keeps its connections."""
    # Linux before 5.7 lets only root do it.
    with socket.socket(fileno=os.dup(descriptor)) as listener, suppress(PermissionError):
        if listener.getsockname()[0] in ("::", "0.0.0.0"):
            pin(listener, LOOPBACK)


def drop_other_hosts(descriptor: int) -> None:
    """On Linux. Unlike a socket that is bound to loopback, it takes this host by any address."""
    if sys.platform == "linux":
        code = ctypes.create_string_buffer(
            b"".join(struct.pack("HBBI", *x) for x in _FROM_LOOPBACK)
        )
        program = struct.pack("HP", len(_FROM_LOOPBACK), ctypes.addressof(code))
        with socket.socket(fileno=os.dup(descriptor)) as listener:
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def _listen_on_each(addresses: Sequence[str], port: int) -> list[socket.socket]:
    listeners: list[socket.socket] = []
    with ExitStack() as on_failure:
        for address in addresses:
            try:
                listeners.append(on_failure.enter_context(listen_on(address, port)))
            except OSError as error:
                # An IPv6 address cannot be bound until its link has come up.
                if error.errno != errno.EADDRNOTAVAIL or not listeners:
                    raise
            port = listeners[0].getsockname()[1]
        on_failure.pop_all()
    return listeners
