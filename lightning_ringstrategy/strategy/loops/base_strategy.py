"""The parts of a strategy that override or use DDPStrategy's private names."""

import lightning.pytorch as pl
from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from lightning_ringstrategy.checkpoint.files import default_io
from lightning_ringstrategy.launch.devices import own_first
from lightning_ringstrategy.strategy.loops.launchers import choose_launcher


class BaseStrategy(DDPStrategy):
    @property
    def checkpoint_io(self) -> CheckpointIO:
        self._checkpoint_io = default_io(self._checkpoint_io)
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def setup_environment(self) -> None:
        assert self.parallel_devices is not None
        assert self.cluster_environment is not None
        self.parallel_devices = own_first(self.parallel_devices, self.cluster_environment)
        super().setup_environment()

    def _configure_launcher(self) -> None:
        self._launcher = choose_launcher(self)

    def _attached_trainer(self) -> pl.Trainer | None:
        """The parent of spawned ranks has a module with none."""
        return getattr(self.lightning_module, "_trainer", None)
