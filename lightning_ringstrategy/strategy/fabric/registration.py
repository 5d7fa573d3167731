"""Importing it registers the strategies with Fabric."""

from types import ModuleType

from lightning.fabric.strategies import STRATEGY_REGISTRY, Strategy

from lightning_ringstrategy.strategy.fabric.strategy import FabricRingStrategy

__all__ = ["FabricRingStrategy"]


def accept(other: ModuleType) -> None:
    """Lets the class of this module's twin, for the other package, pass in this one's Fabric."""
    Strategy.register(other.FabricRingStrategy)
    other.FabricRingStrategy.twin = FabricRingStrategy


FabricRingStrategy.register_strategies(STRATEGY_REGISTRY)
