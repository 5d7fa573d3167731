"""What a host finds out before a job: its versions, its files, and the way to rank 0's host."""

from __future__ import annotations  # a Python that is too old must get as far as saying so

import errno
import hashlib
import os
import random
import socket
import sys
import threading
import time
from importlib.metadata import distributions

_PACKAGES = "lightning-ringstrategy", "torch", "lightning", "pytorch-lightning", "hydra-core"
_DIAL_SECONDS = 4


def versions(path: list[str]) -> dict[str, str | None]:
    found: dict[str, str | None] = {"Python": "{}.{}".format(*sys.version_info)}
    for name in _PACKAGES:
        package = next(iter(distributions(name=name, path=path)), None)
        # torch's builds for any device work together.
        found[name] = package.version.partition("+")[0] if package else None
    return found


def digest(path: str) -> str | None:
    """None if there is no such file."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as file:
        return hashlib.sha256(file.read().replace(b"\r\n", b"\n")).hexdigest()


def own_addresses() -> list[str]:
    """Those that another host might dial, IPv4 first."""
    import psutil

    states = psutil.net_if_stats()
    return [
        entry.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and name in states and states[name].isup
        if entry.address != "::1" and not entry.address.startswith(("127.", "fe80:"))
    ]


def listen(first: int, last: int, on_loopback: bool) -> socket.socket:
    """On a port by chance, as another job may have chosen its own and not yet be listening."""
    dual = not on_loopback and socket.has_dualstack_ipv6()
    family, address = socket.AF_INET6 if dual else socket.AF_INET, "127.0.0.1" * on_loopback
    for port in random.sample(range(first, last + 1), last + 1 - first):
        try:
            return socket.create_server((address, port), family=family, dualstack_ipv6=dual)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))


def dial(addresses: list[str], port: int, token: str) -> dict[str, str]:
    """For each address, what is wrong with it, or nothing."""
    failures = dict.fromkeys(addresses, "no answer")

    def attempt(address: str) -> None:
        try:
            with socket.create_connection((address, port), _DIAL_SECONDS) as connection:
                is_ours = connection.recv(len(token)) == token.encode()
            failures[address] = "" if is_ours else "another program answers"
        except (OSError, UnicodeError) as error:
            failures[address] = (getattr(error, "strerror", None) or "no answer").lower()

    threads = [threading.Thread(target=attempt, args=[each], daemon=True) for each in addresses]
    deadline = time.monotonic() + _DIAL_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))  # a name's lookup has no timeout
    return dict(failures)
