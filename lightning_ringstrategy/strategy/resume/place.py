"""A point in a `fit`, in terms of Lightning's counters."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

import lightning.pytorch as pl


class Stage(IntEnum):
    """What has been done since the last batch. Checkpoints hold these numbers."""

    STEPPED = 0  # its validation, if one is due, has yet to run
    VALIDATED = 1  # schedulers that follow a metric have yet to step
    BATCH_OVER = 2
    EPOCH_HOOKS_RUN = 3  # the same schedulers, by epoch, have yet to step
    EPOCH_OVER = 4


@dataclass(frozen=True, kw_only=True)
class LoopPosition:
    step: int  # Lightning's global_step
    epoch: int
    batch: int  # how many of this epoch are done
    batches: int  # and how many in all
    logger_step: int
    last: bool  # the epoch has no more batches
    stage: int

    @classmethod
    def of(cls, trainer: pl.Trainer, epoch: int, stage: Stage) -> "LoopPosition":
        loop = trainer.fit_loop.epoch_loop
        return cls(
            step=loop.global_step,
            epoch=epoch,
            batch=loop.batch_progress.current.ready,
            batches=loop.batch_progress.total.ready,
            logger_step=loop._batches_that_stepped,
            last=loop._num_ready_batches_reached(),
            stage=int(stage),
        )

    @property
    def epoch_ended(self) -> bool:
        return self.stage >= Stage.EPOCH_HOOKS_RUN

    @property
    def progress(self) -> tuple[int, int, int]:
        """Later places compare as greater."""
        return self.step, self.epoch, self.stage if self.batch else -1

    def move(self, trainer: pl.Trainer) -> None:
        """Sets the counters as a run that got here would have them."""
        epochs, loop = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop
        for tracker in epochs.total, epochs.current:
            _set(tracker, self.epoch + self.epoch_ended)
            tracker.ready = tracker.started = self.epoch + 1  # type: ignore[attr-defined]
        _set(loop.batch_progress.total, self.batches)
        _set(loop.batch_progress.current, self.batch)
        loop.batch_progress.is_last_batch = self.last
        loop._batches_that_stepped = self.logger_step
        if trainer.lightning_module.automatic_optimization:
            _set(loop.automatic_optimization.optim_progress.optimizer.step.total, self.step)
        else:
            _set(loop.manual_optimization.optim_step_progress.total, self.step)


def _set(tracker: Any, count: int) -> None:
    for field in fields(tracker):
        setattr(tracker, field.name, count)
