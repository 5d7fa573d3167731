"""Takes the training data back to a checkpoint's position, on any number of ranks."""

import math
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.utils.data import DistributedSampler

from lightning_ringstrategy.checkpoint.format import (
    Entry,
    EpochOpening,
    LoaderShape,
    LoopPosition,
    RankState,
    Stage,
)
from lightning_ringstrategy.data.samplers import Remainder, source_of
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.resume import loader_parts, padded
from lightning_ringstrategy.strategy.loops.resume.loaders import Loaders
from lightning_ringstrategy.strategy.loops.resume.plan_resume import PlanResume


class DataResume:
    """`patches` are to last until the epoch ends."""

    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        exchange: Exchange,
        loaders: Loaders,
    ) -> None:
        self._patches = patches
        self._trainer = trainer
        self._exchange = exchange
        self._loaders = loaders
        self._generators = loaders.generators

    def enter(
        self, position: LoopPosition, own: RankState | None, entry: Entry, *, renumbered: bool
    ) -> LoopPosition:
        """`own` is None unless every rank has its part. Returns the position to go on from."""
        loaders = self._loaders.all
        shapes = [loader_parts.shape_of(loader) for loader in loaders]
        reference = next(each for each in entry["ranks"] if each)
        self._loaders.worker_seeds = (own or {}).get("workers", {})
        for loader, seed in zip(loaders, reference["opening"]["seeds"], strict=False):
            if (source := source_of(loader)) and seed is not None:
                source.seed = seed
            internals.set_sampler_epoch(loader, position.epoch)
        rests = padded.rests_of_epoch(self._loaders, position, entry)
        plans = PlanResume(self._loaders, entry.get("orders"), rests)
        own, reference = own and padded.upgrade(own, loaders), padded.upgrade(reference, loaders)
        fits = not rests and own is not None and own["opening"]["shapes"] == shapes
        fits &= position.epoch_ended or not (renumbered or self._loaders.dealer.balancer.is_auto)
        unchanged = all(self._exchange.gather(fits, "resumes its loaders"))
        part = own if own is not None and unchanged else reference
        for loader, seed in zip(loaders, part["opening"]["seeds"], strict=False):
            sampler = loader_parts.sampler_of(loader)
            if isinstance(sampler, DistributedSampler) and not source_of(loader):
                sampler.seed = sampler.seed if seed is None else seed
        if position.epoch_ended:
            if unchanged and not self._trainer.fit_loop._should_reload_train_dl:
                self._reopen_stateful(part)
            plans.stand_between_epochs()
            return position

        if not unchanged:
            position, part = self._start_anew(position, part, shapes, plans)
        opening = part["opening"]
        plans.enter(opening, position)
        lost = [
            loader
            for loader in loaders
            if not (loader_parts.is_indexed(loader) or loader_parts.is_stateful(loader))
        ]
        if unchanged and lost and position.batch and not position.last:
            _warn(
                position, "only a map-style DataLoader or a stateful loader can resume in mid-epoch"
            )
        length = None if opening["seen"] is None else self._deal(opening)
        in_order = self._loaders.reopen(part, skip=not position.last)
        if not all(self._exchange.gather(in_order, "reopens its loaders")):
            rank_zero_warn(
                f"The sampler has given epoch {position.epoch} another order than before the "
                f"checkpoint, so its first {position.batch} batches are not skipped. Samples will "
                "repeat, unless the sampler resumes by itself."
            )
        if position.last or length is not None:
            self._resize_epoch(position.batch if position.last or length is None else length)
        if not position.last and position.batch >= self._trainer.num_training_batches:
            return self._end_early(position)
        return position

    def _reopen_stateful(self, part: RankState) -> None:
        """Their states may carry over from one epoch into the next."""
        if any(map(loader_parts.is_stateful, self._loaders.all)):
            self._loaders.reopen(part, skip=False)

    def _start_anew(
        self, position: LoopPosition, part: RankState, shapes: list[LoaderShape], plans: PlanResume
    ) -> tuple[LoopPosition, RankState]:
        """Opens the epoch a second time, with what is left of it if that can be told."""
        old, now = part["opening"], self._generators.capture()
        countable = len(old["shapes"]) == len(shapes) and all(
            before["in_turn"]
            and after["in_turn"]
            and (before["size"], before.get("order")) == (after["size"], after.get("order"))
            for before, after in zip(old["shapes"], shapes, strict=True)
        )
        seen = None
        if countable and position.batch and not position.last:
            taken, before = position.batch - old["start"], old["seen"] or [0] * len(shapes)
            seen = [
                plans.position(index, shape, earlier, taken)
                if "order" in shape
                else earlier + taken * _global_batch(shape)
                for index, (earlier, shape) in enumerate(zip(before, old["shapes"], strict=True))
            ]
            # Lightning steps at multiples of the window, which may have changed with the ranks.
            gap = -position.batch % self._trainer.accumulate_grad_batches
            position = replace(position, batch=position.batch + gap)
        elif position.batch and not position.last:
            _warn(
                position,
                "the ranks or the loader have changed, and only a map-style DataLoader over the "
                "same data, which the ring or a DistributedSampler splits, can be dealt out again",
            )
        sizes = [_global_batch(each[0]) for each in (old["shapes"], shapes)]
        if not countable:
            plans.forget()
        elif sizes[0] != sizes[1]:
            rank_zero_info("A global batch had {} samples, and now has {}.".format(*sizes))
        fresh: EpochOpening = {"opened": now, "read": now, "first": True, "start": position.batch}
        opening = old | fresh | {"seen": seen, "shapes": shapes}
        states = [None] * len(shapes)
        return position, {
            "opening": opening,
            "taken": position.batch,
            "loaders": states,
            "random": now,
        }

    def _deal(self, opening: EpochOpening) -> int:
        """Gives each loader its share of what is left. Returns the epoch's length in batches."""
        combined: Any = self._trainer.fit_loop._combined_loader
        lengths = []
        for index, (loader, seen) in enumerate(
            zip(combined.flattened, opening["seen"] or (), strict=True)
        ):
            whole, limit = sized_len(loader) or math.inf, combined.limits[index]
            left = self._left(loader, seen)
            if limit < whole:
                counted = isinstance(self._trainer.limit_train_batches, int)
                left = min(left, max(0, limit - (opening["start"] if counted else whole - left)))
            lengths.append(left)
        return opening["start"] + int((min if combined._mode == "min_size" else max)(lengths))

    def _left(self, loader: Any, seen: int) -> int:
        if source := source_of(loader):
            assert source.plan is not None
            track = source.plan.tracks[source.number]
            orders = self._loaders.orders
            saved = orders and orders["loaders"][source.number]
            if saved and saved["cut"] and source.stated:
                return track.batching.steps(max(0, source.stated - seen))
            return track.first_steps
        sampler = loader_parts.sampler_of(loader)
        holder = loader if loader.batch_sampler is None else loader.batch_sampler
        # Past `__setattr__`, by which a DataLoader refuses a new sampler.
        self._patches.callback(vars(holder).update, sampler=sampler)
        vars(holder)["sampler"] = Remainder(sampler, seen)
        return len(loader)

    def _resize_epoch(self, length: int) -> None:
        trainer, fetcher = self._trainer, self._trainer.fit_loop._data_fetcher
        assert fetcher is not None
        if fetcher.length is None:
            return
        if length != trainer.num_training_batches:
            self._patches.set(trainer.fit_loop, "max_batches", length)
            if isinstance(share := trainer.val_check_interval, float):
                self._patches.set(trainer, "val_check_batch", max(1, int(length * share)))
        fetcher.length, fetcher.done = length, fetcher.fetched >= length

    def _end_early(self, position: LoopPosition) -> LoopPosition:
        """No whole batch is left, so the one before the checkpoint turns out to be the last."""
        self._resize_epoch(position.batch)
        self._trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", False)
        counted = position.stage == Stage.BATCH_OVER  # and will be again
        return replace(
            position,
            last=True,
            stage=int(Stage.STEPPED),
            logger_step=position.logger_step - counted,
        )


def _global_batch(shape: LoaderShape) -> int:
    return (shape["batch_size"] or 0) * (shape["ranks"] or 0)


def _warn(position: LoopPosition, reason: str) -> None:
    rank_zero_warn(
        f"The training data starts again from the beginning of epoch {position.epoch}, so the "
        f"samples of its first {position.batch} batches will repeat, and if it has a length, as "
        f"many at its end are left out: {reason}."
    )
