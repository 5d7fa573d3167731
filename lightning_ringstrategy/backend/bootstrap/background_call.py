"""Runs calls that cannot be interrupted, such as the store's, where they cannot hold up a rank."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")

_FIRST_WARNING_SECONDS = 10
_STARTING_SECONDS = 55  # for ranks that are known to be on their way
_TICK_SECONDS = 0.05

# Called during every wait. A launcher that knows a rank will never come sets one that raises.
wait_hook: Callable[[], None] | None = None


@contextmanager
def also_watching(watch: Callable[[], None]) -> Iterator[None]:
    """Inside it, `watch` is called during every wait, ahead of the `wait_hook` from before."""
    global wait_hook
    outer = wait_hook

    def both() -> None:
        watch()
        if outer:
            outer()

    wait_hook = both
    try:
        yield
    finally:
        wait_hook = outer


class WaitingWarning(RuntimeWarning):
    """Says for whom set-up is waiting. They may yet come."""


def warning_delay(timeout: float, *, starting: bool = False) -> float:
    """How long set-up waits in silence before it says for whom."""
    return min(_STARTING_SECONDS if starting else _FIRST_WARNING_SECONDS, timeout / 2)


class BackgroundCall(Generic[T]):
    """Calls `function(abandoned)` on a thread, while the caller stays open to Ctrl-C.

    The event is set when the caller leaves the `with` block. A thread that is stuck is left behind.
    """

    def __init__(self, function: Callable[[threading.Event], T]) -> None:
        self._abandoned = threading.Event()
        self._values: list[T] = []
        self._errors: list[BaseException] = []
        self._thread = threading.Thread(
            target=self._run, args=(function,), name="ring set-up", daemon=True
        )
        self._running = threading.Lock()
        self._start = time.monotonic()

    def __enter__(self) -> "BackgroundCall[T]":
        self._running.acquire()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()
        # A thread that returns from torch while Python shuts down aborts the process.
        self._thread.join(0.25)

    def ends_by(self, seconds: float, watch: Callable[[], None] = lambda: None) -> bool:
        """Waits until it ends or is `seconds` old. `watch` may raise to end the wait."""
        for _ in self._attempts(seconds):
            watch()
            if wait_hook:
                wait_hook()
        return self._ended

    def result(self) -> T:
        if self._errors:
            raise self._errors.pop()
        return self._values.pop()

    @property
    def _ended(self) -> bool:
        return bool(self._values or self._errors)

    def _attempts(self, seconds: float) -> Iterator[None]:
        while not self._ended and (left := self._start + seconds - time.monotonic()) > 0:
            if not self._running.acquire(timeout=min(left, _TICK_SECONDS)):
                yield

    def _run(self, function: Callable[[threading.Event], T]) -> None:
        try:
            self._values.append(function(self._abandoned))
        except BaseException as error:
            self._errors.append(error)
        self._running.release()
