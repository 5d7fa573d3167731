"""A group's thread for calls on device tensors, and for the collectives that queue behind them."""

import threading
import time
from collections import deque
from contextlib import suppress

import torch

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.device.staged_call import StagedCall, StagingContext
from lightning_ringstrategy.errors import RingError, RingTimeoutError

# A device's events can only be polled. The pause is a share of the time since anything moved.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_SHARE = 20e-6, 1e-3, 1 / 8
_TICK = 0.05


class StagingThread:
    """Runs collectives one after another, and messages beside them."""

    def __init__(self, context: StagingContext, world: _core.World) -> None:
        self.context = context
        self.collectives: deque[StagedCall] = deque()
        self._messages: list[StagedCall] = []
        self._world = world
        self._fault: RingError | None = None  # one that began here
        self._closed = False
        self._lock = threading.RLock()
        # Released to wake the thread. Python 3.11's SimpleQueue can miss a timeout this short.
        self._alarm = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, call: StagedCall) -> None:
        with self._lock:
            self._check()
            call.post()
            (self._messages if call.is_message else self.collectives).append(call)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="ring-staging", daemon=True)
                thread.start()
                self._thread = thread
        self._wake()

    def wait(self, call: StagedCall, seconds: float | None = None) -> bool:
        """As the communicator's: False if `seconds` pass first, and an interrupt is a fault."""
        call.awaited = True
        end = time.monotonic() + (float("inf") if seconds is None else seconds)
        try:
            while not call.done and (left := end - time.monotonic()) > 0:
                if self.context.communicator.inherited:
                    self._check()
                call.ended.wait(min(left, _TICK))
        except BaseException:
            self.close()
            raise
        if call.error is not None:
            raise call.error
        return call.done

    def close(self) -> None:
        """Closes the communicator too. Unfinished calls have failed when it returns."""
        self.context.communicator.close()
        if self.context.communicator.inherited:
            return
        with self._lock:
            self._closed = True
        self._wake()
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # released already
            self._alarm.release()

    def _check(self) -> None:
        if self._fault is not None:
            raise type(self._fault)(self._fault.args[0], self._fault.ranks)
        if self._closed or self.context.communicator.inherited:
            # The core refuses any call now, and says why.
            self.context.communicator.bind_all_reduce()(
                0, 0, _core.DTYPES["int8"], _core.REDUCTIONS["sum"]
            )
        self._world.check()

    def _run(self) -> None:
        with torch.inference_mode():  # allows writes to inference tensors
            while not self._closed or self.collectives or self._messages:
                pause = self._turn()
                self._alarm.acquire(timeout=-1 if pause is None else pause)
        self._free_pools()

    def _turn(self) -> float | None:
        """Advances every running call. Gives the time to pause, or None if no call is left."""
        if not (self.collectives or self._messages):
            return 0 if self._closed else None
        try:
            self._check()
            while self.collectives and self.collectives[0].advance():
                call = self.collectives.popleft()
                call.end()
                if self.collectives:
                    self.collectives[0].moved_at = time.monotonic()
            for call in self._messages.copy():
                if call.advance():
                    self._messages.remove(call)
                    call.end()
        except Exception as error:
            self._fail(error)
        running = [self.collectives[0], *self._messages] if self.collectives else self._messages
        still = time.monotonic() - max((call.moved_at for call in running), default=float("inf"))
        return min(max(still * _PAUSE_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, RingError):
            kind = RingTimeoutError if isinstance(error, TimeoutError) else RingError
            rank = self.context.global_rank
            error = self._fault = kind(f"rank {rank} failed to carry a call: {error}", [rank])
            self.context.communicator.close()  # which the peers notice
        calls = self._messages.copy()
        del self._messages[: len(calls)]
        while self.collectives:
            calls.append(self.collectives.popleft())
        for call in calls:
            call.settle()
        self._free_pools()
        for call in calls:
            call.end(error)

    def _free_pools(self) -> None:
        for pool in self.context.collectives, self.context.sends, self.context.receives:
            pool.buffers.clear()
