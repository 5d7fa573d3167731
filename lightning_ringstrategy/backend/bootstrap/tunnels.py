"""Detects a MASTER_ADDR that lies in a tunnel, such as WireGuard's or Tailscale's."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

from lightning_ringstrategy.backend.bootstrap.interfaces import Address, source_towards

# WireGuard, Tailscale and most others are point-to-point. These names cover the rest.
_NAMES = re.compile(r"(wg|tailscale|u?tun|tap|zt|feth|nebula|ipsec|vti|xfrm|vpn).*")


def is_tunnel(interface: str) -> bool:
    state = psutil.net_if_stats().get(interface)
    return bool(_NAMES.fullmatch(interface) or (state and "pointopoint" in state.flags))


def tunnels_to_store(
    own: Sequence[Address], dialled: str | None, dialled_by_others: Iterable[str | None] = ()
) -> tuple[str, ...]:
    """This host's tunnels by which it reaches the store, or by which others reach it here."""
    ends = set(dialled_by_others)
    if dialled:
        with suppress(OSError):
            ends.add(source_towards(dialled))
    used = dict.fromkeys(address.interface for address in own if address.ip in ends)
    return tuple(filter(is_tunnel, used))
