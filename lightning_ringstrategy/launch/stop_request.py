"""A SIGTERM or Ctrl-C that this process has received, and puts off until its work is saved."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_ringstrategy.launch import elastic, supervisor

_BOUNCE_SECONDS = 0.4


class StopRequest:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.signum = 0
        self.presses = 0  # of Ctrl-C
        self._pressed_at = -math.inf

    def note(self, signum: int, frame: FrameType | None = None) -> None:
        self.signum = self.signum or signum
        # A wrapper such as `timeout` sends its signal twice: to the process, and to the group.
        if signum == signal.SIGINT and time.monotonic() > self._pressed_at + _BOUNCE_SECONDS:
            self._pressed_at = time.monotonic()
            self.presses += 1

    def raise_if_any(self) -> None:
        if signum := self.signum:
            self.clear()
            raise exception_for(signum)


stop_request = StopRequest()


class StoppedInFetch(BaseException):
    """Every rank raises it at once, when `try_fetch` has failed on any."""


def try_fetch(fetcher: Iterator[Any]) -> tuple[Any, bool]:
    """The next item or None, and whether a signal has broken the loader.

    One to the whole job also ends the processes that a dataset reads from, such as a Manager.
    """
    try:
        return next(fetcher, None), False
    except Exception:
        if not stop_request.signum:
            raise
        return None, True


def exception_for(signum: int) -> BaseException:
    if signum == signal.SIGINT:
        return KeyboardInterrupt()
    # Lightning's exits with status 0, by which torchrun's agents and `run` would call the job done.
    is_watched = elastic.is_restarted() or supervisor.is_supervised()
    return SIGTERMException(128 + signal.SIGTERM) if is_watched else SIGTERMException()


def may_handle(signum: int) -> bool:
    """A program that ignores Ctrl-C, or handles it in its own way, keeps that."""
    if threading.current_thread() is not threading.main_thread():
        return False
    handler = signal.getsignal(signum)
    return handler is signal.default_int_handler if signum == signal.SIGINT else handler is not None


@contextmanager
def put_off(*signals: int) -> Iterator[None]:
    """Inside it, these are only noted. The program's own handler of SIGTERM still runs."""
    before = {signum: signal.getsignal(signum) for signum in signals if may_handle(signum)}

    def note(signum: int, frame: FrameType | None) -> None:
        stop_request.note(signum)
        if signum != signal.SIGINT and callable(theirs := before[signum]):
            theirs(signum, frame)

    try:
        for signum in before:
            signal.signal(signum, note)
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)


@contextmanager
def not_ended_by_sigterm() -> Iterator[None]:
    """Outside a run, SIGTERM would end the process at once. It does so after this instead."""
    if not may_handle(signal.SIGTERM) or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda signum, _: received.append(signum))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
