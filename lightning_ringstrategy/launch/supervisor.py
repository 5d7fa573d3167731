"""What a rank tells `lightning-ring run`. In a process that it did not start, nothing happens."""

import atexit
import json
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from lightning_ringstrategy.backend.bootstrap import handover


def is_supervised() -> bool:
    return handover.from_run is not None


def may_lose_ranks(on: bool) -> None:
    """While it is on, a rank that is lost does not end the job, and is started again."""
    if not is_supervised():
        return
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGHUP) in (signal.SIG_DFL, _hang_up):
        signal.signal(signal.SIGHUP, _hang_up if on else signal.SIG_DFL)
    _tell(kind="may_lose", on=on)


def now_rank(rank: int, members: Sequence[int] | None = None) -> None:
    """After the ranks are renumbered. `members` has the RANK that each was started with.

    Only by those does `run` learn that a rank which still runs, as a frozen one, is left out.
    """
    _tell(kind="renumbered", number=rank, members=None if members is None else list(members))


def blame(ranks: Sequence[int]) -> None:
    """The rank that has caused a failure is often not the first to exit."""
    _tell(kind="blames", ranks=list(ranks))


def _hang_up(signum: int, frame: FrameType | None) -> NoReturn:
    """This rank alone saves and leaves. SIGTERM would stop them all."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise ConnectionError("this host has lost its connection to `lightning-ring run`")


def _tell(**notice: object) -> None:
    if told := handover.from_run:
        with suppress(OSError):
            # A rank's own subprocess may have the variable, and another file by that number.
            if os.fstat(told.pipe).st_ino == told.inode:
                os.write(told.pipe, f"{json.dumps(notice)}\n".encode())


def _name_the_cause() -> None:
    group = sys.modules.get("lightning_ringstrategy.backend.group")
    if group and (fault := group.current_fault()):
        blame(fault.ranks)


if is_supervised():
    atexit.register(_name_the_cause)
