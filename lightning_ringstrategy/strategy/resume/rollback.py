"""Takes a module back to the end of its last step, after a fault in the next."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import WeightAveraging
from torch.optim import LBFGS

from lightning_ringstrategy.strategy import internals
from lightning_ringstrategy.strategy.resume.marks import copy_buffers, restore_buffers


class Rollback:
    """Usually a step communicates first and changes parameters after, and only buffers need a copy.

    Where the two interleave, everything that the optimizers change is copied at every step.
    """

    def __init__(self, patches: internals.Patches, trainer: pl.Trainer, *, local: bool) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._local = local
        self._undo: Callable[[], None] = lambda: None
        self._swapped: dict[WeightAveraging, bool] = {}
        self.note_buffers()
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging):
                patches.wrap(callback, "_swap_models", self._swap)

    @property
    def copies_all(self) -> bool:
        searches = any(isinstance(optimizer, LBFGS) for optimizer in self._trainer.optimizers)
        return self._local or searches or not self._module.automatic_optimization

    def note(self) -> None:
        self.note_buffers()
        if self.copies_all:
            self._undo = lambda: None  # frees the old copy first
            self._undo = self._copy_all()

    def note_buffers(self) -> None:
        self._buffers = copy_buffers(self._module)

    def run(self) -> None:
        for callback in [callback for callback, swapped in self._swapped.items() if swapped]:
            callback._swap_models(self._module)
        restore_buffers(self._module, self._buffers)
        self._undo()

    def _swap(self, swap: Callable[[pl.LightningModule], None], module: pl.LightningModule) -> None:
        """During validation, the module holds the averaged weights."""
        swap(module)
        callback = swap.__self__  # type: ignore[attr-defined]
        self._swapped[callback] = not self._swapped.get(callback)

    def _copy_all(self) -> Callable[[], None]:
        optimizers = self._trainer.optimizers
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        values = {p: p.detach().clone() for group in groups for p in group["params"]}
        settings = [deepcopy({k: v for k, v in group.items() if k != "params"}) for group in groups]
        states = [{p: deepcopy(state) for p, state in each.state.items()} for each in optimizers]
        schedulers: list[Any] = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        others = [
            (x, deepcopy(x.state_dict())) for x in (*schedulers, self._trainer.precision_plugin)
        ]

        def undo() -> None:
            for parameter, value in values.items():
                parameter.data.copy_(value)
            for group, setting in zip(groups, settings, strict=True):
                group.update(setting)
            for optimizer, state in zip(optimizers, states, strict=True):
                optimizer.state.clear()
                optimizer.state.update(state)
            for owner, saved in others:
                owner.load_state_dict(saved)

        return undo
