"""The secret and command that a launcher hands to the ranks it starts, off the command line."""

import json
import os
import secrets
import sys
from dataclasses import asdict, dataclass, field

VARIABLE = "_LIGHTNING_RING_PARENT"  # the parent's process id, its StateFile, and the Handover
RUN_VARIABLE = "_LIGHTNING_RING_RUN"  # a FromRun, as JSON

# At import, or whatever the script starts before its first run would inherit the secret.
at_import = os.environ.pop(VARIABLE, None)
_from_run = os.environ.pop(RUN_VARIABLE, None)


@dataclass(frozen=True, kw_only=True)
class Handover:
    secret: str | None = field(repr=False)  # None if other hosts start ranks of the job too
    command: list[str]  # the parent's; a launcher adds to its children's
    ranks: list[int]  # those that start together

    @classmethod
    def for_ranks(cls, first: int, count: int, world_size: int) -> "Handover":
        secret = secrets.token_hex(32) if count == world_size else None
        return cls(secret=secret, command=list(sys.argv), ranks=list(range(first, first + count)))

    @classmethod
    def decode(cls, text: str) -> "Handover":
        return cls(**json.loads(text))

    def encode(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True, kw_only=True)
class FromRun:
    """What `lightning-ring run` hands to each of its ranks."""

    secret: str = field(repr=False)
    pipe: int  # a descriptor, for notices to it
    inode: int  # the pipe's


from_run = FromRun(**json.loads(_from_run)) if _from_run else None

# This process's own. None in a rank that the user or a scheduler started.
current: Handover | None = None
