"""One rank's process on its host: its output, its notices, and its end."""

from __future__ import annotations

import ctypes
import fcntl
import json
import math
import os
import signal
import struct
import subprocess
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

RUN_VARIABLE = "_LIGHTNING_RING_RUN"  # as in handover.py
_PR_SET_PDEATHSIG = 1
_MORE_THAN_LOGS = 1 << 20  # bytes
_WRITING_SECONDS = 5
_LONGEST_SAVE = 1800


class RankProcess:
    """It has a session of its own, so that a signal reaches all that it has started."""

    def __init__(
        self,
        arguments: list[str],
        variables: dict[str, str],
        secret: str,
        streams: list[tuple[int, bool]],
        size: tuple[int, int],
        patience: float,
    ) -> None:
        self._patience = patience
        self.may_lose = False
        self._may_start_ranks = "RANK" not in variables
        self.outputs: dict[int, int] = {}  # the launcher's stream, by descriptor
        self._pending = b""
        self._term_at = self._kill_at = self._latest = math.inf
        self._written = 0
        ends = []
        for stream, is_terminal in streams:
            ours, theirs = os.openpty() if is_terminal else os.pipe()
            if is_terminal:
                tty.setraw(theirs)
            self.outputs[ours] = stream
            ends.append(theirs)
        self.resize(size)
        self._notices, pipe = os.pipe()
        for descriptor in self._notices, *self.outputs:
            os.set_blocking(descriptor, False)
        told = {"secret": secret, "pipe": pipe, "inode": os.fstat(pipe).st_ino}
        # If the agent is killed, nobody is left to read from the rank or to stop it.
        prctl = getattr(ctypes.CDLL(None), "prctl", None)
        self._process = subprocess.Popen(
            [sys.executable, *arguments],
            env={**variables, RUN_VARIABLE: json.dumps(told)},
            stdin=subprocess.DEVNULL,
            stdout=ends[0],
            stderr=ends[-1],
            pass_fds=[pipe],
            start_new_session=True,
            preexec_fn=partial(prctl, _PR_SET_PDEATHSIG, int(signal.SIGHUP)) if prctl else None,
        )
        for descriptor in pipe, *ends:
            os.close(descriptor)

    def resize(self, size: tuple[int, int]) -> None:
        for descriptor in filter(os.isatty, self.outputs):
            fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def signal(self, signum: int) -> None:
        with suppress(OSError):
            os.killpg(self._process.pid, signum)

    def end(self, after: float) -> None:
        """SIGTERM after these seconds, and SIGKILL `patience` later. Both wait for large writes."""
        if self._kill_at == math.inf:
            self._writes()
            self._term_at = time.monotonic() + after
            self._kill_at = self._term_at + self._patience
            self._latest = self._kill_at + _LONGEST_SAVE

    def poll(self, may_read: bool) -> Iterator[dict[str, Any]]:
        """The messages for the launcher. Its last is of the kind "ended"."""
        if (status := self._process.poll()) is None or self._has_ranks_left():
            if status:
                self.end(_WRITING_SECONDS)
            self._keep_deadlines()
            yield from self._read(may_read)
            return
        self.signal(signal.SIGKILL)
        for _ in range(32):  # more than a pipe or a terminal holds
            yield from self._read(True)
        for descriptor in self._notices, *self.outputs:
            os.close(descriptor)
        yield {"kind": "ended", "status": status}

    def _has_ranks_left(self) -> bool:
        """Those that Lightning has started may outlast their parent, and may be saving."""
        with suppress(OSError):
            os.killpg(self._process.pid, 0)
            return self._may_start_ranks and bool(self.outputs)
        return False

    def _read(self, with_output: bool) -> Iterator[dict[str, Any]]:
        output = []
        for descriptor, stream in list(self.outputs.items()) if with_output else ():
            if data := _available(descriptor):
                output.append({"kind": "output", "stream": stream, "data": data.decode("latin-1")})
            elif data is None:
                del self.outputs[descriptor]
                os.close(descriptor)
        # Read last and sent first, a notice is never behind the output that it bears on.
        *lines, self._pending = (self._pending + (_available(self._notices) or b"")).split(b"\n")
        for notice in map(json.loads, lines):
            if notice["kind"] == "may_lose":
                self.may_lose = notice["on"]
            yield notice
        yield from output

    def _keep_deadlines(self) -> None:
        now = time.monotonic()
        if self._kill_at < math.inf and now < self._latest and self._writes():
            self._term_at = max(self._term_at, now + _WRITING_SECONDS)
            self._kill_at = max(self._kill_at, now + 2 * _WRITING_SECONDS)
        if now >= self._kill_at:
            self.signal(signal.SIGKILL)
        elif now >= self._term_at:
            self._term_at = math.inf
            self.signal(signal.SIGTERM)
            self.signal(signal.SIGCONT)  # a frozen one would never hear it

    def _writes(self) -> bool:
        """Sees a save by the user's own code, which SIGTERM would cut short. Linux only."""
        with suppress(OSError, ValueError), open(f"/proc/{self._process.pid}/io") as file:
            fields = file.read().split()
            written = int(fields[fields.index("wchar:") + 1])
            if written > self._written + _MORE_THAN_LOGS:
                self._written = written
                return True
        return False


def _available(descriptor: int) -> bytes | None:
    """None at the end, which a terminal reports as an error."""
    try:
        return os.read(descriptor, 1 << 16) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None
