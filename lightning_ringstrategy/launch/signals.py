"""Makes a signal to any rank take effect on all of them, before the same batch.

Lightning's handlers communicate, which would land between any two of this rank's calls, and its
broadcast before each batch swallows a fault and hears only rank 0. Python's Ctrl-C would leave
each rank at another point of the step.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import FrameType
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.errors import PeerLostError
from lightning_ringstrategy.launch.loader_workers import shield_workers
from lightning_ringstrategy.launch.rank_states import State, this_rank
from lightning_ringstrategy.launch.stop_request import (
    StoppedInFetch,
    exception_for,
    may_handle,
    stop_request,
)
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.mismatch import name_ranks
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals

# SLURM, Kubernetes and torchrun kill a job 30 s after SIGTERM, and the save needs most of that.
STEP_SECONDS = 10
_TICK_SECONDS = 0.2

_CTRL_C_NOTICE = b"\nStopping after this step and any save. Press Ctrl-C again to stop at once.\n"


class AgreedSignals:
    """A step is given up after `timeout`, or much sooner if this rank `can_go_back` and save."""

    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        exchange: Exchange,
        timeout: timedelta,
        can_go_back: Callable[[], bool],
    ) -> None:
        self._trainer = trainer
        self._exchange = exchange
        self._timeout = timeout.total_seconds()
        self._can_go_back = can_go_back
        self._connector = connector = trainer._signal_connector
        self._requeue = connector._slurm_sigusr_handler_fn
        self._requeue_signal = 0
        self._pid = os.getpid()
        self._asked_at = 0.0
        self._takes_ctrl_c = self._nudged = self._ending = False
        self.agreed_stop: BaseException | None = None
        patches.callback(self.stand_down)
        shield_workers(patches, trainer)
        patches.set(connector, "_sigterm_notifier_fn", self._on_signal)
        patches.set(connector, "_slurm_sigusr_handler_fn", self._on_requeue)
        epoch_loop = trainer.fit_loop.epoch_loop
        before_batch = partial(self._agree, "starts a training batch")
        patches.set(epoch_loop, "_broadcast_sigterm_tensor", before_batch)
        if exchange.size == 1:  # where Lightning does not call that
            patches.wrap(epoch_loop, "advance", partial(_after, before_batch))
        for loop in epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop:
            patches.wrap(loop, "_evaluation_step", partial(self._agree_before, loop))
        loop = trainer.predict_loop  # type: ignore[assignment]
        patches.wrap(loop, "_predict_step", partial(self._agree_before, loop))
        patches.wrap(trainer, "_run_stage", self._run_stage)
        # Lightning ignores Ctrl-C from then on, even if a hook hangs.
        patches.wrap(internals.call, "_interrupt", partial(_after, self._take_ctrl_c))

    def stand_down(self) -> None:
        """The run is ending, and `on_exception` hooks may take their time."""
        self._ending = True

    def _run_stage(self, run_stage: Callable[[], Any]) -> Any:
        self._takes_ctrl_c = may_handle(signal.SIGINT)
        self._take_ctrl_c()
        try:
            with suppress(StoppedInFetch):  # the ranks then agree to stop, on the next line
                results = run_stage()
            self._agree("ends its run")
        except PeerLostError as error:
            # A rank that gave up its step for the same signal is not lost.
            stop = exception_for(stop_request.signum)
            if stop_request.signum and type(stop).__name__ in str(error):
                raise self._stop(stop_request.signum) from None
            raise
        return results

    def _take_ctrl_c(self) -> None:
        """Lightning's teardown puts back the handlers of all signals."""
        if self._takes_ctrl_c:
            signal.signal(signal.SIGINT, self._on_signal)

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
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
            threading.Thread(target=self._watch_step, daemon=True).start()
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

    def _on_requeue(self, signum: int, frame: FrameType | None) -> None:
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

    def _agree(self, doing: str) -> None:
        own = [stop_request.signum, self._requeue_signal]
        notes = self._exchange.gather(own, doing) if self._exchange.size > 1 else [own]
        stop_signals, requeue_signals = zip(*notes, strict=True)
        if signum := max(stop_signals):
            self.stand_down()
        if any(requeue_signals):
            self._requeue(max(requeue_signals), None)  # type: ignore[arg-type]
            self._requeue_signal = 0
        if signum:
            self._connector.received_sigterm = signum == signal.SIGTERM
            receivers = name_ranks(rank for rank, each in enumerate(stop_signals) if each == signum)
            rank_zero_info(f"Stopping, as {receivers} received {signal.Signals(signum).name}.")
            self.agreed_stop = self._stop(signum)
            raise self.agreed_stop

    def _agree_before(self, loop: Any, step: Callable[..., None], *args: Any) -> None:
        # Steps that fetch their own batches do not keep pace with each other.
        if not isinstance(loop._data_fetcher, internals.IterFetcher):
            self._agree("starts a step of evaluation")
        step(*args)


def stopped_together(error: BaseException, trainer: pl.Trainer) -> bool:
    """Whether every rank raised `error` before the same batch, and so can still communicate."""
    signals: AgreedSignals | None = getattr(trainer.strategy, "_signals", None)
    return signals is not None and error is signals.agreed_stop


def _after(first: Callable[[], None], then: Callable[..., None], *args: Any) -> None:
    first()
    then(*args)
