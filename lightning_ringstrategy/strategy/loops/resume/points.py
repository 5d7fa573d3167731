"""Follows a fit, and keeps the last point from which it could go on exactly.

Gradients that are half accumulated are in no checkpoint. So within a step, and within a window of
accumulation, that point is the end of the step before.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_ringstrategy.checkpoint.format import LoopPosition, RankState, Stage
from lightning_ringstrategy.checkpoint.rollback import copy_buffers
from lightning_ringstrategy.parallel.updates import takes_hooks
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops.resume.epoch_hooks import EpochHooks

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run


@dataclass(frozen=True)
class ResumePoint:
    position: LoopPosition
    own: RankState
    buffers: dict[str, Tensor]  # copies, if the fit may have to come back to this point


class Watcher:
    def on_point(self, point: ResumePoint) -> None:
        """On this rank alone, perhaps while an exception unwinds."""

    def after_batch(self) -> None:
        """On every rank, which has just made the same point or none."""

    def on_validation(self) -> None:
        """On every rank, before the hooks that end a validation."""

    def between_batches(self) -> None:
        """As `after_batch`, but after a validation, or at either end of an epoch."""


class ResumePoints:
    def __init__(self, run: "Run", hooks: EpochHooks, *, copies_buffers: bool) -> None:
        self._patches = run.patches
        self._trainer = run.trainer
        self._loop = run.trainer.fit_loop.epoch_loop
        self._loaders, self._sums, self._hooks = run.loaders, run.sums, hooks
        self._searches = True  # for metrics, at the next step too, which may make some
        self._copies_buffers = copies_buffers
        self.watcher = Watcher()
        self.latest: ResumePoint | None = None
        self.epoch = 0
        self._batches_before: int | None = None  # while a batch is under way
        self._stepped = False  # an optimizer has, in this batch
        self._closed = False  # the last batch ended a step
        self._stage: Stage | None = None  # set where hooks may save, and a point may be made
        self._validated = False
        self._extra_validation = False  # one that only a stop has brought about

    def start(self) -> None:
        """Once the optimizers exist."""
        self.latest = None
        for optimizer in filter(takes_hooks, self._trainer.optimizers):
            self._patches.enter_context(optimizer.register_step_post_hook(self._on_step))

    def enter_epoch(self, stage: Stage) -> None:
        """Once its loaders are open."""
        self.epoch = self._trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
        self._closed = True
        self._pass(stage)
        self._searches = True

    def adopt(self, position: LoopPosition, own: RankState) -> None:
        """An earlier run's point, at which this run's loaders are not open."""
        self.latest = ResumePoint(
            position, own | self.tallies(Stage.EPOCH_OVER), self._copy_buffers()
        )

    def tallies(self, stage: Stage, *, for_point: bool = True) -> RankState:
        """What batches add to, as it is now. A batch that does not count may come next."""
        metrics = self._sums.metrics
        if self._searches or stage != Stage.STEPPED:
            self._searches &= not for_point
            metrics.search()
        loop: Any = self._loop.val_loop if stage == Stage.VALIDATED else self._loop
        resets = stage in (Stage.VALIDATED, Stage.EPOCH_HOOKS_RUN)
        results = loop._results.values() if resets else ()
        logged = (metrics.name_of(result.value) for result in results if not result.is_tensor)
        return {
            "metrics": metrics.note(),
            "to_reset": list(filter(None, logged)),
            "logged": {"latest": {}, "running": self._sums.note(for_point=for_point)},
            "hooks": self._hooks.note(),
        }

    def now(self) -> ResumePoint | None:
        """For a checkpoint: the point, brought up to now if training could go on from here."""
        self._searches = True
        if self._batches_before is not None:
            if self._step_is_whole():
                self._make(Stage.STEPPED)
        elif self._stage is not None:
            self._make(Stage.BATCH_OVER if self._hooks.in_end_callbacks else self._stage)
        return self.latest

    @contextmanager
    def training_batch(self) -> Iterator[None]:
        self._loaders.before_fetch()
        self._batches_before, self._stepped = self._loop.batch_progress.total.ready, False
        try:
            yield
        finally:
            self._closed, self._batches_before = self._step_is_whole(), None
            if self._closed:
                self._make(Stage.STEPPED)
        self.watcher.after_batch()

    @contextmanager
    def ending_batch(self, fetcher: Any) -> Iterator[None]:
        """Around a batch's validation, if one is due, and the schedulers that follow it."""
        self._validated = self._extra_validation = False
        if self._trainer.should_stop:
            with Patches() as patches:
                patches.set(self._trainer, "should_stop", False)
                self._extra_validation = not self._loop._should_check_val_fx(fetcher)
        logger_step = self._loop._batches_that_stepped
        try:
            yield
        finally:
            self._stage = None
            if self._closed and self._loop._batches_that_stepped > logger_step:
                self._make(Stage.BATCH_OVER, anew=self._validated)
        if self._validated:
            self.watcher.between_batches()

    def note_validation(self) -> None:
        self._validated = True
        self._stage = Stage.VALIDATED if self._closed else None
        if self._closed:
            self.watcher.on_validation()

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        # Lightning ends the epoch when it stops in the middle of one. A resume goes back into it.
        if self._loop.done and not self._loop._num_ready_batches_reached():
            yield
            return
        self._stage, self._extra_validation = Stage.EPOCH_HOOKS_RUN, False
        epochs = self._trainer.fit_loop.epoch_progress.total
        completed = epochs.completed
        try:
            yield
        finally:
            self._stage = None
            if epochs.completed > completed:  # even if a vote has then failed
                self._make(Stage.EPOCH_OVER)
        self.watcher.between_batches()

    def _on_step(self, *_: object) -> None:
        self._stepped = True

    def _step_is_whole(self) -> bool:
        total: Any = self._loop.batch_progress.total
        # Lightning's counts drift apart after its own kind of resume, so the current ones decide.
        current: Any = self._loop.batch_progress.current
        if total.ready == self._batches_before or current.processed != current.ready:
            return False
        module = self._trainer.lightning_module
        if module.automatic_optimization:
            return not self._loop._should_accumulate()
        if self._stepped or self._loop._num_ready_batches_reached():
            return True
        hooked = any(map(takes_hooks, self._trainer.optimizers))
        return not hooked or all(parameter.grad is None for parameter in module.parameters())

    def _pass(self, stage: Stage) -> None:
        self._extra_validation = False
        self._make(stage)
        self.watcher.between_batches()

    def _make(self, stage: Stage, *, anew: bool = True) -> None:
        loop = self._loop
        position = LoopPosition(
            step=loop.global_step,
            epoch=self.epoch,
            batch=loop.batch_progress.current.ready,
            batches=loop.batch_progress.total.ready,
            logger_step=loop._batches_that_stepped,
            last=loop._num_ready_batches_reached(),
            stage=int(stage),
        )
        if self.latest and (self._extra_validation or not anew):
            self.latest = replace(self.latest, position=position)
        elif own := self._loaders.state_dict():
            self.latest = ResumePoint(position, own | self.tallies(stage), self._copy_buffers())
        else:
            return
        self.watcher.on_point(self.latest)

    def _copy_buffers(self) -> dict[str, Tensor]:
        module = self._trainer.lightning_module
        each_batch = module.automatic_optimization and self._trainer.accumulate_grad_batches == 1
        return {} if each_batch and not self._copies_buffers else copy_buffers(module)


def move_to(position: LoopPosition, trainer: pl.Trainer) -> None:
    """Sets the counters as a run that got there would have them."""
    epochs, loop = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop
    for tracker in epochs.total, epochs.current:
        _set(tracker, position.epoch + position.epoch_ended)
        tracker.ready = tracker.started = position.epoch + 1  # type: ignore[attr-defined]
    _set(loop.batch_progress.total, position.batches)
    _set(loop.batch_progress.current, position.batch)
    loop.batch_progress.is_last_batch = position.last
    loop._batches_that_stepped = position.logger_step
    if trainer.lightning_module.automatic_optimization:
        _set(loop.automatic_optimization.optim_progress.optimizer.step.total, position.step)
    else:
        _set(loop.manual_optimization.optim_step_progress.total, position.step)


def _set(tracker: Any, count: int) -> None:
    for field in fields(tracker):
        setattr(tracker, field.name, count)
