"""How the ranks of a run are started."""

import os
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.gradients.exchange import Exchange
from lightning_ringstrategy.strategy import internals
from lightning_ringstrategy.strategy.environment import Launched


def choose_launcher(strategy: DDPStrategy) -> internals.Launcher:
    environment, method = strategy.cluster_environment, strategy._start_method
    assert environment is not None
    if isinstance(environment, Launched | SLURMEnvironment | TorchElasticEnvironment):
        return _AlreadyStarted()
    if method == "popen":
        return _Scripts(environment, strategy.num_processes, strategy.num_nodes)
    return internals.SpawnLauncher(strategy, start_method=method)


def follow_launcher(strategy: DDPStrategy, exchange: Exchange) -> None:
    """Once the ranks have met, makes the Trainer's counts of hosts and devices the real ones."""
    environment, devices = strategy.cluster_environment, strategy.parallel_devices
    assert devices is not None
    if isinstance(environment, Launched):
        if (asked := len(devices) * strategy.num_nodes) > strategy.world_size:
            rank_zero_info(
                f"The launcher's world size of {strategy.world_size} overrides "
                f"devices x num_nodes = {asked}."
            )
        strategy.num_nodes, ranks_here = environment.count_hosts(exchange)
        count = max(ranks_here, strategy.local_rank + 1)  # this rank's device stays what it is
        strategy.parallel_devices = [devices[n % len(devices)] for n in range(count)]
    internals.share_cores(strategy.num_processes)


class _Scripts(internals.ScriptLauncher):
    def _call_children_scripts(self) -> None:
        os.environ.pop("RANK", None)  # a scheduler's number for this host; no child's rank
        super()._call_children_scripts()


class _AlreadyStarted(internals.Launcher):
    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kw: Any
    ) -> Any:
        return function(*args, **kw)

    def kill(self, signum: int) -> None:
        """It has no children."""
