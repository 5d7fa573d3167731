"""Continues a fit from the very point that its checkpoint was made at.

Lightning guesses that point from its counters, and skips or repeats what lies around it. With our
entry at hand, its loops are told that nothing was resumed, and are entered in the middle.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import move_data_to_device, rank_zero_info, rank_zero_warn

from lightning_ringstrategy.checkpoint.format import Entry, LoopPosition, RankState, Stage, entry_of
from lightning_ringstrategy.checkpoint.rollback import restore_buffers
from lightning_ringstrategy.checkpoint.saving import FitState
from lightning_ringstrategy.checkpoint.unshared import load_unshared, restore_dtypes, unshared
from lightning_ringstrategy.parallel.mismatch import name_ranks
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops.resume.data_resume import DataResume
from lightning_ringstrategy.strategy.loops.resume.loader_parts import shape_of
from lightning_ringstrategy.strategy.loops.resume.points import ResumePoint, move_to

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Fit, Run


class FitResume:
    def __init__(self, run: "Run", fit: "Fit") -> None:
        self._run, self._fit, self._trainer = run, fit, run.trainer
        self._exchange = run.exchange
        self._loaders, self._generators = run.loaders, run.loaders.generators
        self._for_epoch = run.patches.enter_context(Patches())
        self.inherited: Entry | None = None  # the loaded one, until this run has a point
        self._pending: _Resumed | None = None
        self._entering: LoopPosition | None = None
        self._running = False
        self.goes_on = False  # under `min_ranks`, from a run that was cut short

    def state(self, point: ResumePoint | None = None) -> FitState | None:
        """None before training starts, and between an optimizer's step and the batch's end."""
        point, trainer, step = point or self._fit.points.now(), self._trainer, self._fit.step
        if point is None or point.position.step != trainer.global_step:
            return None
        buffers, settings = dict(trainer.lightning_module.named_buffers()), self._run.settings
        # Rank 0 lends its buffers to the copies that other hosts keep of a sharded run's files.
        lends_buffers = settings.shard_optimizer and self._exchange.rank == 0
        if point.buffers and point.position.batches != trainer.fit_loop.total_batch_idx + 1:
            buffers = point.buffers
        elif settings.broadcast_buffers and not lends_buffers:
            shared = self._fit.replicas.buffers()  # rank 0's are in the checkpoint already
            buffers = {name: buffer for name, buffer in buffers.items() if name not in shared}
        extras = RankState(
            buffers=buffers,
            residuals=step.gradients.compressor.state_dict(),
            unshared=unshared(trainer, buffers),
            metrics=point.own["metrics"],
            logged=self._run.sums.state_dict(point.own["logged"]["running"]),
        )
        if step.local and (residuals := step.local.averager.residuals):
            extras["local_residuals"] = {key: x.clone() for key, x in residuals.items()}
        if step.local and (scaler := trainer.precision_plugin.state_dict()):
            extras["precision"] = scaler
        extras = move_data_to_device(extras, torch.device("cpu"))
        hooks = self._fit.epoch_hooks.state_dict(point.own["hooks"], point.position)
        return FitState(
            position=point.position,
            plans=step.gradients.reducer.state_dict(),
            step=step.state_dict(),
            orders=self._loaders.saved_orders(point.position),
            own=point.own | extras | {"hooks": hooks},
            own_optimizers=step.local is not None and self._exchange.rank > 0,
        )

    def load(self, checkpoint: dict[str, Any], path: object) -> None:
        """Once Lightning has restored what it knows."""
        entry, step = entry_of(checkpoint, path), self._trainer.global_step
        restore_dtypes(self._trainer.optimizers, checkpoint.get("optimizer_states", ()))
        # Not if the user has reset the counters in it, or a tuner is undoing its trial.
        if entry and "loops" in checkpoint and not self._running and entry["place"]["step"] == step:
            self._pending = _Resumed(entry, self._exchange.rank, self._exchange.size)
            self.inherited = entry
            self.goes_on = bool(self._run.recovery and self._run.recovery.has_checkpoint)
        own = [f"step {step}", repr(self._pending and self._pending.position)]
        self._exchange.compare(own, "the checkpoint", "Every rank must load the same one.")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the fit loop."""
        self._fit.points.start()
        if resumed := self._pending:
            self._restore(resumed)
        with Patches() as patches:
            patches.set(self, "_running", True)
            yield

    def start_epoch(self) -> bool:
        """False if the epoch is entered in the middle, in which case its start hooks have run."""
        self._for_epoch.close()
        self._for_epoch.callback(self._run.sums.end_epoch)
        resumed, self._pending = self._pending, None
        if resumed is None:
            return True
        trainer, loop = self._trainer, self._trainer.fit_loop
        loop._last_train_dl_reload_epoch = resumed.reference["opening"]["made_in"]
        self._restore_generators(resumed)
        hooks, midway = self._fit.epoch_hooks, not resumed.position.epoch_ended
        hooks.load(resumed.entry["ranks"], resumed.by_number)
        # A new loader's workers start before the hooks, and so see nothing that those set.
        has_workers = any(getattr(loader, "num_workers", 0) for loader in self._loaders.all)
        hooks_last = has_workers and resumed.reference["opening"]["first"]
        if midway and not hooks_last:
            hooks.start_again()
        with self._generators.at(self._generators.capture()):
            data = DataResume(self._for_epoch, trainer, self._exchange, self._loaders)
            position = data.enter(
                resumed.position, resumed.own, resumed.entry, renumbered=self.goes_on
            )
            self._loaders.start_workers(resumed.own or resumed.reference)
        if midway and hooks_last:
            hooks.start_again()
        move_to(position, trainer)
        self._run.sums.load(resumed.entry["ranks"], position)
        if position.stage == Stage.EPOCH_HOOKS_RUN:
            with _in_epoch(trainer, position.epoch):
                loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        if position.epoch_ended:
            hooks.stand_between_epochs()
            self._stand_between_epochs(resumed)
            return True
        if position.last:
            self._run.hooks.excuse_empty_epoch(self._for_epoch)
        self._entering = position
        return False

    @property
    def owes_end_of_epoch(self) -> bool:
        """The last step may be done, with its validation and the epoch's hooks still to come."""
        return self.goes_on and self._pending is not None and not self._pending.position.epoch_ended

    @property
    def enters_epoch_midway(self) -> bool:
        return self._entering is not None

    def open_epoch(self, fetcher: Any, open_loaders: Callable[[], None]) -> None:
        position, self._entering = self._entering, None
        loop = self._trainer.fit_loop.epoch_loop
        if position is None:
            open_loaders()
        else:
            fetcher._start_profiler = loop._on_before_fetch
            fetcher._stop_profiler = loop._on_after_fetch
        self._fit.points.enter_epoch(Stage(position.stage) if position else Stage.BATCH_OVER)
        if self._fit.points.latest:
            self.inherited = None
        if position and position.stage < Stage.BATCH_OVER:
            loop._skip_next_val = position.stage == Stage.VALIDATED
            loop.on_advance_end(fetcher)

    def _restore(self, resumed: "_Resumed") -> None:
        trainer, loop, own = self._trainer, self._trainer.fit_loop, resumed.own
        for each in loop, loop.epoch_loop, loop.epoch_loop.val_loop:
            each.on_iteration_done()  # which ends Lightning's own restart
        loop._combined_loader_states_to_load = []
        move_to(resumed.position, trainer)
        step = self._fit.step
        step.gradients.reducer.load_state_dict(resumed.entry["plans"])
        if "step" in resumed.entry:
            step.load_state_dict(resumed.entry["step"])
        if own and "residuals" in own:
            step.gradients.compressor.load_state_dict(own["residuals"])
        restore_buffers(trainer.lightning_module, (own or resumed.reference).get("buffers", {}))
        if own and self._run.settings.broadcast_buffers:
            shared, first = self._fit.replicas.buffers(), resumed.reference.get("buffers", {})
            restore_buffers(trainer.lightning_module, {k: first[k] for k in first.keys() & shared})
        if own and step.local:
            if "precision" in own:
                trainer.precision_plugin.load_state_dict(own["precision"])
            saved = own.get("local_residuals", {})
            step.local.averager.residuals = {key: x.clone() for key, x in saved.items()}
            states = own.get("optimizers", ())
            for optimizer, state in zip(trainer.optimizers, states, strict=False):
                optimizer.load_state_dict(state)
            restore_dtypes(trainer.optimizers, states)
        load_unshared(trainer, (resumed.by_number or RankState()).get("unshared", {}))
        # Again after the hooks, but the fit may have nothing left to do.
        self._run.sums.metrics.load(resumed.entry["ranks"], trainer.global_rank, trainer.world_size)
        if self.goes_on and resumed.position.epoch_ended:
            self._run.sums.load(resumed.entry["ranks"], resumed.position)
        opening = (own or resumed.reference)["opening"]
        with (
            self._generators.at(opening["made"]),
            _in_epoch(trainer, opening["made_in"]) as patches,
        ):
            # A batch read ahead now would be dropped, and a stream may not give it twice.
            patches.set(self._loaders, "reads_first_batch", False)
            loop.setup_data()
        if self._run.recovery and self._loaders.combined is not None:
            shapes = opening["shapes"], map(shape_of, self._loaders.all)
            self._run.recovery.check_batch_sizes(*([x["batch_size"] for x in y] for y in shapes))
        loop._last_train_dl_reload_epoch = trainer.current_epoch  # not again before the epoch
        resumed.announce()

    def _stand_between_epochs(self, resumed: "_Resumed") -> None:
        over = replace(resumed.position, stage=int(Stage.EPOCH_OVER))
        if resumed.own:
            return self._fit.points.adopt(over, resumed.own)
        # The former ranks' own optimizers have missed the schedulers' step.
        ranks = [each and each | {"optimizers": []} for each in resumed.entry["ranks"]]
        self.inherited = resumed.entry | {"place": asdict(over), "ranks": ranks}

    def _restore_generators(self, resumed: "_Resumed") -> None:
        ranks, rank = resumed.entry["ranks"], self._exchange.rank
        if own := resumed.by_number:
            self._generators.restore(own["random"])
        else:
            self._generators.branch([each["random"] for each in ranks if each], rank)


def _in_epoch(trainer: pl.Trainer, epoch: int) -> Patches:
    patches = Patches()
    for counter in "processed", "completed":
        patches.set(trainer.fit_loop.epoch_progress.current, counter, epoch)
    return patches


class _Resumed:
    """An entry, as one rank of the new run reads it."""

    def __init__(self, entry: Entry, rank: int, size: int) -> None:
        self.entry = entry
        self.position = LoopPosition(**entry["place"])
        self._size = size
        ranks = entry["ranks"]
        self.reference = next(each for each in ranks if each)
        self.own = ranks[rank] if len(ranks) == size and all(ranks) else None
        self.by_number = ranks[rank] if rank < len(ranks) else None  # on any number of ranks

    def announce(self) -> None:
        ranks = self.entry["ranks"]
        if len(ranks) != self._size:
            rank_zero_info(f"The number of ranks was {len(ranks)}, and is now {self._size}.")
        elif missing := [rank for rank, each in enumerate(ranks) if not each]:
            rank_zero_warn(
                f"The checkpoint lacks the random state of {name_ranks(missing)}, so this run may "
                "not draw what one that never stopped would. Metrics, epoch values and unshared "
                "parameters lack those ranks' parts too."
            )
        if inexact := sorted({name for x in ranks if x for name in x.get("inexact", ())}):
            rank_zero_warn(
                f"The checkpoint was saved after a rank was lost. Of {', '.join(inexact)}, the "
                "other ranks' parts were too large to copy, or lack the last batch."
            )
