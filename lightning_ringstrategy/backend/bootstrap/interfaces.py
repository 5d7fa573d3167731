"""This host's addresses and routes."""

import re
import socket
import sys
from collections import defaultdict
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import NamedTuple

import psutil

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Of one interface, and link-local ones in all: a container host has one for every container.
_MOST_ADDRESSES = 32
# A Mac has about ten of these, for AirDrop, iCloud and its own chips. Their link-local addresses
# lead to no peer, and their pairs would use up the attempts before a Thunderbolt cable's turn.
_APPLES_OWN = re.compile(r"(anpi|ap|awdl|llw|utun)\d+")


class Address(NamedTuple):
    interface: str
    ip: str
    subnet: str
    up: bool

    @property
    def link_local(self) -> bool:
        return ip_address(self.ip).is_link_local

    @property
    def scoped(self) -> bool:
        """An IPv6 link-local address means nothing without the interface that leads to it."""
        return ":" in self.ip and self.link_local


def own_addresses() -> list[Address]:
    states = psutil.net_if_stats()
    found = []
    for label, entries in sorted(psutil.net_if_addrs().items()):
        interface = label.partition(":")[0]  # "eth0:1" is an alias
        up = interface in states and states[interface].isup
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                ip = ip_address(entry.address.partition("%")[0])
                mask = entry.netmask
                prefix = int(ip_address(mask)).bit_count() if mask else ip.max_prefixlen
                subnet = ip_network((ip, prefix), strict=False)
                found.append(Address(interface, str(ip), str(subnet), up))
    return found


def is_listed(address: Address, listed: Sequence[str]) -> bool:
    ip = ip_address(address.ip)
    return address.interface in listed or any(ip in subnet for subnet in _subnets(listed))


def offered(own: Sequence[Address], listed: Sequence[str] | None) -> list[Address]:
    """The addresses that other hosts may try, the likeliest first.

    Every interface has a link-local address. It is offered only where there is no other, or where
    cables share a subnet. Linux answers ARP for that subnet on any of them and sends all replies by
    one, while IPv6 link-local traffic keeps to its own interface both ways.
    """
    chosen = [address for address in own if not listed or is_listed(address, listed)]
    ordinary = [address for address in chosen if not address.link_local]
    numbered = {address.interface for address in ordinary}
    sharing = {
        one.interface
        for one in chosen
        for other in chosen
        if one.subnet == other.subnet and one.interface != other.interface and not one.scoped
    }
    local = [
        address
        for address in own
        if address.link_local
        and (listed or not _leads_to_no_peer(address.interface))
        and (
            address.interface in sharing
            or (address in chosen and address.interface not in numbered)
        )
    ]
    kinds: dict[str, list[Address]] = defaultdict(list)
    for address in sorted(ordinary + local, key=lambda address: not address.up):
        if not ip_address(address.ip).is_loopback:
            kinds["" if address.link_local else address.interface].append(address)
    return [address for kind in kinds.values() for address in kind[:_MOST_ADDRESSES]]


def loopbacks(listed: Sequence[str] | None) -> list[str]:
    """An address in each listed loopback subnet. They stand for cables within one machine."""
    subnets = [subnet for subnet in _subnets(listed or []) if subnet.is_loopback]
    return list(dict.fromkeys(str(subnet[min(1, subnet.num_addresses - 1)]) for subnet in subnets))


def source_towards(ip: str) -> str:
    """This host's address on its route to `ip`. Raises OSError if it has none."""
    with socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))  # picks a route, and sends nothing
        return str(probe.getsockname()[0]).partition("%")[0]


def stated_rate(interface: str) -> float:
    """In bytes a second. Wi-Fi and most tunnels state none, and count as 1 Gbit."""
    state = psutil.net_if_stats().get(interface)
    mbit = state.speed if state else 0
    # Some virtual interfaces state 10 Mbit, whatever they carry.
    return (mbit if mbit >= 100 else 1000) * 1e6 / 8


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def pin(connection: socket.socket, interface: str) -> None:
    if sys.platform == "darwin":
        # IPV6_BOUND_IF and IP_BOUND_IF, which Python does not name.
        six = connection.family == socket.AF_INET6
        level, option = (socket.IPPROTO_IPV6, 125) if six else (socket.IPPROTO_IP, 25)
        connection.setsockopt(level, option, socket.if_nametoindex(interface))
    else:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())


def _leads_to_no_peer(interface: str) -> bool:
    """What arrives at a bridge's port, such as a container's cable, goes to the bridge."""
    folder = Path("/sys/class/net", interface)
    try:
        # /sys may show another network namespace than this process's.
        ours = int((folder / "ifindex").read_text()) == socket.if_nametoindex(interface)
    except OSError:
        ours = False
    return bool(_APPLES_OWN.fullmatch(interface)) or (ours and (folder / "brport").exists())


def _subnets(listed: Sequence[str]) -> list[IPv4Network | IPv6Network]:
    subnets = []
    for entry in listed:
        try:
            subnets.append(ip_network(entry))
        except ValueError:
            continue  # an interface's name
    return subnets
