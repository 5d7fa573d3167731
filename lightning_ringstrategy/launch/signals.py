"""Makes a signal to any rank take effect on all of them, before the same batch.

A signal is only noted, and rides with the next record. Python's own Ctrl-C would leave each rank at
another point of the step.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FrameType

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.errors import PeerLostError
from lightning_ringstrategy.launch import supervisor
from lightning_ringstrategy.launch.rank_states import State, this_rank
from lightning_ringstrategy.launch.stop_request import exception_for, may_handle, stop_request
from lightning_ringstrategy.parallel.mismatch import name_ranks
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record

# SLURM, Kubernetes and torchrun kill a job 30 s after SIGTERM, and the save needs most of that.
STEP_SECONDS = 10
_TICK_SECONDS = 0.2

_CTRL_C_NOTICE = b"\nStopping after this step and any save. Press Ctrl-C again to stop at once.\n"


class AgreedSignals:
    """A step is given up after `timeout`, or much sooner if this rank `can_go_back` and save.

    Every rank calls `act` with the signals to stop and to requeue for, once they are agreed on.
    """

    def __init__(
        self,
        agreement: Agreement,
        *,
        trainer: pl.Trainer,
        timeout: timedelta,
        can_go_back: Callable[[], bool],
        act: Callable[[int, int], None],
    ) -> None:
        self._trainer = trainer
        self._timeout = timeout.total_seconds()
        self._can_go_back = can_go_back
        self._act = act
        self._requeue_signal = 0
        self._heard: list[Record] = []  # the latest records, if any has a signal
        self._pid = os.getpid()
        self._asked_at = 0.0
        self._takes_ctrl_c = self._nudged = self._ending = False
        self._watcher: threading.Thread | None = None
        self.agreed_stop: BaseException | None = None
        agreement.parties.append(self)

    def tell(self, record: Record, occasion: Occasion) -> None:
        record.stop_signal, record.requeue_signal = stop_request.signum, self._requeue_signal

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        if any(record.stop_signal or record.requeue_signal for record in records):
            self._heard = records

    def stop_if_agreed(self) -> None:
        """Every rank calls it at the same points, between batches."""
        if not (records := self._heard):
            return
        if signum := max(record.stop_signal for record in records):
            self.stand_down()
        self._act(signum, max(record.requeue_signal for record in records))
        self._heard, self._requeue_signal = [], 0
        if signum:
            receivers = [rank for rank, each in enumerate(records) if each.stop_signal == signum]
            supervisor.blame(receivers)
            name = signal.Signals(signum).name
            rank_zero_info(f"Stopping, as {name_ranks(receivers)} received {name}.")
            self.agreed_stop = self._stop(signum)
            raise self.agreed_stop

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the loop of a run."""
        self._takes_ctrl_c = may_handle(signal.SIGINT)
        self.take_ctrl_c()
        try:
            yield
        except PeerLostError as error:
            # A rank that gave up its step for the same signal is not lost.
            stop = exception_for(stop_request.signum)
            if stop_request.signum and type(stop).__name__ in str(error):
                raise self._stop(stop_request.signum) from None
            raise

    def stand_down(self) -> None:
        """The run is ending, and `on_exception` hooks may take their time."""
        self._ending = True

    def close(self) -> None:
        self.stand_down()
        if self._watcher is not None:
            self._watcher.join()

    def take_ctrl_c(self) -> None:
        """Lightning's teardown puts back the handlers of all signals."""
        if self._takes_ctrl_c:
            signal.signal(signal.SIGINT, self.on_signal)

    def on_signal(self, signum: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a process that the user's code has forked
            ctrl_c = signum == signal.SIGINT
            signal.signal(signum, signal.default_int_handler if ctrl_c else signal.SIG_DFL)
            return signal.raise_signal(signum)
        if self._nudged and signum == stop_request.signum:
            self._nudged = False
            if self._is_overdue():
                raise self._stop(signum)
            return
        is_first, presses = not stop_request.signum, stop_request.presses
        stop_request.note(signum)
        if signum == signal.SIGINT:
            self._on_ctrl_c(presses)
        if is_first and not self._ending:
            self._asked_at = time.monotonic()
            self._watcher = threading.Thread(target=self._watch_step, daemon=True)
            self._watcher.start()
            if signum == signal.SIGTERM and self._trainer.strategy.launcher is not None:
                self._trainer.strategy.launcher.kill(signum)

    def _on_ctrl_c(self, presses_before: int) -> None:
        states = this_rank.file
        if states is not None and this_rank.spawned:
            # It hears of one press from the terminal and again from its parent, which counts.
            stop_request.presses = max(1, states.presses)
        if stop_request.presses == presses_before:
            return
        if stop_request.presses > 1:
            if states is not None and not this_rank.spawned:
                states.presses = stop_request.presses
            raise self._stop(signal.SIGINT)
        if self._trainer.local_rank == 0:
            with suppress(OSError):  # `print` may be what was interrupted
                os.write(2, _CTRL_C_NOTICE)

    def on_requeue(self, signum: int, frame: FrameType | None) -> None:
        self._requeue_signal = signum

    def _watch_step(self) -> None:
        while not self._ending:
            if self._is_overdue():
                self._nudged = True
                signal.pthread_kill(threading.main_thread().ident or 0, stop_request.signum)
            time.sleep(_TICK_SECONDS)

    def _is_overdue(self) -> bool:
        if self._ending:
            return False
        waited = time.monotonic() - self._asked_at
        if this_rank.state != State.SAVING and self._can_go_back():
            return waited > min(STEP_SECONDS, self._timeout) or current_fault() is not None
        return waited > self._timeout

    def _stop(self, signum: int) -> BaseException:
        self.stand_down()
        return exception_for(signum)
