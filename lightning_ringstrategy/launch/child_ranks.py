"""The ranks that the script launcher starts on one host, by running the script again.

They last from the first run until the script exits or its job in a sweep ends, whichever Trainers
it makes. They are never started twice, as new ones would run the script from its top.
"""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from types import TracebackType

import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment

from lightning_ringstrategy.backend.bootstrap import background_call, handover
from lightning_ringstrategy.backend.bootstrap.agreement import numbered
from lightning_ringstrategy.backend.bootstrap.handover import Handover
from lightning_ringstrategy.backend.group import RingGroup, current_fault
from lightning_ringstrategy.errors import PeerLostError, RingError, RingTimeoutError, summary
from lightning_ringstrategy.launch import renumbering
from lightning_ringstrategy.launch.deadlines import Deadlines
from lightning_ringstrategy.launch.rank_states import State, StateFile, this_rank
from lightning_ringstrategy.launch.stop_request import put_off

# The arguments that start one local rank, and the folder to start it in.
Command = tuple[Sequence[str], str | None]

LAUNCH_VARIABLES = "MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE"
_TICK_SECONDS = 0.1


class ChildRanks:
    """As the parent or a child sees them. The rank that takes the token prints the diagnosis."""

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._variables: dict[str, str] = {}
        self._first_rank = 0  # of this host
        self._parent = 0  # its process id
        self._states: StateFile | None = None
        self._deadlines: Deadlines | None = None  # they count from the first sign of a failure
        self._timeout = 0.0
        self._failure = ""  # what this rank's latest run raised
        self._hooked = self._lasts_until_exit = self._may_be_lost = False
        self._watcher: threading.Thread | None = None
        self._run_ended = threading.Event()
        # A process that is forked to be a rank has imported this module before.
        if told := os.environ.pop(handover.VARIABLE, handover.at_import):
            parent, states, rest = told.split(maxsplit=2)
            self._parent, self._states = int(parent), StateFile(int(states))
            self._variables = {
                name: os.environ[name] for name in LAUNCH_VARIABLES if name in os.environ
            }
            handover.current = Handover.decode(rest)
            this_rank.attach(self._states, int(os.environ["LOCAL_RANK"]))

    @property
    def is_child(self) -> bool:
        return bool(self._parent)

    @property
    def world_size(self) -> int:
        """That of the job which they are part of. 1 until they have started."""
        return int(self._variables.get("WORLD_SIZE", 1))

    def start(
        self, environment: ClusterEnvironment, count: int, command: Callable[[int], Command]
    ) -> None:
        """Starts all but the first of this host's `count` ranks, unless that has been done."""
        size = environment.world_size()
        if self._states is not None:
            os.environ.pop("RANK", None)
            for name, value in self._variables.items():  # a pytest fixture may have removed them
                os.environ.setdefault(name, value)
        if self._states is not None or size == 1 or environment.creates_processes_externally:
            return
        commands = [command(local_rank) for local_rank in range(1, count)]
        values = environment.main_address, environment.main_port, environment.node_rank(), 0, size
        self._variables = dict(zip(LAUNCH_VARIABLES, map(str, values), strict=True))
        os.environ.update(self._variables)
        os.environ.pop("RANK", None)  # a scheduler's number for this host; no child's rank
        self._first_rank = environment.node_rank() * count
        self._states = StateFile.create(count)
        this_rank.attach(self._states)
        handover.current = Handover.for_ranks(self._first_rank, count, size)
        shared = self._states.descriptor
        told = f"{os.getpid()} {shared} {handover.current.encode()}"
        atexit.register(self._at_exit)
        for local_rank, (arguments, cwd) in enumerate(commands, 1):
            env = os.environ | {"LOCAL_RANK": str(local_rank), handover.VARIABLE: told}
            self.processes.append(subprocess.Popen(arguments, env=env, cwd=cwd, pass_fds=[shared]))

    @contextmanager
    def running(self, timeout: timedelta, *, watch: bool) -> Iterator[None]:
        """Around a run. With `watch`, a child's failure ends this process if that is stuck.

        After an exception the watch lasts until `stop_watching`, as a hook may yet hang.
        """
        self.stop_watching()
        self._timeout, self._failure, self._deadlines = timeout.total_seconds(), "", None
        self._lasts_until_exit = False
        if watch:
            self._start_watching()
        outer = background_call.wait_hook
        background_call.wait_hook = partial(self._expect_alive, outer)
        try:
            yield
            self.stop_watching()
        except BaseException as error:
            self._failure = summary(error)
            if isinstance(error, RingError) and self._states is not None:
                os.environ["HYDRA_FULL_ERROR"] = "1"  # else Hydra prints it, not the hook
            raise
        finally:
            background_call.wait_hook = outer
            if self._states is not None and not self._hooked:
                self._hooked = True
                sys.excepthook = partial(self._print_once, sys.excepthook)

    @contextmanager
    def may_be_lost(self) -> Iterator[None]:
        """Inside it, and for good once one is, the end of a rank is not the end of the others."""
        self.stop_watching()
        self._may_be_lost = True
        yield
        self._may_be_lost = renumbering.current is not None

    def watch_until_exit(self) -> None:
        """After `running`, for a run that lasts as long as its script."""
        self._lasts_until_exit = True
        self._start_watching()

    def stop_watching(self) -> None:
        self._run_ended.set()
        if self._watcher is not None:
            self._watcher.join()

    def signal(self, signum: int) -> None:
        for child in self.processes:
            child.send_signal(signum)

    def kill_after_saves(self) -> None:
        try:
            self._wait_for_saves()
        finally:
            self._kill()

    def end(self, error: BaseException | None) -> BaseException | None:
        """Waits for the children to end. Returns `error`, or else one for a child that failed."""
        if self._states is None:
            return error
        self.stop_watching()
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
            self._kill()
            atexit.unregister(self._at_exit)
            this_rank.attach(None)
            self._states.close()
            handover.current = None

    def _expect_alive(self, then: Callable[[], None] | None) -> None:
        """Until the ranks have met, nothing else would notice that one will never come."""
        if dist.is_initialized() or self._may_be_lost:
            return
        if self.is_child and os.getppid() != self._parent:
            raise PeerLostError("The process that started this rank ended before the ranks met.")
        for rank, child in self._by_rank():
            if child.poll() is not None:
                raise PeerLostError(
                    f"rank {rank} {_fate(child)} before the ranks met. Look at its output.", [rank]
                )
        if then:
            then()

    def _by_rank(self) -> list[tuple[int, subprocess.Popen[bytes]]]:
        return list(enumerate(self.processes, self._first_rank + 1))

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

    def _are_due(self, *, with_parent: bool = False) -> bool:
        pids = {n: child.pid for n, child in enumerate(self.processes, 1) if child.poll() is None}
        if with_parent:
            pids[0] = os.getpid()
        if self._states is None:
            return True
        self._deadlines = self._deadlines or Deadlines(self._states, self._timeout)
        due = [self._deadlines.is_due(*each) for each in pids.items()]  # each call keeps a record
        return all(due)

    def _wait_for_saves(self) -> None:
        with put_off(signal.SIGTERM):  # a container ends with this process
            while not self._are_due():
                time.sleep(_TICK_SECONDS / 5)

    def _kill(self) -> None:
        for child in self.processes:
            child.kill()
            child.wait()

    def _start_watching(self) -> None:
        if self.processes:
            self._run_ended.clear()
            self._watcher = threading.Thread(target=self._watch, name="ring-children", daemon=True)
            self._watcher.start()

    def _watch(self) -> None:
        """Lightning's own watcher kills every rank at once, perhaps before any has said why."""
        failure = None
        while not self._run_ended.wait(_TICK_SECONDS):
            if (failure := failure or self._first_failure()) and self._are_due(with_parent=True):
                if (fault := current_fault()) and self._is_first():
                    _say(f"{type(fault).__name__}: {fault}")
                self.signal(signal.SIGKILL)
                _say(f"Ending this host's other ranks, as {failure}")
                os.kill(os.getpid(), signal.SIGKILL)

    def _at_exit(self) -> None:
        if self._may_be_lost:
            return
        if self._lasts_until_exit:
            self.stop_watching()
            if uncaught := getattr(sys, "last_value", None):
                self._failure = summary(uncaught)
        if not self._failure:
            if failure := self._first_failure():
                _say(f"After the last run, {failure}")
                _fail_once_python_has_ended()
            return
        if isinstance(group := dist.group.WORLD, RingGroup):
            group.world.announce_failure(self._failure)  # or a child's save might wait for us
        try:
            self._wait_for_saves()
        except KeyboardInterrupt:
            return self._kill()
        assert self._states is not None
        is_whole = dist.is_initialized() and not current_fault()
        for local_rank, child in enumerate(self.processes, 1):
            # One that is past its run may have other work left.
            if not is_whole or self._states[local_rank] not in (State.DONE, State.RAISED):
                child.kill()
                child.wait()


@cache
def child_ranks() -> ChildRanks:
    return ChildRanks()


def _fate(child: subprocess.Popen[bytes]) -> str:
    if child.returncode < 0:
        return f"was killed by signal {-child.returncode}"
    return f"ended with status {child.returncode}"


def _fail_once_python_has_ended() -> None:
    """An exit handler cannot set the status, and `os._exit` would lose what is not yet flushed."""
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
