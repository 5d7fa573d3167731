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
from lightning_ringstrategy.backend import profiler_events
from lightning_ringstrategy.backend.device.staged_call import StagedCall
from lightning_ringstrategy.backend.device.staging_thread import StagingThread
from lightning_ringstrategy.backend.staging import Staging
from lightning_ringstrategy.errors import RingError, RingTimeoutError


class Finished(dist.Work):
    """What blocking calls return. One serves them all, as making a Work takes microseconds."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def get_future(self) -> Future[Any]:
        raise RuntimeError("a blocking call has no future; pass async_op=True")


FINISHED = Finished()


class Completed(Finished):
    """For a call that has blocked though its caller may want a future."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=_gpus(self._results))
        future.set_result(self._results)
        return future


class RingWork(dist.Work):
    def __init__(
        self, owner: "WorkTracker", native: _core.Work | StagedCall, staging: Staging
    ) -> None:
        super().__init__()
        self.native = native
        self.is_message = staging.is_message
        self._name = staging.name
        self._owner = owner
        self._runner: Any = (
            owner.staging_thread if type(native) is StagedCall else owner.communicator
        )
        self._staging: Staging | None = staging
        self._results = staging.results
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        # torch says "no timeout" with zero, and "unset" with less.
        seconds = 0 if timeout is None else timeout.total_seconds()
        with profiler_events.wait(self._name):
            done = self._runner.wait(self.native, seconds if seconds > 0 else None)
        if not done:
            raise RingTimeoutError(f"wait({seconds:g} s) timed out: the call is still running")
        self._owner.retire(self)
        return True

    def blocks(self, later: Staging) -> bool:
        return self._staging is not None and later.must_follow(self._staging)

    def deliver(self) -> None:
        """For a call that is done, with the owner's lock: hands over its results, once."""
        if self._staging is None:
            return
        try:
            self._runner.wait(self.native)
        except RingError:
            pass  # whoever holds the call hears of it from `wait`
        else:
            self._staging.finish()
        self._staging = None

    def is_completed(self) -> bool:
        if done := self.native.done:
            self._owner.retire(self)
        return done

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
            trigger: Future[None] = Future(devices=_gpus(self._results))
            self._future = trigger.then(lambda _: self.result())
            self._owner.run_when_done(self, lambda: trigger.set_result(None))
        return self._future


class WorkTracker:
    """A group's calls in flight: it keeps their memory alive, and completes their futures."""

    def __init__(self, communicator: _core.Communicator, staging_thread: StagingThread) -> None:
        self.communicator = communicator
        self.staging_thread = staging_thread
        self.collectives: deque[RingWork] = deque()
        self._messages: set[RingWork] = set()
        self._lock = threading.RLock()
        self._callbacks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._completer: threading.Thread | None = None
        self._threads: list[threading.Thread] = []

    def add(self, native: _core.Work | StagedCall, staging: Staging) -> RingWork:
        work = RingWork(self, native, staging)
        with self._lock:
            if work.is_message:
                self._messages.add(work)
            else:
                self.collectives.append(work)
            self.sweep()
        return work

    def make_way_for(self, staging: Staging, timeout: float | None = None) -> None:
        """Waits for the collectives whose memory a new call needs, under that call's `timeout`."""
        with self._lock:
            blockers = [work for work in self.collectives if work.blocks(staging)]
        if not blockers:
            return
        if timeout is not None and isinstance(native := blockers[-1].native, _core.Work):
            self.communicator.limit(native, timeout)
        blockers[-1].wait()

    def sweep(self) -> None:
        """Delivers and forgets the calls that are done, since their callers may never wait."""
        with self._lock:
            self._sweep_collectives()
            for work in [work for work in self._messages if work.native.done]:
                self.retire(work)

    def retire(self, work: RingWork) -> None:
        """Delivers and forgets a call that is done, and the collectives before it."""
        with self._lock:
            self._sweep_collectives()
            work.deliver()
            self._messages.discard(work)

    def run_when_done(self, work: RingWork, callback: Callable[[], None]) -> None:
        """`callback` itself waits for `work`, so this only picks a thread for it.

        Callbacks of collectives run in order, on one thread, since they may start others.
        Messages finish in any order, so each has a thread of its own.
        """
        with self._lock:
            if work.is_message:
                if not work.native.done:
                    self._start(callback)
                    return
            elif self._completer is None and work.native.done:
                pass  # nothing to wait for, and no earlier callback to overtake
            # A callback that waited for this one to leave the queue would wait for ever.
            elif threading.current_thread() is not self._completer:
                self._completer = self._completer or self._start(self._complete)
                self._callbacks.put(callback)
                return
        callback()

    def close(self, *, drain: bool) -> None:
        """With `drain`, queued collectives finish first: the peers are counting on them."""
        if self.communicator.inherited:
            return
        try:
            with self._lock:
                last = self.collectives[-1] if drain and self.collectives else None
            if last is not None:
                last.wait()
        except RingError:
            pass  # whoever holds the call hears of it from `wait`
        finally:
            self.staging_thread.close()
            with self._lock:
                self.sweep()
                self._callbacks.put(None)
                self._completer = None  # every call is done now, so later callbacks run at once
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _sweep_collectives(self) -> None:
        while self.collectives and self.collectives[0].native.done:
            self.collectives.popleft().deliver()

    def _start(self, target: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=target, name="ring-futures", daemon=True)
        thread.start()
        self._threads = [*(old for old in self._threads if old.is_alive()), thread]
        return thread

    def _complete(self) -> None:
        while callback := self._callbacks.get():
            callback()
            del callback  # it holds the call's tensors


def _gpus(results: list[Tensor]) -> list[Any]:
    """A future that knows its GPU gives callbacks a stream, and orders waiters after it."""
    return [tensor.device for tensor in results[:1] if tensor.is_cuda]
