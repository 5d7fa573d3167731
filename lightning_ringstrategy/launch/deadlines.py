"""When a launcher may kill the ranks that are left of a job that has failed."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from lightning_ringstrategy.backend.stuck_rank import MORE_THAN_LOGS, SAVE_SECONDS
from lightning_ringstrategy.launch.rank_states import State, StateFile

GRACE_SECONDS = 5


class Deadlines:
    """A rank is due once it has had nothing to save for a few seconds.

    One that only may save has until `timeout`, and one that is saving at least SAVE_SECONDS.
    """

    def __init__(self, states: StateFile, timeout: float) -> None:
        self._states = states
        self._timeout = max(timeout, GRACE_SECONDS)
        self._longest = max(timeout, SAVE_SECONDS)
        self._start = time.monotonic()
        self._last_busy: dict[int, float] = {}
        self._written: dict[int, tuple[float, int]] = {}  # a time, and the bytes by then
        self._announced = False

    def is_due(self, local_rank: int, pid: int) -> bool:
        now, presses = time.monotonic(), self._states.presses
        if presses > 2 or now > self._start + self._longest:
            return True
        # At a second Ctrl-C, a rank that is not stuck leaves its step.
        least = State.SAVING if presses == 2 else State.MAY_SAVE
        state, late = self._states[local_rank], now > self._start + self._timeout
        busy = state == State.SAVING if late else state >= least
        if self._writes(pid, now) or (busy and not _is_frozen(pid)):
            self._last_busy[pid] = now
            if now > self._start + GRACE_SECONDS and not self._announced:
                self._announced = True
                print(
                    f"Waiting up to {self._longest:g} s for local rank {local_rank}, which may be "
                    "saving.",
                    file=sys.stderr,
                    flush=True,
                )
        return now > self._last_busy.get(pid, self._start) + GRACE_SECONDS

    def _writes(self, pid: int, now: float) -> bool:
        """Sees a save by the user's own code, such as `torch.save` in a hook. Linux only."""
        with suppress(OSError, ValueError):
            fields = Path(f"/proc/{pid}/io").read_text().split()
            written = int(fields[fields.index("wchar:") + 1])
            then, before = self._written.setdefault(pid, (now, written))
            if (writes := written > before + MORE_THAN_LOGS) or now > then + GRACE_SECONDS:
                self._written[pid] = now, written
            return writes
        return False


def _is_frozen(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("T")
    return False
