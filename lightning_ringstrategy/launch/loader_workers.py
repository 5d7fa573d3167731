"""Keeps DataLoader workers alive through a signal to the whole job, and ends them with their rank.

torch's workers end at SIGTERM and Ctrl-C. Their rank then raises wherever it is, even in a save.
"""

import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from multiprocessing import forkserver, resource_tracker, util
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data._utils import signal_handling

from lightning_ringstrategy.patches import Patches

# Users and schedulers send these to a job that is to save.
JOB_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2

# Its children end with it, so it blocks those signals for good. Hence it is not the program's own.
_fork_server: Any = forkserver.ForkServer()


def job_signals(environment: object) -> set[int]:
    """With the one by which SLURM's cluster environment is told to requeue."""
    return {*JOB_SIGNALS, getattr(environment, "requeue_signal", None) or signal.SIGUSR1}


def shield_workers(patches: Patches, signals: Collection[int]) -> None:
    """Until `patches` is closed, a loader's worker that starts outlives these signals."""
    patches.set(BaseProcess, "start", partialmethod(_start, BaseProcess.start, signals))


@contextmanager
def blocked_in_children(signals: Collection[int], start_method: str) -> Iterator[None]:
    """A process that starts inside it gets none of `signals` until it unblocks them."""
    with Patches() as patches:
        if start_method != "fork":
            resource_tracker.ensure_running()  # whose start would unblock them
        if start_method == "forkserver":
            programs: Any = forkserver._forkserver
            _fork_server.set_forkserver_preload(programs._preload_modules)
            patches.set(forkserver, "connect_to_new_process", _fork_server.connect_to_new_process)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        patches.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def _start(process: Any, start: Callable[[Any], None], signals: Collection[int]) -> None:
    # By name, as torchdata's loader has a loop of its own.
    if getattr(process._target, "__name__", None) != "_worker_loop":
        return start(process)
    process._target = partial(_work, process._target, signals)
    with blocked_in_children(signals, process._start_method or multiprocessing.get_start_method()):
        start(process)
    process._popen.terminate = partial(_terminate, weakref.proxy(process._popen))


def _terminate(worker: Any) -> None:
    """torch ends a worker that hangs with SIGTERM, and Python ends all that are left at exit."""
    if util.is_exiting():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise
    worker.kill()
    worker.wait(1)  # torch does not, and would leave a zombie


def _work(loop: Callable[..., None], signals: Collection[int], *args: Any, **kwargs: Any) -> None:
    def set_handlers(set_torchs: Callable[[], None]) -> None:
        set_torchs()
        for signum in signals:
            signal.signal(signum, lambda *_: None)  # a dataset's subprocess would inherit SIG_IGN
            signal.siginterrupt(signum, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)

    threading.Thread(target=_end_with_rank, daemon=True).start()
    Patches().wrap(signal_handling, "_set_worker_signal_handlers", set_handlers)
    loop(*args, **kwargs)


def _end_with_rank() -> None:
    """torch's own watch fails in a worker that is busy, or holds a batch that nobody will read."""
    rank, parent_id = multiprocessing.parent_process(), os.getppid()
    assert rank is not None
    while rank.is_alive() and os.getppid() == parent_id:
        rank.join(1)
    os._exit(1)
