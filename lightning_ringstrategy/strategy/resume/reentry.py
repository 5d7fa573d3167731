"""Takes the training data back to a checkpoint's place, on as many ranks or on another number."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.utils.data import DistributedSampler

from lightning_ringstrategy.checkpoint.format import Part
from lightning_ringstrategy.checkpoint.randomness import Generators
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.resume import samplers
from lightning_ringstrategy.strategy.resume.loaders import Loaders, Opening
from lightning_ringstrategy.strategy.resume.place import LoopPosition, Stage


class Reentry:
    """`patches` are to last until the epoch ends."""

    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        exchange: Exchange,
        loaders: Loaders,
        generators: Generators,
    ) -> None:
        self._patches = patches
        self._trainer = trainer
        self._exchange = exchange
        self._loaders = loaders
        self._generators = generators

    def enter(self, place: LoopPosition, own: Part | None, reference: Part) -> LoopPosition:
        """`own` is None unless every rank has its part. Returns the place to go on from."""
        loaders = self._loaders.all
        shapes = [samplers.shape_of(loader) for loader in loaders]
        fits = own is not None and own["opening"]["shapes"] == shapes
        unchanged = all(self._exchange.gather(fits, "resumes its loaders"))
        part = own if own is not None and unchanged else reference
        for loader, seed in zip(loaders, part["opening"]["seeds"], strict=False):
            if isinstance(sampler := samplers.sampler_of(loader), DistributedSampler):
                sampler.seed = sampler.seed if seed is None else seed
            internals.set_sampler_epoch(loader, place.epoch)
        if place.epoch_ended:
            if unchanged and not self._trainer.fit_loop._should_reload_train_dl:
                self._reopen_stateful(part)
            return place

        if not unchanged:
            place, part = self._start_anew(place, part, shapes)
        opening = part["opening"]
        lost = [
            loader
            for loader in loaders
            if not (samplers.is_indexed(loader) or samplers.is_stateful(loader))
        ]
        if unchanged and lost and place.batch and not place.last:
            _warn(place, "only a map-style DataLoader or a stateful loader can resume in mid-epoch")
        length = None if opening["seen"] is None else self._deal(opening, place)
        in_order = self._loaders.reopen(part, skip=not place.last)
        if not all(self._exchange.gather(in_order, "reopens its loaders")):
            rank_zero_warn(
                f"The sampler has given epoch {place.epoch} another order than before the "
                f"checkpoint, so its first {place.batch} batches are not skipped. Samples will "
                "repeat, unless the sampler resumes by itself."
            )
        if place.last or length is not None:
            self._resize_epoch(place.batch if place.last or length is None else length)
        if not place.last and place.batch >= self._trainer.num_training_batches:
            return self._end_early(place)
        return place

    def _reopen_stateful(self, part: Part) -> None:
        """Their states may carry over from one epoch into the next."""
        if any(map(samplers.is_stateful, self._loaders.all)):
            self._loaders.reopen(part, skip=False)

    def _start_anew(
        self, place: LoopPosition, part: Part, shapes: list[samplers.Shape]
    ) -> tuple[LoopPosition, Part]:
        """Opens the epoch a second time, with what is left of it if that can be told."""
        old, now = part["opening"], self._generators.capture()
        countable = len(old["shapes"]) == len(shapes) and all(
            before["in_turn"] and after["in_turn"] and before["size"] == after["size"]
            for before, after in zip(old["shapes"], shapes, strict=True)
        )
        seen = None
        if countable and place.batch and not place.last:
            taken = part["taken"] - old["start"]
            seen = [
                earlier + taken * _global_batch(shape)
                for earlier, shape in zip(
                    old["seen"] or [0] * len(shapes), old["shapes"], strict=True
                )
            ]
            # Lightning steps at multiples of the window, which may have changed with the ranks.
            gap = -place.batch % self._trainer.accumulate_grad_batches
            place = replace(place, batch=place.batch + gap)
        elif place.batch and not place.last:
            _warn(
                place,
                "the ranks or the loader have changed, and only a map-style DataLoader with a "
                "DistributedSampler over the same data can be dealt out again",
            )
        if countable:
            sizes = (_global_batch(each[0]) for each in (old["shapes"], shapes))
            rank_zero_info("A global batch had {} samples, and now has {}.".format(*sizes))
        fresh = {"opened": now, "read": now, "first": True, "start": place.batch}
        opening = old | fresh | {"seen": seen, "shapes": shapes}
        states = [None] * len(shapes)
        return place, {"opening": opening, "taken": place.batch, "loaders": states, "random": now}

    def _deal(self, opening: Opening, place: LoopPosition) -> int:
        """Gives each loader its share of what is left. Returns the epoch's length in batches."""
        combined: Any = self._trainer.fit_loop._combined_loader
        lengths = []
        for index, (loader, seen) in enumerate(
            zip(combined.flattened, opening["seen"], strict=True)
        ):
            sampler, whole = samplers.sampler_of(loader), len(loader)
            drawn = opening.get(f"drawn {index}")
            with self._generators.at(drawn) if drawn else nullcontext():
                order = samplers.whole_order(sampler)
            holder = loader if loader.batch_sampler is None else loader.batch_sampler
            # Past `__setattr__`, by which a DataLoader refuses a new sampler.
            self._patches.callback(vars(holder).update, sampler=sampler)
            vars(holder)["sampler"] = samplers.Remainder(sampler, order, seen)
            left, limit = len(loader), combined.limits[index]
            if limit < whole:
                counted = isinstance(self._trainer.limit_train_batches, int)
                left = min(left, max(0, limit - (opening["start"] if counted else whole - left)))
            lengths.append(left)
        length: int = opening["start"] + (min if combined._mode == "min_size" else max)(lengths)
        return length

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

    def _end_early(self, place: LoopPosition) -> LoopPosition:
        """No whole batch is left, so the one before the checkpoint turns out to be the last."""
        self._resize_epoch(place.batch)
        self._trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", False)
        counted = place.stage == Stage.BATCH_OVER  # and will be again
        return replace(
            place, last=True, stage=int(Stage.STEPPED), logger_step=place.logger_step - counted
        )


def _global_batch(shape: samplers.Shape) -> int:
    return int(shape["batch_size"] * shape["ranks"])


def _warn(place: LoopPosition, reason: str) -> None:
    rank_zero_warn(
        f"The training data starts again from the beginning of epoch {place.epoch}, so the samples "
        f"of its first {place.batch} batches will repeat, and if it has a length, as many at its "
        f"end are left out: {reason}."
    )
