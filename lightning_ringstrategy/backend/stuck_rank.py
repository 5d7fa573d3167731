"""Raises the world's fault in a rank that is stuck in the program's own code.

The core's watchdog sends the signal twice: to show the stack, and then to interrupt. It ends the
process if no handler runs.
"""

import faulthandler
import multiprocessing
import re
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from traceback import walk_stack
from types import CodeType, FrameType
from weakref import WeakKeyDictionary

import psutil
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as LoaderWithWorkers

from lightning_ringstrategy import _core

# Few programs use it, and it does no harm where it has no handler.
_SIGNAL = signal.SIGURG
_STDERR = 2
_GRACE_SECONDS = 10
SAVE_SECONDS = 1800  # the least that a save gets, as a low `timeout` is meant for collectives
MORE_THAN_LOGS = 1 << 20  # bytes
_SAVES = re.compile("save|checkpoint|upload|on_exception")  # in a function's name
# Where a process that is on its way out waits for its threads, one of which may be the stuck one.
_JOINS = threading._shutdown.__code__, ThreadPoolExecutor.shutdown.__code__  # type: ignore[attr-defined]

Stack = list[tuple[CodeType, int]]

_ranks: WeakKeyDictionary[_core.World, tuple[int, float]] = WeakKeyDictionary()  # with `timeout`


def arm_watchdog(world: _core.World, rank: int, timeout: float) -> None:
    """Once for a world; later calls do nothing."""
    if world in _ranks:
        return
    _ranks[world] = rank, timeout
    main = threading.main_thread()
    if threading.current_thread() is main and signal.getsignal(_SIGNAL) in (signal.SIG_DFL, _raise):
        faulthandler.unregister(_SIGNAL)
        signal.signal(_SIGNAL, _raise)
        # Its handler prints the stack even while native code holds the GIL.
        with suppress(OSError, RuntimeError):
            faulthandler.register(_SIGNAL, _STDERR, all_threads=False, chain=True)
    number = _SIGNAL if signal.getsignal(_SIGNAL) is _raise else 0
    world.arm_watchdog(thread=main.ident or 0, signal=number, may_end=not _is_interactive())


def _is_interactive() -> bool:
    """A notebook's kernel or a prompt, and not a rank that one has started."""
    has_prompt = hasattr(sys, "ps1") or hasattr(sys.modules["builtins"], "__IPYTHON__")
    return has_prompt and multiprocessing.parent_process() is None


def _raise(signum: int, frame: FrameType | None) -> None:
    faulthandler.unregister(_SIGNAL)  # one stack is enough
    for world in [world for world in _ranks if world.interrupts]:
        _end_loader_workers(frame)
        threading.Thread(target=_follow, args=(world, _stack(frame)), daemon=True).start()
        world.check()


def _end_loader_workers(innermost: FrameType | None) -> None:
    """Those that the rank waits for. A stuck one would not notice the end of its rank."""
    for frame, _ in walk_stack(innermost) if innermost else ():
        if frame.f_code is LoaderWithWorkers._next_data.__code__:
            loader = frame.f_locals["self"]
            if loader._worker_pids_set:  # else torch raises at their end, even in a save
                signal_handling._remove_worker_pids(id(loader))
                loader._worker_pids_set = False
            for worker in loader._workers:
                worker.kill()


def _follow(world: _core.World, stuck_at: Stack) -> None:
    """A program may go on after the error, but not swallow it, stand still or hang on its way out.

    It stands still if it keeps the failed group, and neither reaches a new line nor writes.
    """
    rank, timeout = _ranks[world]
    who = f"rank {rank} ({socket.gethostname()})"
    interrupted_at = not_joining_at = moved_at = time.monotonic()
    seen, written = set(stuck_at), _written()
    while True:
        time.sleep(0.05)
        now = time.monotonic()
        stack = _stack(sys._current_frames().get(threading.main_thread().ident or 0))
        if stack == stuck_at and world.is_open and now > interrupted_at + _GRACE_SECONDS:
            _core.end_process(f"{who} has ignored the error")
        if not seen.issuperset(stack) or _written() > written + MORE_THAN_LOGS:
            seen.update(stack)
            moved_at, written = now, _written()
        saves = any(_SAVES.search(code.co_name) for code, _ in stack)
        patience = max(timeout, SAVE_SECONDS if saves else _GRACE_SECONDS)
        if stack and world.is_open and now > moved_at + patience:
            _core.end_process(f"{who} has caught the error and is stuck again")
        if not any(code in _JOINS for code, _ in stack):
            not_joining_at = now
        elif now > not_joining_at + _GRACE_SECONDS:
            _core.end_process(f"{who} waits for a thread that does not end")


def _written() -> int:
    with suppress(AttributeError, OSError, psutil.Error):  # Linux only
        return int(psutil.Process().io_counters().write_chars)
    return 0


def _stack(innermost: FrameType | None) -> Stack:
    return [(frame.f_code, line) for frame, line in walk_stack(innermost)] if innermost else []
