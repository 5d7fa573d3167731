"""Makes a signal to any rank take effect on all of them, before the same batch.

Lightning's handlers communicate, which would land between any two of this rank's calls, and its
broadcast before each batch swallows a fault and hears only rank 0.
"""

import signal
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import FrameType
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_ringstrategy.gradients.agreement import name_ranks
from lightning_ringstrategy.gradients.exchange import Exchange
from lightning_ringstrategy.strategy import internals
from lightning_ringstrategy.strategy.resume import elastic


class AgreedSignals:
    """After `patience` with no next batch, SIGTERM ends this rank wherever it is."""

    def __init__(
        self,
        patches: internals.Patches,
        trainer: pl.Trainer,
        exchange: Exchange,
        patience: timedelta,
    ) -> None:
        self._trainer = trainer
        self._exchange = exchange
        self._connector = connector = trainer._signal_connector
        self._requeue = connector._slurm_sigusr_handler_fn
        self._requeue_signal = 0
        self._terminated = self._overdue = False
        self._timer = threading.Timer(patience.total_seconds(), self._insist)
        self._timer.daemon = True
        if exchange.size == 1:
            return
        patches.callback(self.stand_down)
        patches.set(connector, "_sigterm_notifier_fn", self._on_sigterm)
        patches.set(connector, "_slurm_sigusr_handler_fn", self._on_requeue)
        epoch_loop = trainer.fit_loop.epoch_loop
        before_batch = partial(self._agree, "starts a training batch")
        patches.set(epoch_loop, "_broadcast_sigterm_tensor", before_batch)
        for loop in epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop:
            patches.wrap(loop, "_evaluation_step", partial(self._agree_before, loop))
        loop = trainer.predict_loop  # type: ignore[assignment]
        patches.wrap(loop, "_predict_step", partial(self._agree_before, loop))
        patches.wrap(trainer, "_run_stage", self._agree_after)

    def stand_down(self) -> None:
        """The run is ending, and `on_exception` hooks may take their time."""
        self._timer.cancel()

    def _on_sigterm(self, signum: int, frame: FrameType | None) -> None:
        if self._overdue:
            self._overdue = False
            raise _stop()
        if not self._terminated:
            self._terminated = True
            self._timer.start()
            if self._trainer.strategy.launcher is not None:
                self._trainer.strategy.launcher.kill(signum)

    def _on_requeue(self, signum: int, frame: FrameType | None) -> None:
        self._requeue_signal = signum

    def _insist(self) -> None:
        self._overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _agree(self, doing: str) -> None:
        notes = self._exchange.gather((self._terminated, self._requeue_signal), doing)
        terminated, requeue_signals = zip(*notes, strict=True)
        if any(terminated):
            self.stand_down()
        if any(requeue_signals):
            self._requeue(max(requeue_signals), None)  # type: ignore[arg-type]
            self._requeue_signal = 0
        if any(terminated):
            self._connector.received_sigterm = True
            receivers = name_ranks(rank for rank, own in enumerate(terminated) if own)
            rank_zero_info(f"Stopping, as {receivers} received SIGTERM.")
            raise _stop()

    def _agree_before(self, loop: Any, step: Callable[..., None], *args: Any) -> None:
        # Steps that fetch their own batches do not keep pace with each other.
        if not isinstance(loop._data_fetcher, internals.IterFetcher):
            self._agree("starts a step of evaluation")
        step(*args)

    def _agree_after(self, run_stage: Callable[[], Any]) -> Any:
        results = run_stage()
        self._agree("ends its run")
        return results


def stopped_together(error: BaseException, trainer: pl.Trainer) -> bool:
    """Whether every rank raised `error` before the same batch, and so can still communicate."""
    return isinstance(error, SIGTERMException) and trainer.received_sigterm


def _stop() -> SIGTERMException:
    """Lightning's exits with status 0, by which other hosts' agents would call the job done."""
    return SIGTERMException(128 + signal.SIGTERM) if elastic.is_restarted() else SIGTERMException()
