"""The description of itself that each rank gives the others at the rendezvous."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.bootstrap.launch_info import machine

PACKAGE = "lightning-ringstrategy"

try:
    RELEASE = version(PACKAGE)
except PackageNotFoundError:  # a copy that pip did not install
    RELEASE = "unknown"


def own_version() -> str:
    return f"{RELEASE} (protocol {_core.PROTOCOL_VERSION})"


@dataclass(frozen=True, kw_only=True)
class RankInfo:
    rank: int  # global
    host: str
    machine: str  # the same for ranks that can share memory
    process: int = 0
    version: str = ""  # of this package

    # The place that it claims in the group.
    index: int = 0
    size: int = 1
    subset: list[int] | None = None  # the group's global ranks, unless they count up from 0

    # Set by the rendezvous.
    nonce: str = ""  # fresh for each rendezvous
    round_trip: float = 0.0  # seconds, to the store

    # For connecting a ring.
    transport: str = "auto"
    topology: str = "auto"
    local_name: str = ""  # of its listener for the ranks of its machine
    dialled: str | None = None  # the address at which it reaches the store
    inherits_network: bool = False  # whether the default group's survey holds for it

    extra: dict[str, Any] = field(default_factory=dict)  # JSON, for other users of the rendezvous

    @classmethod
    def here(cls, index: int, members: Sequence[int], **details: Any) -> "RankInfo":
        """This process's, as `members[index]` in a group of those global ranks."""
        return cls(
            rank=members[index],
            host=socket.gethostname(),
            machine=machine(),
            process=os.getpid(),
            version=own_version(),
            index=index,
            size=len(members),
            subset=None if list(members) == list(range(len(members))) else list(members),
            **details,
        )

    @property
    def members(self) -> Sequence[int]:
        return self.subset or range(self.size)

    def encode(self) -> dict[str, Any]:
        """Leaves out the defaults, so that it fits one packet on a path that drops large ones."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value != each.default}

    @classmethod
    def decode(cls, values: dict[str, Any]) -> "RankInfo":
        """Ignores unknown fields, so that a rank of another version gets as far as its refusal."""
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})
