"""Follows a `fit`, and keeps a note of the last point from which it could go on exactly.

Gradients that are half accumulated are in no checkpoint. So within a step, and within a window of
accumulation, that point is the end of the step before.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import lightning.pytorch as pl
from torch import Tensor

from lightning_ringstrategy.checkpoint.format import Part
from lightning_ringstrategy.checkpoint.randomness import Generators
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.resume.loaders import Loaders
from lightning_ringstrategy.strategy.resume.place import LoopPosition, Stage


@dataclass(frozen=True)
class Mark:
    place: LoopPosition
    own: Part
    buffers: dict[str, Tensor]  # copies, if a later batch may come before the next mark


class Watcher(Protocol):
    def marked(self, mark: Mark) -> None:
        """On this rank alone, perhaps while an exception unwinds."""

    def validated(self) -> None:
        """On every rank, before the hooks that end a validation."""

    def passed(self) -> None:
        """Every rank has just made the same mark, or failed to."""


class Marks:
    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        loaders: Loaders,
        generators: Generators,
    ) -> None:
        self._patches = patches
        self._trainer = trainer
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._loaders = loaders
        self._generators = generators
        self.watcher: Watcher | None = None
        self.latest: Mark | None = None
        self.epoch = 0
        self._batches_before: int | None = None  # while a batch is under way
        self._stepped = False  # an optimizer has, in this batch
        self._closed = False  # the last batch ended a step
        self._stage: Stage | None = None  # set where hooks may save, and a mark may be made
        self._validated = False
        self._extra_validation = False  # one that only a stop has brought about
        patches.wrap(loop, "advance", self._train_batch)
        patches.wrap(loop, "on_advance_end", self._end_batch)
        patches.wrap(loop.val_loop, "_on_evaluation_end", self._end_validation)
        patches.wrap(trainer.fit_loop, "on_advance_end", self._end_epoch)

    def start(self) -> None:
        """Once the optimizers exist."""
        self.latest = None
        for optimizer in self._trainer.optimizers:
            if hasattr(optimizer, "_optimizer_step_post_hooks"):
                self._patches.callback(optimizer.register_step_post_hook(self._on_step).remove)

    def enter_epoch(self, stage: Stage) -> None:
        """Once its loaders are open."""
        self.epoch = self._trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
        self._closed = True
        self._pass(stage)

    def adopt(self, place: LoopPosition, own: Part) -> None:
        """An earlier run's mark, for a point at which this run's loaders are not open."""
        self.latest = Mark(place, own, self._copy_buffers())

    def now(self) -> Mark | None:
        """For a checkpoint: the mark, brought up to this moment if training could go on from it."""
        if self._batches_before is not None:
            if self._step_is_whole():
                self._mark(Stage.STEPPED)
        elif self._stage is not None:
            self._mark(self._stage)
        return self.latest

    def _on_step(self, *_: object) -> None:
        self._stepped = True

    def _train_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._loaders.before_fetch()
        self._batches_before, self._stepped = self._loop.batch_progress.total.ready, False
        try:
            advance(fetcher)
        finally:
            self._closed, self._batches_before = self._step_is_whole(), None
            if self._closed:
                self._mark(Stage.STEPPED)
        if self.watcher:
            self.watcher.passed()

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
        hooked = (hasattr(o, "_optimizer_step_post_hooks") for o in self._trainer.optimizers)
        return not any(hooked) or all(parameter.grad is None for parameter in module.parameters())

    def _end_batch(self, on_advance_end: Callable[[Any], None], fetcher: Any) -> None:
        self._validated = self._extra_validation = False
        if self._trainer.should_stop:
            with Patches() as patches:
                patches.set(self._trainer, "should_stop", False)
                self._extra_validation = not self._loop._should_check_val_fx(fetcher)
        logger_step = self._loop._batches_that_stepped
        try:
            on_advance_end(fetcher)
        finally:
            self._stage = None
            # On one rank, Lightning raises for SIGTERM at the very end.
            if self._closed and self._loop._batches_that_stepped > logger_step:
                self._mark(Stage.BATCH_OVER, anew=self._validated)
        if self.watcher and self._validated:
            self.watcher.passed()

    def _end_validation(self, run_hooks: Callable[[], None]) -> None:
        if not self._trainer.sanity_checking:
            self._validated = True
            self._stage = Stage.VALIDATED if self._closed else None
            if self.watcher and self._closed:
                self.watcher.validated()
        run_hooks()

    def _end_epoch(self, on_advance_end: Callable[[], None]) -> None:
        # Lightning ends the epoch when it stops in the middle of one. A resume goes back into it.
        if self._loop.done and not self._loop._num_ready_batches_reached():
            return on_advance_end()
        self._stage, self._extra_validation = Stage.EPOCH_HOOKS_RUN, False
        try:
            on_advance_end()
        finally:
            self._stage = None
        self._pass(Stage.EPOCH_OVER)

    def _pass(self, stage: Stage) -> None:
        self._extra_validation = False
        self._mark(stage)
        if self.watcher:
            self.watcher.passed()

    def _mark(self, stage: Stage, *, anew: bool = True) -> None:
        place = LoopPosition.of(self._trainer, self.epoch, stage)
        if self.latest and (self._extra_validation or not anew):
            self.latest = replace(self.latest, place=place)
        elif position := self._loaders.position():
            own = position | {"random": self._generators.capture()}
            self.latest = Mark(place, own, self._copy_buffers())
        else:
            return
        if self.watcher:
            self.watcher.marked(self.latest)

    def _copy_buffers(self) -> dict[str, Tensor]:
        module = self._trainer.lightning_module
        if module.automatic_optimization and self._trainer.accumulate_grad_batches == 1:
            return {}
        return copy_buffers(module)


def copy_buffers(module: pl.LightningModule) -> dict[str, Tensor]:
    return {name: buffer.detach().clone() for name, buffer in module.named_buffers()}


def restore_buffers(module: pl.LightningModule, buffers: dict[str, Tensor]) -> None:
    for name, buffer in module.named_buffers():
        if name in buffers:
            buffer.data = buffers[name].to(buffer.device, copy=True)
