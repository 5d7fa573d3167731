"""A file with the members' addresses, by which a rank that is started again finds its job.

MASTER_ADDR cannot tell it, as that host may be the one that is lost.
"""

import json
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_ringstrategy.backend.bootstrap.job_identity import identify
from lightning_ringstrategy.backend.bootstrap.rank_info import own_version
from lightning_ringstrategy.backend.bootstrap.secret import Secret
from lightning_ringstrategy.checkpoint.files import write_whole
from lightning_ringstrategy.launch.membership.views import Member


class AddressBook:
    """Only the same command and secret lead to the same file. `place` tells jobs and fits apart."""

    def __init__(self, secret: Secret, rank: int, place: object) -> None:
        job = identify(secret, rank)
        name = secret.derive(f"members {place} {rank} {job['name']} {job['here']} {own_version()}")
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(cache, "lightning-ring", f"{name[:12].hex()}.json")

    def read(self) -> list[Member]:
        with suppress(OSError, ValueError, TypeError):
            return list(map(Member._make, json.loads(self._path.read_bytes())))
        return []

    def write(self, members: Sequence[Member]) -> None:
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_whole(self._path, lambda file: file.write(json.dumps(members).encode()), "")
        except OSError as error:
            warnings.warn(
                f"If this rank is started again, it will not find the job: cannot write to "
                f"{self._path.parent}: {error.strerror}. Set XDG_CACHE_HOME to another folder.",
                stacklevel=1,
            )

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
