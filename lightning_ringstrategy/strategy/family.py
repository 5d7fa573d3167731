"""The ranks that Lightning's launcher starts on one host, which share a terminal and an end.

They last from the first run until the script exits, whichever Trainers it makes.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import SimpleNamespace, TracebackType

import torch.distributed as dist

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.strategy import internals
from lightning_ringstrategy.strategy.failure import current_fault

_INHERITANCE = "_LIGHTNING_RING_FAMILY"  # the parent's process id, and the pipe's descriptor
_GRACE_SECONDS = 5
_TICK_SECONDS = 0.1


class Family:
    """They share a pipe with one byte in it. The rank that reads it prints the diagnosis."""

    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._pipe: int | None = None
        self._failed = False  # this rank's latest run raised
        self._hooked = False
        if inheritance := os.environ.pop(_INHERITANCE, None):
            parent, self._pipe = map(int, inheritance.split())
            threading.Thread(target=_watch_parent, args=(parent,), daemon=True).start()

    def start(self, spawn: Callable[[], list[subprocess.Popen[bytes]]]) -> None:
        self._pipe, writer = os.pipe()
        os.write(writer, b"!")
        os.close(writer)
        os.environ[_INHERITANCE] = f"{os.getpid()} {self._pipe}"
        with internals.Patches() as patches:
            patches.callback(os.environ.pop, _INHERITANCE)
            popen = partial(subprocess.Popen, pass_fds=[self._pipe])
            patches.set(internals.subprocess_script, "subprocess", SimpleNamespace(Popen=popen))
            self._children = spawn()
        threading.Thread(target=self._watch_children, daemon=True).start()
        atexit.register(self._at_exit)

    def signal(self, signum: int) -> None:
        for child in self._children:
            child.send_signal(signum)

    def run_starts(self) -> None:
        self._failed = False
        if self._pipe is not None and not self._hooked:
            self._hooked = True
            sys.excepthook = partial(self._print_once, sys.excepthook)

    def run_fails(self, error: BaseException) -> None:
        self._failed = True
        if isinstance(error, RingError) and self._hooked:
            os.environ["HYDRA_FULL_ERROR"] = "1"  # else Hydra prints it, and not through the hook

    def _print_once(
        self,
        hook: Callable[..., object],
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        if not isinstance(error, RingError) or self._is_first():
            hook(kind, error, trace)

    def _is_first(self) -> bool:
        return self._pipe is None or bool(os.read(self._pipe, 1))

    def _watch_children(self) -> None:
        """Lightning's own watcher kills every rank at once, perhaps before any has said why."""
        while not any(statuses := [child.poll() for child in self._children]):
            if None not in statuses:
                return
            time.sleep(_TICK_SECONDS)
        time.sleep(_GRACE_SECONDS)
        if (fault := current_fault()) and not self._failed and self._is_first():
            _say(f"{type(fault).__name__}: {fault}")
        self.signal(signal.SIGKILL)
        if not self._failed:
            index, status = next(item for item in enumerate(statuses, 1) if item[1])
            _say(f"Local rank {index} ended with status {status}. Ending this host's other ranks.")
            os.kill(os.getpid(), signal.SIGKILL)

    def _at_exit(self) -> None:
        if not self._failed:
            return
        end = time.monotonic() + _GRACE_SECONDS
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(0, end - time.monotonic()))
            if not dist.is_initialized() or current_fault():  # else it may have work left
                child.kill()
                child.wait()


@cache
def family() -> Family:
    return Family()


def _watch_parent(parent: int) -> None:
    """Until the ranks have met, nothing else would notice that it is gone."""
    while not dist.is_initialized():
        if os.getppid() != parent:
            _say("The process that started this rank ended before the ranks met.")
            os._exit(1)
        time.sleep(_TICK_SECONDS)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
