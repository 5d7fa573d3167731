"""Continues a `fit` from the very point that its checkpoint was made at.

Lightning guesses that point from its counters, and skips or repeats what lies around it. With our
entry at hand, its loops are told that nothing was resumed, and are entered in the middle.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.utilities import move_data_to_device, rank_zero_info, rank_zero_warn

from lightning_ringstrategy.checkpoint.format import Entry, Part, entry_of
from lightning_ringstrategy.checkpoint.saving import Standing
from lightning_ringstrategy.parallel.mismatch import name_ranks
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.parallel.synchronizer import Synchronizer
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.resume import logged
from lightning_ringstrategy.strategy.resume.loaders import Loaders
from lightning_ringstrategy.strategy.resume.marks import Mark, Marks, restore_buffers
from lightning_ringstrategy.strategy.resume.order import excuse_empty_epoch, save_after_module
from lightning_ringstrategy.strategy.resume.place import LoopPosition, Stage
from lightning_ringstrategy.strategy.resume.reentry import Reentry


class ExactResume:
    """One `fit`. `patches` ends it."""

    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        replicas: Replicas,
        synchronizer: Synchronizer,
        settings: TrainingSettings,
        loaders: Loaders,
    ) -> None:
        self._trainer = trainer
        self._replicas = replicas
        self._exchange = replicas.exchange
        self._synchronizer = synchronizer
        self._settings = settings
        # To the copies that other hosts keep of a sharded run's checkpoints.
        self._lends_buffers = settings.shard_optimizer and self._exchange.rank == 0
        self._for_epoch = patches.enter_context(Patches())
        self.loaders, self.generators = loaders, loaders.generators
        self.marks = Marks(patches, trainer, self.loaders, self.generators)
        self.inherited: Entry | None = None  # the loaded one, until this run has a mark
        self._waiting_sums: dict[str, Any] = {}
        self._pending: _Resumed | None = None
        self._entering: LoopPosition | None = None
        self._running = False
        save_after_module(patches, trainer)
        loop = trainer.fit_loop
        patches.wrap(trainer._checkpoint_connector, "restore_training_state", self._load)
        patches.wrap(loop, "run", self._run)
        patches.wrap(loop, "on_advance_start", self._start_epoch)
        patches.wrap(loop.epoch_loop, "reset", self._reset_counters)
        patches.wrap(loop.epoch_loop, "on_run_start", self._open_epoch)

    def standing(self, mark: Mark | None = None) -> Standing | None:
        """None before training starts, and between an optimizer's step and the batch's end."""
        mark, trainer = mark or self.marks.now(), self._trainer
        if mark is None or mark.place.step != trainer.global_step:
            return None
        buffers = dict(trainer.lightning_module.named_buffers())
        if mark.buffers and mark.place.batches != trainer.fit_loop.total_batch_idx + 1:
            buffers = mark.buffers
        elif self._settings.broadcast_buffers and not self._lends_buffers:
            # Rank 0's are in the checkpoint already.
            shared = self._replicas.buffers()
            buffers = {name: buffer for name, buffer in buffers.items() if name not in shared}
        extras: Part = {"buffers": buffers, "residuals": self._synchronizer.residuals()}
        extras = move_data_to_device(extras, torch.device("cpu"))
        own = mark.own | extras | {"logged": logged.capture(trainer, self._waiting_sums)}
        apart = self._synchronizer.local and self._exchange.rank > 0
        return Standing(mark.place, self._synchronizer.plans(), own, own_optimizers=apart)

    def _load(self, restore: Callable[[], None]) -> None:
        restore()
        connector = self._trainer._checkpoint_connector
        checkpoint = connector._loaded_checkpoint
        entry = entry_of(checkpoint, connector._ckpt_path)
        # Not if the user has reset the counters in it, or a tuner is undoing its trial.
        applies = "loops" in checkpoint and not self._running
        if entry and applies and entry["place"]["step"] == self._trainer.global_step:
            self._pending = _Resumed(entry, self._exchange.rank, self._exchange.size)
            self.inherited = entry
        own = [f"step {self._trainer.global_step}", repr(self._pending and self._pending.place)]
        self._exchange.compare(own, "the checkpoint", "Every rank must load the same one.")

    def _run(self, run: Callable[[], None]) -> None:
        self.marks.start()
        if resumed := self._pending:
            self._restore(resumed)
        with Patches() as patches:
            patches.set(self, "_running", True)
            run()

    def _restore(self, resumed: "_Resumed") -> None:
        trainer, loop, own = self._trainer, self._trainer.fit_loop, resumed.own
        for each in loop, loop.epoch_loop, loop.epoch_loop.val_loop:
            each.on_iteration_done()  # which ends Lightning's own restart
        loop._combined_loader_states_to_load = []
        resumed.place.move(trainer)
        self._synchronizer.restore(resumed.entry["plans"], own.get("residuals") if own else None)
        restore_buffers(trainer.lightning_module, (own or resumed.reference).get("buffers", {}))
        if own and self._settings.broadcast_buffers:
            shared, first = self._replicas.buffers(), resumed.reference.get("buffers", {})
            restore_buffers(trainer.lightning_module, {k: first[k] for k in first.keys() & shared})
        if own and self._synchronizer.local:
            for optimizer, state in zip(
                trainer.optimizers, own.get("optimizers", ()), strict=False
            ):
                optimizer.load_state_dict(state)
        opening = (own or resumed.reference)["opening"]
        with self.generators.at(opening["made"]), _in_epoch(trainer, opening["made_in"]) as patches:
            # A batch read ahead now would be dropped, and a stream may not give it twice.
            patches.set(internals.PrefetchFetcher, "__iter__", internals.Fetcher.__iter__)
            loop.setup_data()
        loop._last_train_dl_reload_epoch = trainer.current_epoch  # not again before the epoch
        resumed.announce()

    def _start_epoch(self, on_advance_start: Callable[[], None]) -> None:
        self._for_epoch.close()
        resumed, self._pending = self._pending, None
        if resumed is None:
            return on_advance_start()
        trainer, loop = self._trainer, self._trainer.fit_loop
        loop._last_train_dl_reload_epoch = resumed.reference["opening"]["made_in"]
        self._restore_generators(resumed)
        now = self.generators.capture()
        reentry = Reentry(self._for_epoch, trainer, self._exchange, self.loaders, self.generators)
        place = reentry.enter(resumed.place, resumed.own, resumed.reference)
        self.loaders.start_workers(resumed.own or resumed.reference)
        self.generators.restore(now)
        place.move(trainer)
        self._waiting_sums = logged.restore(self._for_epoch, trainer, resumed.logged, place)
        if place.stage == Stage.EPOCH_HOOKS_RUN:
            with _in_epoch(trainer, place.epoch):
                loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        if place.epoch_ended:
            self._stand_between_epochs(resumed)
            return on_advance_start()
        # As in Lightning, the epoch's start hooks do not run twice. These two keep no state.
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, ProgressBar | GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        if place.last:
            excuse_empty_epoch(self._for_epoch, trainer)
        self._entering = place

    def _stand_between_epochs(self, resumed: "_Resumed") -> None:
        over = replace(resumed.place, stage=int(Stage.EPOCH_OVER))
        if resumed.own:
            return self.marks.adopt(over, resumed.own)
        # The former ranks' own optimizers have missed the schedulers' step.
        parts = [part and part | {"optimizers": []} for part in resumed.entry["ranks"]]
        self.inherited = resumed.entry | {"place": asdict(over), "ranks": parts}

    def _restore_generators(self, resumed: "_Resumed") -> None:
        parts, rank = resumed.entry["ranks"], self._exchange.rank
        if rank < len(parts) and parts[rank]:
            self.generators.restore(parts[rank]["random"])
        else:
            self.generators.branch([part["random"] for part in parts if part], rank)

    def _reset_counters(self, reset: Callable[[], None]) -> None:
        if self._entering is None:
            reset()

    def _open_epoch(self, on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        place, self._entering = self._entering, None
        if place is None:
            on_run_start(fetcher)
            return self._enter_epoch(Stage.BATCH_OVER)
        loop = self._trainer.fit_loop.epoch_loop
        fetcher._start_profiler, fetcher._stop_profiler = (
            loop._on_before_fetch,
            loop._on_after_fetch,
        )
        self._enter_epoch(Stage(place.stage))
        if place.stage < Stage.BATCH_OVER:
            loop._skip_next_val = place.stage == Stage.VALIDATED
            loop.on_advance_end(fetcher)

    def _enter_epoch(self, stage: Stage) -> None:
        self.marks.enter_epoch(stage)
        if self.marks.latest:
            self.inherited = None


def _in_epoch(trainer: pl.Trainer, epoch: int) -> Patches:
    patches = Patches()
    for counter in "processed", "completed":
        patches.set(trainer.fit_loop.epoch_progress.current, counter, epoch)
    return patches


class _Resumed:
    """An entry, as one rank of the new run reads it."""

    def __init__(self, entry: Entry, rank: int, size: int) -> None:
        self.entry = entry
        self.place = LoopPosition(**entry["place"])
        self._size = size
        parts: list[Part | None] = entry["ranks"]
        self.reference = next(part for part in parts if part)
        self.own = parts[rank] if len(parts) == size and all(parts) else None
        self.logged = next(x["logged"] for x in (self.own, *parts) if x and "logged" in x)

    def announce(self) -> None:
        parts = self.entry["ranks"]
        if len(parts) != self._size:
            rank_zero_info(f"The number of ranks was {len(parts)}, and is now {self._size}.")
        elif missing := [rank for rank, part in enumerate(parts) if not part]:
            rank_zero_warn(
                f"The checkpoint lacks the random state of {name_ranks(missing)}, so this run may "
                "not draw what one that never stopped would."
            )
