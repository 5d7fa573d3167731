"""Takes a module back to the end of its last step, after a fault in the next."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import lightning.pytorch as pl
from torch import Tensor
from torch.optim import LBFGS


class Rollback:
    """Usually a step communicates first and changes parameters after, so it needs no copy.

    Where the two interleave, everything that the optimizers change is copied at every step.
    """

    def __init__(self, trainer: pl.Trainer, *, steps_communicate: bool) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._steps_communicate = steps_communicate
        self.run: Callable[[], None] = lambda: None

    @property
    def copies_all(self) -> bool:
        searches = any(isinstance(optimizer, LBFGS) for optimizer in self._trainer.optimizers)
        return self._steps_communicate or searches or not self._module.automatic_optimization

    def note(self) -> None:
        if self.copies_all:
            self.forget()  # frees the old copy first
            self.run = copy_trained(self._trainer)

    def forget(self) -> None:
        self.run = lambda: None


def copy_trained(trainer: pl.Trainer) -> Callable[[], None]:
    """All that the optimizers change. Call the result to put it back."""
    optimizers = list(trainer.optimizers)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    values = {p: p.detach().clone() for group in groups for p in group["params"]}
    settings = [deepcopy({k: v for k, v in group.items() if k != "params"}) for group in groups]
    states = [{p: deepcopy(state) for p, state in each.state.items()} for each in optimizers]
    others = [(x, deepcopy(x.state_dict())) for x in _steered(trainer)]

    def undo() -> None:
        for parameter, value in values.items():
            parameter.data.copy_(value)
        for group, setting in zip(groups, settings, strict=True):
            group.update(setting)
        for optimizer, state, now in zip(optimizers, states, trainer.optimizers, strict=False):
            optimizer.state.clear()
            optimizer.state.update(state)
            if now is not optimizer and type(now) is type(optimizer):  # a hook has made it anew
                now.load_state_dict(optimizer.state_dict())
        for (owner, saved), now in zip(others, _steered(trainer), strict=False):
            if type(now) is type(owner):
                now.load_state_dict(saved)

    return undo


def _steered(trainer: pl.Trainer) -> list[Any]:
    return [trainer.precision_plugin, *(each.scheduler for each in trainer.lr_scheduler_configs)]


def copy_weights(trainer: pl.Trainer) -> Callable[[], None]:
    """The module's state. The result puts it back by name, so into layers made since too."""
    module = trainer.lightning_module
    saved = {
        name: value.to("cpu", copy=True) if isinstance(value, Tensor) else deepcopy(value)
        for name, value in module.state_dict().items()
    }
    buffers = copy_buffers(module)  # some are in no `state_dict`

    def undo() -> None:
        restore_buffers(module, buffers)
        module.load_state_dict(saved, strict=False)

    return undo


def copy_buffers(module: pl.LightningModule) -> dict[str, Tensor]:
    return {name: buffer.detach().clone() for name, buffer in module.named_buffers()}


def restore_buffers(module: pl.LightningModule, buffers: dict[str, Tensor]) -> None:
    for name, buffer in module.named_buffers():
        if name in buffers:
            buffer.data = buffers[name].to(buffer.device, copy=True)
