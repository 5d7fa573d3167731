"""Finds which ranks have not come to a meeting.

It needs no rank 0, which under a plain `init_process_group` is held up inside torch.
"""

import secrets
import time
from collections.abc import Sequence

from torch.distributed import is_initialized

from lightning_ringstrategy.backend.bootstrap.job_identity import JobIdentity, is_same_job
from lightning_ringstrategy.backend.bootstrap.launch_info import machine, started_together
from lightning_ringstrategy.backend.bootstrap.signed_store import SignedStore


class Presence:
    """`index` is this process's in `members`. The ranks that it returns are global."""

    def __init__(
        self, store: SignedStore, index: int, members: Sequence[int], job: JobIdentity | None
    ) -> None:
        self._store, self._index, self._members, self._job = store, index, members, job
        own = members if is_initialized() else started_together(len(members))
        self._started = frozenset(own)
        self._machine = machine()
        self._sign = {
            "process": secrets.token_hex(4),
            "machine": self._machine,
            "started": [min(own), max(own)] if own else None,
        }
        self._described = False
        self.checked = False
        # Another thread reads the frozen sets.
        self._silent = frozenset(range(len(members))) - {index}
        self._outsiders: frozenset[int] = frozenset()
        self._first_seen: dict[int, object] = {}
        self._from_afar: dict[int, float] = {}  # when another host first came without the secret

    def answer(self, heartbeat: int) -> None:
        self._store.put(f"alive/{self._index}", self._sign | {"heartbeat": heartbeat})

    def check(self) -> None:
        """A rank's first sign may be an earlier meeting's, so only a change in it counts."""
        if self._job and not self._described:
            self._store.put(f"job/{self._sign['process']}", self._job)
            self._described = True
        for index in self._silent:
            sign, foreign = self._store.inspect(f"alive/{index}")
            seen = sign or foreign
            if self._first_seen.setdefault(index, seen) == seen or not seen:
                continue
            if sign and self._is_own_job(sign):
                self._silent -= {index}
                if span := sign["started"]:
                    self._started |= set(range(span[0], span[1] + 1))
            elif not sign or self._store.get(f"job/{sign['process']}"):
                self._outsiders |= {index}
                if foreign and self._machine.encode() not in foreign:
                    self._from_afar.setdefault(index, time.monotonic())
        self.checked = True

    def silent(self) -> list[int]:
        return [self._members[index] for index in sorted(self._silent)]

    def started(self, ranks: Sequence[int]) -> bool:
        """Whether these are known to have been started, and so may only be slow to import."""
        return self._started.issuperset(ranks)

    def turned_away(self) -> list[int]:
        """The absent ranks that a process of another job, or with another secret, has come as."""
        return [self._members[index] for index in sorted(self._silent & self._outsiders)]

    def from_other_hosts(self, seconds: float) -> list[int]:
        """The absent ranks that another host came as, with another secret, this long ago."""
        late = {i for i, when in self._from_afar.items() if time.monotonic() - when > seconds}
        return [self._members[index] for index in sorted(self._silent & late)]

    def _is_own_job(self, sign: dict[str, object]) -> bool:
        if not self._job:
            return True
        theirs = self._store.get(f"job/{sign['process']}")
        return bool(theirs) and is_same_job(self._job, theirs)
