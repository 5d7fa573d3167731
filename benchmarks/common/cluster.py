"""Several hosts on one machine: network namespaces, joined by switches and cables.

The namespaces have no names. Only this process's descriptors and the processes inside them keep
them alive, so nothing is left behind, and nothing is added to the machine's own network.
"""

import ctypes
import ipaddress
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from typing_extensions import Self

from benchmarks.common.delay_line import Delay, make_tap

T = TypeVar("T")

_NET, _UTS, _MOUNT = 0x40000000, 0x04000000, 0x00020000  # CLONE_NEW*
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000  # MS_*
_RESOLVER_FILES = ("hosts", "nsswitch.conf")
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *args: object) -> None:
    if getattr(_libc, function)(*args):
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")


def _on_a_thread(function: Callable[[], T]) -> T:
    """Namespaces belong to threads, so the caller stays where it is."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@dataclass(frozen=True)
class Host:
    """It can be pickled, so a rank may cut its own cable. Its name resolves to 127.0.1.1."""

    name: str
    net: str  # the paths of its namespaces
    uts: str
    etc: Path  # what it sees in place of /etc/hosts and /etc/nsswitch.conf
    addresses: dict[str, str] = field(default_factory=dict, compare=False)  # by interface

    @property
    def address(self) -> str:
        """That of its first interface."""
        return next(iter(self.addresses.values()))

    def enter(self) -> None:
        """Moves the calling thread here, with the threads and processes that it starts later."""
        self._join(self.net, _NET)
        self._join(self.uts, _UTS)
        _call("unshare", _MOUNT)
        _call("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None)
        for name in _RESOLVER_FILES:
            source, target = bytes(self.etc / name), f"/etc/{name}".encode()
            _call("mount", source, target, None, ctypes.c_ulong(_BIND), None)

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Calls a function here. A socket that it returns stays on this host's network."""
        return _on_a_thread(lambda: (self.enter(), function(*args))[1])

    def command(self, *command: str | Path) -> list[str]:
        """The command line that runs `command` here, in the same process."""
        mounts = "".join(f'mount -n --bind "$0/{name}" /etc/{name} && ' for name in _RESOLVER_FILES)
        enter = ["nsenter", f"--net={self.net}", f"--uts={self.uts}", "unshare", "--mount"]
        return [*enter, "sh", "-c", f'{mounts}exec "$@"', str(self.etc), *map(str, command)]

    def run(self, *command: str, text: str = "") -> str:
        """The output of a networking tool, given `text` as its input."""
        line = ["nsenter", f"--net={self.net}", *command]
        result = subprocess.run(line, input=text, capture_output=True, text=True, timeout=60)
        if result.returncode:
            raise RuntimeError(f"{' '.join(command)} on {self.name}: {result.stderr}{text}")
        return result.stdout

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", text="".join(f"{line}\n" for line in lines))

    def nft(self, script: str) -> None:
        """`nft("flush ruleset")` takes every rule away again."""
        self.run("nft", "--file", "-", text=script + "\n")

    def drop(self, match: str = "") -> None:
        """Silently drops what arrives from other hosts and matches, as in "meta length > 1400"."""
        chain = f'type filter hook input priority 0; iifname != "lo" {match} drop;'
        self.nft(f"table inet firewall {{ chain input {{ {chain} }}; }}")

    def sysctl(self, name: str, value: object) -> None:
        """`name` is a path under /proc/sys/net, as in "ipv4/ip_forward"."""
        self.call(Path("/proc/sys/net", name).write_text, str(value))

    def down(self, interface: str) -> None:
        self.ip(f"link set {interface} down")

    def up(self, interface: str) -> None:
        self.ip(f"link set {interface} up")

    def mtu(self, interface: str, size: int) -> None:
        self.ip(f"link set {interface} mtu {size}")

    def shape(self, interface: str, mbit: float, queue_seconds: float = 0.05) -> None:
        """Limits what leaves by the interface. After a pause, the first `burst` bytes are free."""
        burst = max(72 * 1024, round(mbit * 125))  # one offloaded segment, or a millisecond
        bucket = f"tbf rate {mbit}mbit burst {burst} latency {queue_seconds}s"
        self.run("tc", "qdisc", "replace", "dev", interface, "root", *bucket.split())

    def sent(self, interface: str) -> int:
        """The bytes that have left by the interface."""
        (link,) = json.loads(self.run("ip", "-json", "-stats", "link", "show", interface))
        return link["stats64"]["tx"]["bytes"]

    def know(self, name: str, address: str) -> None:
        """Makes a name resolve on this host."""
        with (self.etc / "hosts").open("a") as file:
            file.write(f"{address} {name}\n")

    @staticmethod
    def _join(path: str, kind: int) -> None:
        with open(path) as namespace:
            _call("setns", namespace.fileno(), kind)


class Cluster:
    """A context manager. Making a host needs CAP_SYS_ADMIN, else it raises PermissionError.

    `subnet` defaults to the next of 10.0.0.0/24, 10.0.1.0/24 and so on, and hosts take its
    addresses in order. With "" they have only IPv6 link-local ones. `name` is the interface's name
    on every host, or one for each, and defaults to a host's next of eth0, eth1 and so on.
    """

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._names = (f"node{index}" for index in itertools.count())
        self._subnets = (f"10.0.{index}.0/24" for index in itertools.count())
        # The kernel takes up to a second to start a pair whose ends have the same index.
        self._indices = itertools.count(100)
        self._interfaces: dict[Host, itertools.count[int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def host(self, name: str | None = None) -> Host:
        name = name or next(self._names)

        def make() -> list[int]:
            _call("unshare", _NET | _UTS)
            _call("sethostname", name.encode(), ctypes.c_size_t(len(name.encode())))
            # IPv6 addresses are usable at once, and survive a link that goes down.
            Path("/proc/sys/net/ipv6/conf/default/accept_dad").write_text("0")
            Path("/proc/sys/net/ipv6/conf/default/keep_addr_on_down").write_text("1")
            return [os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts")]

        descriptors = _on_a_thread(make)
        for descriptor in descriptors:
            self._stack.callback(os.close, descriptor)
        etc = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        (etc / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        (etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        net, uts = (f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in descriptors)
        host = Host(name, net, uts, etc)
        host.up("lo")
        self._interfaces[host] = itertools.count()
        return host

    def hosts(self, count: int) -> list[Host]:
        return [self.host() for _ in range(count)]

    def cable(
        self,
        first: Host,
        second: Host,
        *,
        mbit: float | None = None,
        subnet: str | None = None,
        name: str | Sequence[str] | None = None,
    ) -> str:
        """Joins two hosts point to point, and returns the subnet."""
        subnet = next(self._subnets) if subnet is None else subnet
        names = self._name([first, second], name)
        self._pair(first, names[0], second, names[1])
        self._configure([first, second], names, subnet, mbit)
        return subnet

    def long_switch(
        self, hosts: Sequence[Host], *, round_trip: float = 0, mbit: float | None = None
    ) -> Delay:
        """Joins hosts that are all `round_trip` seconds apart. `mbit` limits what each sends."""
        names, stop = self._name(hosts, None), threading.Event()
        ends = [host.call(make_tap, name) for host, name in zip(hosts, names, strict=True)]
        for end in ends:
            self._stack.callback(os.close, end)
        delay = Delay(Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "seconds"))
        delay.set(round_trip)
        (thread := threading.Thread(target=delay.carry, args=(ends, stop))).start()
        self._stack.callback(thread.join)
        self._stack.callback(stop.set)
        self._configure(hosts, names, next(self._subnets), mbit)
        return delay

    def switch(
        self,
        hosts: Sequence[Host],
        *,
        mbit: float | None = None,
        subnet: str | None = None,
        name: str | Sequence[str] | None = None,
    ) -> Host:
        """Returns the switch, whose interfaces are port0, port1 and so on in the hosts' order."""
        subnet = next(self._subnets) if subnet is None else subnet
        names = self._name(hosts, name)
        switch = self.host("switch")
        switch.ip("link add fabric up type bridge mcast_snooping 0")
        for index, (host, interface) in enumerate(zip(hosts, names, strict=True)):
            self._pair(host, interface, switch, f"port{index}")
            switch.ip(f"link set port{index} master fabric up")
            if mbit:
                switch.shape(f"port{index}", mbit)
        self._configure(hosts, names, subnet, mbit)
        return switch

    def _name(self, hosts: Sequence[Host], name: str | Sequence[str] | None) -> list[str]:
        if name is None:
            return [f"eth{next(self._interfaces[host])}" for host in hosts]
        return [name] * len(hosts) if isinstance(name, str) else list(name)

    def _pair(self, first: Host, first_name: str, second: Host, second_name: str) -> None:
        near = f"name {first_name} index {next(self._indices)}"
        far = f"name {second_name} index {next(self._indices)} netns {second.net}"
        first.ip(f"link add {near} type veth peer {far}")

    @staticmethod
    def _configure(
        hosts: Sequence[Host], names: Sequence[str], subnet: str, mbit: float | None
    ) -> None:
        for number, (host, name) in enumerate(zip(hosts, names, strict=True), 1):
            lines = [f"link set {name} up"]
            if subnet:
                network = ipaddress.ip_network(subnet)
                host.addresses[name] = str(network[number])
                lines.insert(0, f"address add {network[number]}/{network.prefixlen} dev {name}")
            host.ip(*lines)
            if mbit:
                host.shape(name, mbit)


def require_hosts() -> None:
    """Ends a benchmark at its start if this machine cannot make them."""
    try:
        with Cluster() as trial:
            trial.host()
    except (PermissionError, FileNotFoundError, RuntimeError) as error:
        sys.exit(f"Making hosts needs root, iproute2 and util-linux: {error}")
