"""The parts of a strategy that override or use DDPStrategy's private names."""

import lightning.pytorch as pl
from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from lightning_ringstrategy.checkpoint.files import default_io
from lightning_ringstrategy.strategy.loops.launchers import choose_launcher


class BaseStrategy(DDPStrategy):
    @property
    def checkpoint_io(self) -> CheckpointIO:
        self._checkpoint_io = default_io(self._checkpoint_io)
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def _configure_launcher(self) -> None:
        self._launcher = choose_launcher(self)

    def _attached_trainer(self) -> pl.Trainer | None:
        """The parent of spawned ranks has a module with none."""
        return getattr(self.lightning_module, "_trainer", None)
