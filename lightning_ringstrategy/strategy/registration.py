"""Importing it registers the strategies with Lightning."""

from types import ModuleType

from lightning.pytorch.strategies import StrategyRegistry

from lightning_ringstrategy.checkpoint.emergency import EmergencyCheckpoint
from lightning_ringstrategy.strategy.loops.base_strategy import BaseStrategy
from lightning_ringstrategy.strategy.loops.launchers import follow_hydra
from lightning_ringstrategy.strategy.loops.selection import adapt_trainer
from lightning_ringstrategy.strategy.ring import RingStrategy

__all__ = ["EmergencyCheckpoint", "RingStrategy"]


def accept(other: ModuleType) -> None:
    """Lets the classes of this module's twin for `lightning` pass in `pytorch_lightning`."""
    other.EmergencyCheckpoint.__bases__ += (EmergencyCheckpoint,)
    BaseStrategy.register(other.RingStrategy)  # for LightningCLI
    other.RingStrategy.register(RingStrategy)  # for a user's `isinstance`
    other.RingStrategy.twin, RingStrategy.twin = RingStrategy, other.RingStrategy


RingStrategy.register_strategies(StrategyRegistry)
adapt_trainer(RingStrategy)
follow_hydra()
