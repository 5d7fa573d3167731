"""Takes a module back to the end of its last step, after a fault in the next."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import lightning.pytorch as pl
from torch.optim import LBFGS

from lightning_ringstrategy.strategy.resume.marks import copy_buffers, restore_buffers


class Rollback:
    """Usually a step communicates first and changes parameters after, and only buffers need a copy.

    Where the two interleave, everything that the optimizers change is copied at every step.
    """

    def __init__(self, trainer: pl.Trainer, *, local: bool) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._local = local
        self._undo: Callable[[], None] = lambda: None
        self.note_buffers()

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
        restore_buffers(self._module, self._buffers)
        self._undo()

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
