"""The steps that `doctor` and `bench` share: they set up a ring as a job does, and report."""

import logging
import os
import platform
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from difflib import get_close_matches
from importlib.metadata import version
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.bootstrap import secret
from lightning_ringstrategy.backend.bootstrap.agreement import (
    SAME_VERSION,
    check_version,
    expect_same,
    labels,
)
from lightning_ringstrategy.backend.bootstrap.background_call import BackgroundCall
from lightning_ringstrategy.backend.bootstrap.interfaces import Address, offered, own_addresses
from lightning_ringstrategy.backend.bootstrap.rank_info import PACKAGE, RankInfo, own_version
from lightning_ringstrategy.backend.bootstrap.rendezvous import meet
from lightning_ringstrategy.backend.bootstrap.store import open_store
from lightning_ringstrategy.backend.bootstrap.tunnels import is_tunnel
from lightning_ringstrategy.backend.group import NAME, RingGroup
from lightning_ringstrategy.cli.location import RankLocation
from lightning_ringstrategy.cli.report import Report
from lightning_ringstrategy.errors import MismatchError, PeerLostError, RingError, RingTimeoutError
from lightning_ringstrategy.options import PREFIX, VARIABLES, RingOptions, Settings, resolve
from lightning_ringstrategy.packages import HAS_LIGHTNING

T = TypeVar("T")

# From less than any packet to more than any.
_PROBE_BYTES = [2**power for power in range(9, 17)]


def join(
    location: RankLocation, options: RingOptions, report: Report
) -> tuple[RingGroup, list[RankInfo]]:
    """The default group, and a description of each rank."""
    with report.step("environment") as step:
        settings = resolve(options)
        step.summary = _environment(location, settings, report)
    with report.step("store") as step:
        store = open_store(
            location.address, location.port, location.rank, location.world_size, settings
        )
        infos = _meet_at_store(store, location, settings)
        step.summary = f"{labels(infos)} met at {location.address}, port {store.port}"
    with report.step("versions") as step:
        infos = _meet(store, location, settings, check_version, _describe_this_rank())
        report.facts["ranks"] = [
            {"rank": info.rank, "host": info.host, "machine": info.machine} | info.extra
            for info in infos
        ]
        step.summary = _compare_versions(infos, report)
    with report.step("ring") as step:
        os.environ.update(MASTER_ADDR=location.address, MASTER_PORT=str(store.port))
        group = bounded("the ring's set-up", settings, lambda: _open_ring(store, location, options))
        step.summary = group.description.removeprefix("ring: ")
        if group.connection.tunnels:
            step.summary += f"\n{_way_out_of_tunnel(group.connection.tunnels, infos)}"
    return group, infos


def bounded(what: str, settings: Settings, function: Callable[[], T]) -> T:
    """For calls that wait on the store, which has no deadline once its host has dropped off."""
    seconds = 2 * (settings.timeout + settings.peer_timeout).total_seconds() + 10
    with BackgroundCall(lambda _: function()) as call:
        if not call.ends_by(seconds):
            raise RingTimeoutError(
                f"{what} is still running on {socket.gethostname()} after {seconds:g} s.\n"
                "Check that no host is frozen or cut off, starting with rank 0's."
            )
        return call.result()


def _environment(location: RankLocation, settings: Settings, report: Report) -> str:
    host = socket.gethostname()
    variables = {k: v for k, v in sorted(os.environ.items()) if k.startswith(PREFIX) and v}
    for name in variables.keys() - set(VARIABLES):
        names = [known.removeprefix(PREFIX) for known in VARIABLES]
        near = get_close_matches(name.removeprefix(PREFIX).upper(), names, n=1)
        hint = "".join(f" Did you mean {PREFIX}{known}?" for known in near)
        report.warn(f"{name} is set on {host}, but nothing reads it.{hint}")
    addresses = [f"{a.interface} {a.ip}" for a in offered(own_addresses(), None) if a.up]
    lines = [
        f"rank {location.rank} of {location.world_size} on {host}, started by {location.launcher}",
        f"addresses: {', '.join(addresses) or 'only loopback'}",
    ]
    if location.launcher != "--ranks" and location.address == "127.0.0.1":
        lines.append("MASTER_ADDR is unset or 127.0.0.1, so only this host's ranks can meet")
    lines.append(f"it has {secret.find_secret(trust_network=settings.trust_network).origin}")
    for name in VARIABLES:
        if name in variables:
            is_secret = name == secret.VARIABLE
            lines.append(f"{name} is set" if is_secret else f"{name}={variables[name]}")
    return "\n".join(lines)


def _meet(
    store: dist.Store,
    location: RankLocation,
    settings: Settings,
    check: Callable[[list[RankInfo]], None],
    facts: dict[str, Any],
) -> list[RankInfo]:
    """What `check` raises, all ranks raise before the store can close."""
    return meet(
        dist.PrefixStore("lightning-ring", store),
        _rank_info(location, facts),
        secret=secret.find_secret(trust_network=settings.trust_network),
        timeout=settings.timeout,
        check=check,
    )[1]


def _rank_info(location: RankLocation, facts: dict[str, Any]) -> RankInfo:
    return RankInfo.here(location.rank, range(location.world_size), extra=facts)


def _meet_at_store(
    store: dist.TCPStore, location: RankLocation, settings: Settings
) -> list[RankInfo]:
    if lost := _first_size_lost(store, location.rank, settings):
        # Its short claim tells the others. Their reply may well be too long to arrive.
        with suppress(RingError):
            briefly = replace(settings, timeout=timedelta(seconds=1))
            _meet(store, location, briefly, _expect_no_black_hole, {"lost": lost})
        _expect_no_black_hole([_rank_info(location, {"lost": lost})])
    return _meet(store, location, settings, _expect_no_black_hole, {})


def _first_size_lost(store: dist.TCPStore, rank: int, settings: Settings) -> int | None:
    """A path that drops large packets would stall the meeting itself, with no word of why."""
    passed: list[tuple[int, float]] = []  # each size, and when it came back
    start = time.monotonic()

    def probe(_: threading.Event) -> None:
        # A connection that loses a packet is of no more use.
        spare = store.clone()  # type: ignore[attr-defined]
        for size in _PROBE_BYTES:
            spare.set(f"lightning-ring/probe/{rank}", "x" * size)
            spare.get(f"lightning-ring/probe/{rank}")
            passed.append((size, time.monotonic() - start))

    # Rank 0 has to hear of a loss before it gives up.
    patience = min(settings.peer_timeout, settings.timeout / 2).total_seconds()
    with BackgroundCall(probe) as call:
        latest = 0.0
        while not call.ends_by(latest + patience):
            if not passed:  # any other trouble with the store is the meeting's to name
                return None
            if latest == passed[-1][1]:
                return 2 * passed[-1][0]
            latest = passed[-1][1]
    return None


def _expect_no_black_hole(infos: Sequence[RankInfo]) -> None:
    if victims := [info for info in infos if "lost" in info.extra]:
        lost = min(info.extra["lost"] for info in victims)
        raise PeerLostError(
            f"between {labels(victims)} and rank 0's store, messages of {lost // 2} bytes pass and "
            f"those of {lost} vanish (an MTU black hole).\n"
            "Give the interfaces and switches on that path the same MTU, or lower it on the hosts, "
            "as with `ip link set eth0 mtu 1280`.",
            [info.rank for info in victims],
        )


def _describe_this_rank() -> dict[str, Any]:
    return {
        "open_links": {a.subnet: a.ip for a in _open_addresses()},
        "platform": f"{platform.system()} {platform.machine()}",
        "kernels": _core.KERNELS,
        "versions": {
            PACKAGE: own_version(),
            "torch": torch.__version__.partition("+")[0],  # builds for any device work together
            "lightning": version("lightning" if HAS_LIGHTNING else "pytorch-lightning"),
            "Python": ".".join(platform.python_version_tuple()[:2]),
        },
    }


def _open_addresses() -> list[Address]:
    addresses = offered(own_addresses(), None)
    return [a for a in addresses if a.up and not a.link_local and not is_tunnel(a.interface)]


def _way_out_of_tunnel(tunnels: Sequence[str], infos: Sequence[RankInfo]) -> str:
    hosts = list({info.machine: info.extra["open_links"] for info in infos}.values())
    # An address that two hosts have is on a bridge of each, such as Docker's.
    shared = [
        subnet
        for subnet in hosts[0]
        if len({links.get(subnet) for links in hosts} - {None}) == len(hosts)
    ]
    lines = [f"the gradients stay in the tunnel {', '.join(tunnels)}, where MASTER_ADDR lies"]
    if names := shared or [address.interface for address in _open_addresses()]:
        lines.append(
            f"{names[0]} may be faster, but is not encrypted. To use it, set `interfaces` on every "
            f"host:\n  LIGHTNING_RING_INTERFACES={names[0]}"
        )
    return "\n".join(lines)


def _compare_versions(infos: Sequence[RankInfo], report: Report) -> str:
    versions = [info.extra["versions"] for info in infos]
    for name in versions[0]:
        try:
            found = [each[name] for each in versions]
            expect_same(f"the version of {name}", infos, found, SAME_VERSION)
        except MismatchError as error:
            report.warn(str(error), error.ranks)
    return ", ".join(f"{name} {number}" for name, number in versions[0].items())


def _open_ring(store: dist.Store, location: RankLocation, options: RingOptions) -> RingGroup:
    # The step's summary replaces the start-up line.
    logging.getLogger("lightning_ringstrategy").setLevel(logging.WARNING)
    dist.init_process_group(
        NAME, store=store, rank=location.rank, world_size=location.world_size, pg_options=options
    )
    dist.new_group()  # as a Trainer does for its gradients
    assert isinstance(dist.group.WORLD, RingGroup)
    return dist.group.WORLD
