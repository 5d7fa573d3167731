"""Stays ready to save the last completed step with no help from any other rank."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl

from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.checkpoint.format import Entry
from lightning_ringstrategy.checkpoint.resume_copies import Mirror
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops.replay import ReplayedTraining
from lightning_ringstrategy.strategy.resume.exact import ExactResume
from lightning_ringstrategy.strategy.resume.marks import Mark
from lightning_ringstrategy.strategy.resume.rollback import Rollback


class Rescue:
    """`late_calls` name our methods that communicate between an optimizer's step and its hooks."""

    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        resume: ExactResume,
        replicas: Replicas,
        settings: TrainingSettings,
        replay: ReplayedTraining,
        late_calls: Iterable[tuple[object, str]],
    ) -> None:
        self._trainer = trainer
        self._resume = resume
        self._replicas = replicas
        self._replay = replay
        local = settings.aggregation.average_every is not None
        self._shares_buffers = settings.broadcast_buffers and not local
        # The other ranks' residuals, optimizers and buffers are not mirrored.
        self._mirrors_all = self._shares_buffers and settings.compression != "int8"
        self._shared_in: int | None = None  # the last batch after which that was done
        self._mirror = Mirror(replicas.exchange)
        self._rollback = Rollback(trainer, local=local)
        self._mark: Mark | None = None
        self._at: object = None  # names the mark to the mirror
        self._validations = 0
        self._applying = False  # an optimizer has begun a step that no mark covers yet
        resume.marks.watcher = self
        patches.wrap(trainer.precision_plugin, "_after_closure", self._before_applying)
        patches.wrap(replay, "share_buffers", self._after_applying)
        for owner, name in (*late_calls, (replay, "share_buffers")):
            patches.wrap(owner, name, self._put_off_fault)

    def marked(self, mark: Mark) -> None:
        if self._mark is None or mark.own is not self._mark.own:
            self._rollback.note()
        self._mark, self._applying = mark, False
        self._at = self._here()

    def validated(self) -> None:
        self._validations += 1
        self._tell_ahead(buffers=False)

    def passed(self) -> None:
        if (mark := self._mark) is None or self._replicas.exchange.size == 1:
            return
        self._mirror.share(mark.own, self._at, settled=True)
        is_fresh = mark.place.batches == self._trainer.fit_loop.total_batch_idx + 1
        if is_fresh and self._share_buffers():
            self._rollback.note_buffers()

    def can_go_back_exactly(self) -> bool:
        between_updates = not self._applying or self._rollback.copies_all
        return self._mirrors_all and self._mark is not None and between_updates

    def go_back(self) -> Entry | str:
        """Puts the Trainer at its last completed step. Returns its entry, or why it cannot."""
        if (mark := self._mark) is None:
            return "no step has been completed"
        if self._applying and not self._rollback.copies_all:
            return "the optimizer was in the middle of a step"
        self._rollback.run()
        mark.place.move(self._trainer)
        standing = self._resume.standing(mark)
        assert standing is not None
        # The failed step has changed the residuals, and the lost rank's are gone anyway.
        own = {key: value for key, value in standing.own.items() if key != "residuals"}
        parts = self._mirror.parts(own, self._at)
        return replace(standing, own=own).entry(parts)

    def _before_applying(self, after_closure: Callable[..., None], *args: Any) -> None:
        after_closure(*args)
        if not self._rollback.copies_all:
            self._tell_ahead(buffers=not self._replay.under_way)
        self._applying = True

    def _after_applying(self, share_buffers: Callable[[], None]) -> None:
        share_buffers()
        if self._rollback.copies_all:
            self._tell_ahead(buffers=True)
        elif self._applying:
            self._share_buffers()

    def _tell_ahead(self, *, buffers: bool) -> None:
        """A rank that is lost while the others reach the next mark has told them its part of it."""
        if self._replicas.exchange.size > 1:
            own = self._resume.loaders.position() or {}
            own["random"] = self._resume.generators.capture()
            self._mirror.share(own, self._here(), settled=False)
            if buffers:
                self._share_buffers()

    def _here(self) -> tuple[int, ...]:
        return self._resume.marks.epoch, self._trainer.fit_loop.total_batch_idx, self._validations

    def _share_buffers(self) -> bool:
        """A checkpoint holds rank 0's, and rank 0 may be lost next. Says if it has shared them."""
        batch = self._trainer.fit_loop.total_batch_idx
        if not self._shares_buffers or self._shared_in == batch:
            return False
        self._replicas.share_buffers()
        self._shared_in = batch
        return True

    def _put_off_fault(self, call: Callable[..., None], *args: Any) -> None:
        """Lets an applied step run its schedulers and hooks. The fault sticks, for `passed`."""
        try:
            call(*args)
        except RingError:
            # Under loss_only, the call may have left the parameters half averaged.
            if not self._applying or self._rollback.copies_all or current_fault() is None:
                raise
