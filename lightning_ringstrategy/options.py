"""Validated options, and where their values come from."""

import ipaddress
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from difflib import get_close_matches
from functools import partial
from numbers import Real
from typing import Any

TRANSPORTS = ("auto", "shm", "tcp")
TOPOLOGIES = ("auto", "ring", "bidirectional", "hierarchical")


def choice(name: str, value: object, valid: Iterable[str]) -> str:
    """One of the `valid` names, in any letter case."""
    if isinstance(value, str) and (lowered := value.strip().lower()) in valid:
        return lowered
    raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}; got {value!r}")


def non_negative(name: str, value: object) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0:
        return float(value)
    raise ValueError(f"{name} must be a number >= 0; got {value!r}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise ValueError(f"{name} must be True or False; got {value!r}")


def switch(name: str, value: object) -> bool:
    """A flag that may come as text, from the environment."""
    words = {"1": True, "true": True, "0": False, "false": False}
    return flag(name, words.get(value.strip().lower(), value) if isinstance(value, str) else value)


def duration(name: str, value: Any) -> timedelta:
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    # torch's store overflows beyond a few centuries.
    if isinstance(value, bool) or not 0 < seconds <= 1e9:
        raise ValueError(
            f"{name} must be a timedelta or a number of seconds, above 0 and at most 1e9; "
            f"got {value!r}"
        )
    return timedelta(seconds=seconds)


def interface_list(name: str, value: object) -> tuple[str, ...]:
    """Names and subnets, from a list or from text with commas."""
    items = value.split(",") if isinstance(value, str) else value
    if not (isinstance(items, Sequence) and items and all(_is_word(item) for item in items)):
        raise ValueError(
            f"{name} must list interface names or subnets, as in ['eth0', '10.0.1.0/24']; "
            f"got {value!r}"
        )
    entries = [item.strip() for item in items]
    try:
        entries = [str(ipaddress.ip_network(e, strict=False)) if "/" in e else e for e in entries]
    except ValueError as error:
        raise ValueError(f"{name} has a bad subnet: {error}") from None
    return tuple(dict.fromkeys(entries))


def port_span(name: str, value: object) -> str:
    """As "first-last". A single port stands for a range of one."""
    if found := re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", str(value)):
        first, last = int(found[1]), int(found[2] or found[1])
        if 0 < first <= last < 2**16:
            return f"{first}-{last}"
    raise ValueError(f"{name} must be like '29600-29700', within 1 to 65535; got {value!r}")


def host_name(name: str, value: object) -> str:
    if _is_word(value):
        host = str(value).strip().removeprefix("[").removesuffix("]")
        if host.count(":") != 1 and "/" not in host:
            return host
    raise ValueError(f"{name} must be a host name or an address, with no port; got {value!r}")


def _is_word(value: object) -> bool:
    return isinstance(value, str) and len(value.split()) == 1


def unknown_option(owner: str, name: str, valid: Iterable[str]) -> TypeError:
    names = sorted(valid)
    hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, names, n=1))
    return TypeError(f"{owner} has no option {name!r}.{hint} Its options: {', '.join(names)}.")


# For each option of RingOptions: its check, and its default.
_RULES: dict[str, tuple[Callable[[str, Any], Any], Any]] = {
    "transport": (partial(choice, valid=TRANSPORTS), "auto"),
    "topology": (partial(choice, valid=TOPOLOGIES), "auto"),
    "interfaces": (interface_list, None),
    "port_range": (port_span, None),
    "advertise": (host_name, None),
    "trust_network": (switch, False),
    "timeout": (duration, timedelta(minutes=30)),
    "peer_timeout": (duration, timedelta(seconds=30)),
}

PREFIX = "LIGHTNING_RING_"
# Every environment variable that this package reads.
VARIABLES = tuple(PREFIX + name.upper() for name in (*_RULES, "job", "secret"))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """RingOptions with every value filled in."""

    transport: str
    topology: str
    interfaces: tuple[str, ...] | None
    port_range: str | None
    advertise: str | None
    trust_network: bool
    timeout: timedelta
    peer_timeout: timedelta

    @property
    def ports(self) -> range:
        """Those that a rank may listen on. Port 0 stands for any."""
        first, last = map(int, (self.port_range or "0-0").split("-"))
        return range(first, last + 1)


@dataclass(frozen=True, kw_only=True)
class RingOptions:
    """Options of the "ring" backend, for `pg_options`.

    An option left at None comes from `LIGHTNING_RING_<NAME>`, else from its default.

    Args:
        transport: "auto" (shared memory within a host, TCP between hosts), "shm" or "tcp".
        topology: "auto", "ring", "bidirectional" or "hierarchical".
        interfaces: Names or subnets of the cables to use together. Else the fastest that works.
        port_range: The ports to listen on, as in "29600-29700".
        advertise: The name or address that peers dial, for a host behind NAT.
        trust_network: Whether hosts meet with no secret, so that anyone who reaches them can join.
        timeout: Seconds, or a timedelta, to wait for set-up and for a late rank. 30 minutes.
        peer_timeout: The same, for a rank that is silent or cannot be reached. 30 seconds.
    """

    transport: str | None = None
    topology: str | None = None
    interfaces: Sequence[str] | None = None
    port_range: str | None = None
    advertise: str | None = None
    trust_network: bool | None = None
    timeout: float | timedelta | None = None
    peer_timeout: float | timedelta | None = None

    def __new__(cls, **options: Any) -> "RingOptions":
        for name in options.keys() - _RULES.keys():
            raise unknown_option("RingOptions", name, _RULES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in given(self).items():
            check, _ = _RULES[name]
            object.__setattr__(self, name, check(name, value))


def given(options: RingOptions) -> dict[str, Any]:
    values = {field.name: getattr(options, field.name) for field in fields(options)}
    return {name: value for name, value in values.items() if value is not None}


def refuse_stray_variables(options: Iterable[str]) -> None:
    """Only those much like an option: Kubernetes sets others for a service of our name."""
    read = [variable.removeprefix(PREFIX).lower() for variable in VARIABLES]
    for variable, value in os.environ.items():
        name = variable.removeprefix(PREFIX)
        if name == variable or not value or variable in VARIABLES:
            continue
        for near in get_close_matches(name.lower(), {*read, *options}, n=1, cutoff=0.85):
            cure = f"Pass {near} to RingStrategy."
            if near in read:
                cure = f"Did you mean LIGHTNING_RING_{near.upper()}?"
            raise ValueError(f"{variable} is set, but nothing reads it. {cure}")


def resolve(options: RingOptions, parent: Settings | None = None) -> Settings:
    """Takes each value from `options`, else the parent group, the environment or the default."""
    values = given(options)
    for name, (check, default) in _RULES.items():
        variable = f"LIGHTNING_RING_{name.upper()}"
        if name in values:
            continue
        if parent is not None:
            values[name] = getattr(parent, name)
        elif os.environ.get(variable):
            values[name] = check(variable, os.environ[variable])
        else:
            values[name] = default
    return Settings(**values)
