"""Handles for calls in flight, and their futures."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.staging import Staging
from lightning_ringstrategy.errors import RingError, RingTimeoutError


class Finished(dist.Work):
    """What every blocking call returns. One serves them all, as making a Work takes microseconds."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future[Any]:
        raise RuntimeError("a blocking call has no future; pass async_op=True")


FINISHED = Finished()


class RingWork(dist.Work):
    def __init__(
        self,
        owner: "Works",
        native: _core.Work,
        staging: Staging,
        results: list[Tensor],
        in_order: bool,
    ) -> None:
        super().__init__()
        self.native = native
        self._owner = owner
        self._staging: Staging | None = staging
        self._results = results
        self._in_order = in_order
        self._future: Future[Any] | None = None
        self._lock = threading.RLock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To torch, a timeout of zero means none.
        seconds = timeout.total_seconds() if timeout else None
        if not self._owner.communicator.wait(self.native, seconds):
            raise RingTimeoutError(f"the call is still running after wait({seconds:g} s)")
        with self._lock:
            if self._staging is not None:
                self._staging.finish()
                self._staging = None
        return True

    def is_completed(self) -> bool:
        if not self.native.done:
            return False
        self.exception()  # delivers staged results
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> RingError | None:
        try:
            if self.native.done:
                self.wait()
        except RingError as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def _source_rank(self) -> int:
        self.wait()
        return self.native.source

    source_rank = _source_rank

    def get_future(self) -> Future[Any]:
        if self._future is None:
            # `set_exception` crashes DDP, but an error raised by a callback reaches it properly.
            trigger: Future[None] = Future()
            self._future = trigger.then(lambda _: self.result())
            self._owner.run_later(lambda: trigger.set_result(None), in_order=self._in_order)
        return self._future


class Works:
    """A group's calls in flight: it keeps their memory alive, and completes their futures."""

    def __init__(self, communicator: _core.Communicator) -> None:
        self.communicator = communicator
        self._collectives: deque[RingWork] = deque()
        self._messages: list[RingWork] = []
        self._lock = threading.RLock()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._completer: threading.Thread | None = None
        self._threads: list[threading.Thread] = []

    def add(
        self, native: _core.Work, staging: Staging, results: list[Tensor], *, message: bool
    ) -> RingWork:
        work = RingWork(self, native, staging, results, in_order=not message)
        with self._lock:
            if message:
                self._messages = [*(old for old in self._messages if not old.is_completed()), work]
            else:
                self._collectives.append(work)
            self.sweep()
        return work

    def sweep(self) -> None:
        """Delivers and forgets the collectives that have finished."""
        with self._lock:
            while self._collectives and self._collectives[0].native.done:
                self._collectives.popleft().is_completed()

    def run_later(self, job: Callable[[], None], *, in_order: bool) -> None:
        """Callbacks of collectives run in order, on one thread, since they may start others."""
        if threading.current_thread() is self._completer:
            job()  # a callback that waited for this job to leave the queue would wait for ever
        elif not in_order:
            self._start(job)
        else:
            with self._lock:
                self._completer = self._completer or self._start(self._complete)
            self._jobs.put(job)

    def close(self, *, drain: bool) -> None:
        """With `drain`, queued collectives finish first: the peers are counting on them."""
        if self.communicator.inherited:
            return
        try:
            if drain and self._collectives:
                self._collectives[-1].wait()
        except RingError:
            pass  # whoever holds the call hears of it from `wait`
        finally:
            self.communicator.close()
        self.sweep()
        self._messages = []
        self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _start(self, target: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=target, name="ring-futures", daemon=True)
        thread.start()
        self._threads = [*(old for old in self._threads if old.is_alive()), thread]
        return thread

    def _complete(self) -> None:
        while job := self._jobs.get():
            job()
            self.sweep()
