"""What the Trainer decides before it asks its strategy anything.

These two changes are made for good at import. Neither alters what another strategy's Trainer does.
"""

from typing import Any

from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import StrategyRegistry

from lightning_ringstrategy.checkpoint.locations import NUMBERED_ITSELF
from lightning_ringstrategy.launch.environment import choose_environment
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals


class AcceleratorConnector(internals.AcceleratorConnector):
    def _check_config_and_set_final_flags(self, *args: Any, **kwargs: Any) -> None:
        """Lightning refuses every parallel strategy on MPS, which its backends cannot carry."""
        with Patches() as patches:
            if MPSAccelerator.is_available():
                patches.set(MPSAccelerator, "is_available", staticmethod(lambda: False))
            super()._check_config_and_set_final_flags(*args, **kwargs)

    def _choose_and_init_cluster_environment(self) -> Any:
        """Lightning's own refuse hosts of different sizes, and see mpirun only through mpi4py."""
        if self._cluster_environment_flag is None:
            return choose_environment(self._num_nodes_flag)
        return super()._choose_and_init_cluster_environment()


class _Version:
    """Notes that a logger was given none. It has no `__get__`, so reads find the logger's own."""

    def __set__(self, logger: Logger, version: object) -> None:
        vars(logger)["_version"] = version
        if version is None:
            vars(logger)[NUMBERED_ITSELF] = True


def adapt_trainer(ours: Any) -> None:
    start = internals.AcceleratorConnector.__init__

    def is_ours(strategy: object) -> bool:
        if isinstance(strategy, str) and strategy in StrategyRegistry:
            kind = StrategyRegistry[strategy]["strategy"]
            return isinstance(kind, type) and issubclass(kind, ours)
        return isinstance(strategy, ours)

    def start_for_ring(connector: Any, *args: Any, **kwargs: Any) -> None:
        ours.adopt(kwargs.get("strategy"))
        if is_ours(kwargs.get("strategy")):
            connector.__class__ = AcceleratorConnector
        start(connector, *args, **kwargs)

    for_good = Patches()
    for_good.set(internals.AcceleratorConnector, "__init__", start_for_ring)
    for_good.set(Logger, "_version", _Version())
