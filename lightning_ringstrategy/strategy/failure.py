"""Tells the other ranks of an exception that ends this rank's run."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.errors import RingError, summary
from lightning_ringstrategy.patches import Patches

# A length that no other call is likely to have, so that the roll call matches only itself.
_ROLL_CALL_BYTES = 233


class FailureReport:
    """An exception that every rank raises leaves the ring whole, so that a script can go on."""

    def __init__(self, patches: Patches, trainer: pl.Trainer) -> None:
        self._patches = patches
        self._strategy = trainer.strategy
        self._in_step: bool | None = True  # None: only a roll call can tell
        self.made = False
        self.agreed = False  # the ranks stopped together, for a signal

    def make(self, error: BaseException) -> None:
        self.made = True
        if not isinstance(group := dist.group.WORLD, RingGroup):
            return
        group.world.announce_failure(summary(error))
        self._in_step = None
        # A hook that saves a checkpoint now would raise the fault again, and hide the cause.
        self._patches.wrap(self._strategy, "barrier", self._barrier)
        self._patches.wrap(self._strategy, "broadcast", self._broadcast)

    def in_step(self) -> bool:
        """Whether no rank is known to have raised, or all have. Ask only ahead of a collective."""
        if self._in_step is None:
            try:
                dist.all_reduce(torch.zeros(_ROLL_CALL_BYTES, dtype=torch.int8))
                self._in_step = True
            except RingError:
                self._in_step = False
        return self._in_step

    def surely_in_step(self) -> bool:
        """A foreign backend cannot tell if the others have raised too. Signals are agreed on."""
        if isinstance(dist.group.WORLD, RingGroup):
            return self.in_step()
        return not self.made or self.agreed

    def _barrier(self, barrier: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.in_step():
            barrier(*args, **kwargs)

    def _broadcast(self, broadcast: Callable[..., Any], obj: Any, src: int = 0) -> Any:
        return broadcast(obj, src) if self.in_step() else obj
