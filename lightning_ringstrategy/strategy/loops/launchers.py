"""How the ranks of a run are started."""

import signal
import sys
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.backend.bootstrap import handover
from lightning_ringstrategy.backend.bootstrap.handover import Handover
from lightning_ringstrategy.backend.group import NAME
from lightning_ringstrategy.launch import spawned_ranks
from lightning_ringstrategy.launch.child_ranks import family
from lightning_ringstrategy.launch.environment import Launched
from lightning_ringstrategy.launch.lockstep import Lockstep
from lightning_ringstrategy.launch.rank_states import State, StateFile, this_rank
from lightning_ringstrategy.launch.stop_request import stop_request
from lightning_ringstrategy.launch.swept_job import SweptJob
from lightning_ringstrategy.options import resolve
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals


def follow_hydra() -> None:
    """Does nothing until the program has imported Hydra, which takes a while."""
    if "hydra" in sys.modules:
        from lightning_ringstrategy.launch import hydra_jobs

        hydra_jobs.follow()


def choose_launcher(strategy: DDPStrategy) -> internals.Launcher:
    follow_hydra()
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
        environment, job = self.cluster_environment, SweptJob.current
        if dist.is_initialized() and dist.get_world_size() != environment.world_size():
            raise ValueError(
                f"This Trainer's world size is {environment.world_size()}, but the ranks have "
                f"already met as a world of {dist.get_world_size()}. Give every Trainer of a "
                "script, or of a job in a sweep, the same `devices` and `num_nodes`."
            )
        ring = _on_ring(trainer)
        if job and environment.creates_processes_externally:
            _join(job, trainer, environment.global_rank(), environment.world_size())
        elif job:
            if self.num_nodes > 1 and self.num_processes > 1 and not ring:
                raise ValueError(_needs_launcher("another process_group_backend"))
            _join(job, trainer, environment.node_rank(), self.num_nodes)
        run = partial(_as_rank, trainer, function, *args, **kw)
        return family().launch(self, run, _timeout(trainer), swept=job is not None, ring=ring)

    def kill(self, signum: int) -> None:
        if signum == signal.SIGKILL:  # Lightning's answer to Ctrl-C
            family().end_children()
        else:
            family().signal(signum)


class _Workers(internals.SpawnLauncher):
    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kw: Any
    ) -> Any:
        if job := SweptJob.current:
            if trainer is not None and trainer.num_nodes > 1:
                raise ValueError(_needs_launcher(f"start_method={self._start_method!r}"))
            _join(job, trainer, 0, 1)
        strategy: Any = self._strategy
        count = strategy.num_processes
        first = strategy.cluster_environment.node_rank() * count
        told = Handover.for_ranks(first, count, count * strategy.num_nodes)
        states, seconds = (
            StateFile.create(count),
            resolve(strategy._options).timeout.total_seconds(),
        )
        strategy._is_untrained_copy = False
        stop_request.clear()

        def start_and_wait(start_processes: Callable[..., Any], *args: Any, **kw: Any) -> Any:
            patches.close()  # before the ranks inherit it
            start = partial(start_processes, *args, **kw)
            try:
                return spawned_ranks.start_and_wait(start, self._start_method, states, seconds)
            except BaseException:
                strategy._is_untrained_copy = True
                raise

        with Patches() as patches, closing(states):
            patches.wrap(torch.multiprocessing, "start_processes", start_and_wait)
            in_rank = partial(_as_worker, told, states, trainer, function)
            return super().launch(in_rank, *args, trainer=trainer, **kw)


class _AlreadyStarted(internals.Launcher):
    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kw: Any
    ) -> Any:
        if trainer is not None and (job := SweptJob.current):
            _join(job, trainer, trainer.global_rank, trainer.world_size)
        return _as_rank(trainer, function, *args, **kw)

    def kill(self, signum: int) -> None:
        """It has no children."""


def _join(job: SweptJob, trainer: Any, rank: int, size: int) -> None:
    """`rank` and `size` count the processes that each run the whole sweep."""
    environment = trainer.strategy.cluster_environment
    timeout = _timeout(trainer)
    if size == 1:
        return job.run_starts(timeout)
    place = {"address": environment.main_address, "port": environment.main_port}
    settings = resolve(trainer.strategy._options)
    job.run_starts(timeout, partial(Lockstep, **place, rank=rank, size=size, settings=settings))


def _timeout(trainer: Any) -> timedelta:
    return resolve(trainer.strategy._options).timeout


def _on_ring(trainer: Any) -> bool:
    return bool(trainer.strategy.process_group_backend == NAME)


def _needs_launcher(setting: str) -> str:
    return f"With {setting}, a sweep over several hosts needs torchrun, mpirun or SLURM."


def _as_worker(
    told: Handover, states: StateFile, trainer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    handover.current = told
    return spawned_ranks.run_in_rank(states, trainer, partial(_as_rank, trainer, *args, **kwargs))


def _as_rank(trainer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The strategy's `on_exception` would come after the user's."""
    this_rank.set(State.RUNNING)
    stop_request.clear()
    try:
        results = function(*args, **kwargs)
        stop_request.raise_if_any()  # one that came after the ranks last agreed
        return results
    except BaseException as error:
        this_rank.set(State.SAVING)
        if trainer is not None:
            trainer.strategy._report(error)
        raise
