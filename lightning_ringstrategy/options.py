"""Validated options, and where their values come from."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from datetime import timedelta
from difflib import get_close_matches
from functools import partial
from numbers import Real
from typing import Any

TRANSPORTS = ("auto", "shm", "tcp")
TOPOLOGIES = ("auto", "ring", "bidirectional")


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


def unknown_option(owner: str, name: str, valid: Iterable[str]) -> TypeError:
    names = sorted(valid)
    hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, names, n=1))
    return TypeError(f"{owner} has no option {name!r}.{hint} Its options: {', '.join(names)}.")


# For each option of RingOptions: its check, and its default.
_RULES: dict[str, tuple[Callable[[str, Any], Any], Any]] = {
    "transport": (partial(choice, valid=TRANSPORTS), "auto"),
    "topology": (partial(choice, valid=TOPOLOGIES), "auto"),
    "timeout": (duration, timedelta(minutes=30)),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """RingOptions with every value filled in."""

    transport: str
    topology: str
    timeout: timedelta


@dataclass(frozen=True, kw_only=True)
class RingOptions:
    """Options of the "ring" backend, for `pg_options`.

    An option left at None comes from `LIGHTNING_RING_<NAME>`, else from its default.

    Args:
        transport: "auto" (shared memory within a host, TCP between hosts), "shm" or "tcp".
        topology: "auto", "ring" or "bidirectional".
        timeout: Seconds, or a timedelta, to wait for set-up and for a late rank. 30 minutes.
    """

    transport: str | None = None
    topology: str | None = None
    timeout: float | timedelta | None = None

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
