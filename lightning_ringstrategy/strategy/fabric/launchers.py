"""Fabric's launchers. They start ranks as the Trainer's do."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies.launchers import multiprocessing
from lightning.fabric.strategies.launchers.launcher import _Launcher
from torch import nn

from lightning_ringstrategy.backend.bootstrap import handover
from lightning_ringstrategy.backend.bootstrap.handover import Handover
from lightning_ringstrategy.backend.group import NAME, RingGroup
from lightning_ringstrategy.errors import summary
from lightning_ringstrategy.launch import spawned_ranks
from lightning_ringstrategy.launch.child_ranks import child_ranks
from lightning_ringstrategy.launch.environment import Launched, choose_environment
from lightning_ringstrategy.launch.rank_states import State, StateFile, this_rank
from lightning_ringstrategy.launch.swept_job import SweptJob, keep_variables
from lightning_ringstrategy.options import resolve
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.fabric.training import Training
from lightning_ringstrategy.strategy.loops import launchers as trainers

_DETECTED = TorchElasticEnvironment, SLURMEnvironment, LSFEnvironment, MPIEnvironment


def better_environment(strategy: Any) -> ClusterEnvironment:
    """Ours, in place of the one that Fabric has detected. A plugin of the user's stands."""
    given: ClusterEnvironment = strategy.cluster_environment
    detected = next((kind for kind in _DETECTED if kind.detect()), LightningEnvironment)
    return choose_environment(strategy.num_nodes) if type(given) is detected else given


def choose_launcher(strategy: Any) -> _Launcher:
    trainers.follow_hydra()
    environment = strategy.cluster_environment
    is_started = isinstance(environment, Launched | SLURMEnvironment | TorchElasticEnvironment)
    if is_started or strategy._start_method == "popen":
        return _InThisProcess(strategy, starts_others=not is_started)
    return _SpawnLauncher(strategy, start_method=strategy._start_method)


class _InThisProcess(_Launcher):
    def __init__(self, strategy: Any, *, starts_others: bool) -> None:
        self._strategy, self._starts_others = strategy, starts_others

    @property
    def is_interactive_compatible(self) -> bool:
        return not self._starts_others

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        strategy, launcher = self._strategy, trainers.Launcher()
        if self._starts_others:
            counts = strategy.num_processes, strategy.num_nodes
            launcher = trainers._ScriptLauncher(strategy.cluster_environment, *counts)
        place = {"global_rank": strategy.global_rank, "world_size": strategy.world_size}
        owner = SimpleNamespace(strategy=strategy, **place)  # in place of a Trainer
        result = launcher._launch(owner, partial(_as_rank, strategy, function), args, kwargs)
        # After a plain `fabric.launch()`, all of the training is still to come.
        if self._starts_others and not (
            SweptJob.current and strategy.process_group_backend == NAME
        ):
            child_ranks().watch_until_exit()
        return result


class _SpawnLauncher(multiprocessing._MultiProcessingLauncher):
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        strategy: Any = self._strategy
        method, count, snapshot = self._start_method, strategy.num_processes, None
        if method == "spawn":
            multiprocessing._check_missing_main_guard()
            snapshot = multiprocessing._GlobalStateSnapshot.capture()
        else:
            multiprocessing._check_bad_cuda_fork()
        if SweptJob.current and strategy.num_nodes > 1:
            raise ValueError(trainers._needs_launcher(f"start_method={method!r}"))
        trainers._join_sweep(SimpleNamespace(strategy=strategy), 0, 1)
        told = Handover.for_ranks(strategy.node_rank * count, count, count * strategy.num_nodes)
        seconds = resolve(strategy._options).timeout.total_seconds()
        with Patches() as undo:
            states = undo.enter_context(closing(StateFile.create(count)))
            result = _Result(Path(undo.enter_context(TemporaryDirectory()), "result"))
            keep_variables(undo, ["MASTER_PORT"])
            os.environ["MASTER_PORT"] = str(trainers._port_for_new_ranks(strategy))
            in_rank = partial(_as_spawned_rank, told, states, strategy, function)
            arguments = in_rank, args, kwargs, result, snapshot
            spawned_ranks.run(self._wrapping_function, arguments, count, method, states, seconds)
            return result.get()


class _Result:
    """In place of a queue, where a large result would block, and a tensor end with its rank."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, value: object) -> None:
        torch.save(value, self._path)

    def get(self) -> Any:
        return torch.load(self._path, weights_only=False)


def _as_spawned_rank(
    told: Handover, states: StateFile, strategy: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    handover.current = told
    modules = nn.ModuleList(x for x in (*args, *kwargs.values()) if isinstance(x, nn.Module))
    with spawned_ranks.as_rank(states, modules):
        result = _as_rank(strategy, function, *args, **kwargs)
        this_rank.set(State.DONE)
        return result


def _as_rank(strategy: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
        _align(strategy.training)
    except BaseException as error:
        # The script may catch it, and the others would then wait for this rank.
        if isinstance(group := dist.group.WORLD, RingGroup):
            group.world.announce_failure(summary(error))
        raise
    return result


def _align(training: Training) -> None:
    """A function that was written for DDP may end by destroying the process group."""
    step = training.step
    if training.exchange.group is dist.group.WORLD:
        step.align()
    elif not (step.is_aligned or step.policy.reduces_gradients):
        raise RuntimeError(
            "The process group was destroyed while local SGD still had a model on each rank. Call "
            "fabric.strategy.align() before destroy_process_group()."
        )
