"""How the ranks of a run are started."""

import os
import signal
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.gradients.exchange import Exchange
from lightning_ringstrategy.strategy import internals
from lightning_ringstrategy.strategy.environment import Launched
from lightning_ringstrategy.strategy.family import family


def choose_launcher(strategy: DDPStrategy) -> internals.Launcher:
    environment, method = strategy.cluster_environment, strategy._start_method
    assert environment is not None
    if isinstance(environment, Launched | SLURMEnvironment | TorchElasticEnvironment):
        return _AlreadyStarted()
    if method == "popen":
        return _Scripts(environment, strategy.num_processes, strategy.num_nodes)
    return _Workers(strategy, start_method=method)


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
    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kw: Any
    ) -> Any:
        self.cluster_environment.validate_settings(self.num_processes, self.num_nodes)
        ranks = family()
        if not self.cluster_environment.creates_processes_externally:
            ranks.start(self._spawn)
        internals.share_cores(self.num_processes)
        ranks.run_starts()
        try:
            return _as_rank(trainer, function, *args, **kw)
        except BaseException as error:
            ranks.run_fails(error)
            raise

    def kill(self, signum: int) -> None:
        family().signal(signum)

    def _spawn(self) -> list[subprocess.Popen[bytes]]:
        os.environ.pop("RANK", None)  # a scheduler's number for this host; no child's rank
        self._call_children_scripts()
        return self.procs


class _Workers(internals.SpawnLauncher):
    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kw: Any
    ) -> Any:
        try:
            return super().launch(
                partial(_as_rank, trainer, function), *args, trainer=trainer, **kw
            )
        except KeyboardInterrupt:
            # A notebook interrupts this process alone, and the ranks would train on.
            self.kill(signal.SIGKILL)
            raise


class _AlreadyStarted(internals.Launcher):
    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kw: Any
    ) -> Any:
        return _as_rank(trainer, function, *args, **kw)

    def kill(self, signum: int) -> None:
        """It has no children."""


def _as_rank(trainer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The strategy's `on_exception` comes after the user's, and never in a spawned rank."""
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        if trainer is not None:
            trainer.strategy._report(error)
        raise
