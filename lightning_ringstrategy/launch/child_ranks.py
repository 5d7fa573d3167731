"""The ranks that Lightning's launcher starts on one host, which share a terminal and an end.

They last from the first run until the script exits or its job in a sweep ends, whichever Trainers
it makes.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache, cached_property, partial
from types import SimpleNamespace, TracebackType
from typing import Any

import torch.distributed as dist

from lightning_ringstrategy.backend.bootstrap import handover
from lightning_ringstrategy.backend.bootstrap.agreement import numbered
from lightning_ringstrategy.backend.bootstrap.handover import Handover
from lightning_ringstrategy.backend.group import RingGroup, current_fault
from lightning_ringstrategy.errors import PeerLostError, RingError, RingTimeoutError, summary
from lightning_ringstrategy.launch.deadlines import Deadlines
from lightning_ringstrategy.launch.rank_states import State, StateFile, this_rank
from lightning_ringstrategy.launch.stop_request import put_off
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals

_INHERITANCE = "_LIGHTNING_RING_FAMILY"  # the parent's process id, the StateFile, and the Handover
_TICK_SECONDS = 0.1

# At import, or whatever the script starts before its first run would inherit the secret.
_inherited = [os.environ.pop(_INHERITANCE)] if _INHERITANCE in os.environ else []


class ChildRanks:
    """They share a StateFile. The rank that takes its token prints the diagnosis."""

    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._first_rank = 0  # of this host
        self._states: StateFile | None = None
        self._timeout = 0.0
        self._failure = ""  # what this rank's latest run raised
        self._hooked = False
        self._needs_ending = True  # this rank may never notice that a child has failed
        self._ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch_children, daemon=True)
        self.is_child = bool(_inherited)
        if _inherited:
            parent, states, told = _inherited.pop().split(maxsplit=2)
            self._states, handover.current = StateFile(int(states)), Handover.decode(told)
            this_rank.attach(self._states, int(os.environ["LOCAL_RANK"]))
            threading.Thread(target=_watch_parent, args=(int(parent),), daemon=True).start()

    @property
    def has_children(self) -> bool:
        return bool(self._children)

    def launch(
        self,
        launcher: internals.ScriptLauncher,
        run: Callable[[], Any],
        timeout: timedelta,
        *,
        swept: bool,
        ring: bool,
    ) -> Any:
        """In a sweep, a child's failure is to end the job and not this process."""
        environment = launcher.cluster_environment
        environment.validate_settings(launcher.num_processes, launcher.num_nodes)
        self._needs_ending = not (swept and ring)
        self._timeout = timeout.total_seconds()
        if not environment.creates_processes_externally:
            self._start(launcher)
        internals.share_cores(launcher.num_processes)
        self._failure = ""
        if self._states is not None and not self._hooked:
            self._hooked = True
            sys.excepthook = partial(self._print_once, sys.excepthook)
        try:
            return run()
        except BaseException as error:
            self._failure = summary(error)
            if isinstance(error, RingError) and self._hooked:
                os.environ["HYDRA_FULL_ERROR"] = "1"  # else Hydra prints it, not the hook
            raise
        finally:
            self._needs_ending = not swept

    def signal(self, signum: int) -> None:
        for child in self._children:
            child.send_signal(signum)

    def expect_alive(self) -> None:
        for rank, child in self._by_rank():
            if child.poll() is not None:
                raise PeerLostError(
                    f"rank {rank} {_fate(child)} before the ranks met. Look at its output.", [rank]
                )

    def end_children(self) -> None:
        """After a failure. Those that are saving finish first."""
        try:
            self._wait_for_saves()
        finally:
            self._kill_children()

    def end(self, error: BaseException | None) -> BaseException | None:
        """Waits for the children to end. Returns `error`, or else one for a child that failed."""
        if self._states is None:
            return error
        if isinstance(error, RingError):
            self._is_first()  # the caller prints it
        end = time.monotonic() + self._timeout
        try:
            while not (error := error or self._first_failure()) and (late := self._running()):
                if time.monotonic() > end:
                    return RingTimeoutError(
                        f"waited {self._timeout:g} s for {numbered(late)} to end this job of the "
                        "sweep.\nIf there is work left, raise `timeout`.",
                        late,
                    )
                time.sleep(_TICK_SECONDS / 5)
            self._wait_for_saves()
            return error or self._first_failure()
        finally:
            self._ended.set()
            self._kill_children()
            atexit.unregister(self._at_exit)
            self._watcher.join()
            this_rank.attach(None)
            self._states.close()
            handover.current = None

    def _start(self, launcher: internals.ScriptLauncher) -> None:
        self._first_rank = launcher.cluster_environment.node_rank() * launcher.num_processes
        os.environ.pop("RANK", None)  # a scheduler's number for this host; no child's rank
        self._states = StateFile.create(launcher.num_processes)
        this_rank.attach(self._states)
        shared = self._states.descriptor
        size = launcher.num_processes * launcher.num_nodes
        handover.current = Handover.for_ranks(self._first_rank, launcher.num_processes, size)
        os.environ[_INHERITANCE] = f"{os.getpid()} {shared} {handover.current.encode()}"
        with Patches() as patches:
            patches.callback(os.environ.pop, _INHERITANCE)
            popen = partial(subprocess.Popen, pass_fds=[shared])
            patches.set(internals.subprocess_script, "subprocess", SimpleNamespace(Popen=popen))
            try:
                launcher._call_children_scripts()
            finally:  # those that did start must be ended
                self._children = launcher.procs
                self._watcher.start()
                atexit.register(self._at_exit)

    def _by_rank(self) -> list[tuple[int, subprocess.Popen[bytes]]]:
        return list(enumerate(self._children, self._first_rank + 1))

    def _running(self) -> list[int]:
        return [rank for rank, child in self._by_rank() if child.poll() is None]

    def _first_failure(self) -> RingError | None:
        for rank, child in self._by_rank():
            if child.poll():
                return PeerLostError(f"rank {rank} {_fate(child)}. Look at its output.", [rank])
        return None

    def _print_once(
        self,
        hook: Callable[..., object],
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        # A note has what only this rank knows.
        if not isinstance(error, RingError) or self._is_first() or hasattr(error, "__notes__"):
            hook(kind, error, trace)

    def _is_first(self) -> bool:
        return self._states is None or self._states.take_token()

    @cached_property
    def _deadlines(self) -> Deadlines:
        """They count from the first sign of a failure."""
        assert self._states is not None
        return Deadlines(self._states, self._timeout)

    def _children_are_due(self) -> bool:
        children = enumerate(self._children, 1)
        due = [
            self._deadlines.is_due(n, child.pid) for n, child in children if child.poll() is None
        ]
        return all(due)

    def _wait_for_saves(self) -> None:
        with put_off(signal.SIGTERM):  # a container ends with this process
            while not self._children_are_due():
                time.sleep(_TICK_SECONDS / 5)

    def _kill_children(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()

    def _watch_children(self) -> None:
        """Lightning's own watcher kills every rank at once, perhaps before any has said why."""
        while not any(statuses := [child.poll() for child in self._children]):
            if None not in statuses:
                return
            time.sleep(_TICK_SECONDS)
        while not self._ended.wait(_TICK_SECONDS):
            goes_on = this_rank.state == State.RAISED  # the script knows, and decides
            due = [goes_on or self._deadlines.is_due(0, os.getpid()), self._children_are_due()]
            if self._needs_ending and all(due):
                return self.signal(signal.SIGKILL) if goes_on else self._end_all(statuses)

    def _end_all(self, statuses: list[int | None]) -> None:
        if (fault := current_fault()) and self._is_first():
            _say(f"{type(fault).__name__}: {fault}")
        self.signal(signal.SIGKILL)
        index, status = next(item for item in enumerate(statuses, 1) if item[1])
        _say(f"Local rank {index} ended with status {status}. Ending this host's other ranks.")
        os.kill(os.getpid(), signal.SIGKILL)

    def _at_exit(self) -> None:
        if not self._failure or self._states is None:
            return
        if isinstance(group := dist.group.WORLD, RingGroup):
            group.world.announce_failure(self._failure)  # or a child's save might wait for us
        try:
            self._wait_for_saves()
        except KeyboardInterrupt:
            return self._kill_children()
        is_whole = dist.is_initialized() and not current_fault()
        for local_rank, child in enumerate(self._children, 1):
            # One that is past its run may have other work left.
            if not is_whole or self._states[local_rank] not in (State.DONE, State.RAISED):
                child.kill()
                child.wait()


@cache
def family() -> ChildRanks:
    return ChildRanks()


def _watch_parent(parent: int) -> None:
    """Until the ranks have met, nothing else would notice that it is gone."""
    while not dist.is_initialized():
        if os.getppid() != parent:
            _say("The process that started this rank ended before the ranks met.")
            os._exit(1)
        time.sleep(_TICK_SECONDS)


def _fate(child: subprocess.Popen[bytes]) -> str:
    if child.returncode < 0:
        return f"was killed by signal {-child.returncode}"
    return f"ended with status {child.returncode}"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
