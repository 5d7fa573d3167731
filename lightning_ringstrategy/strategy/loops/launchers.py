"""Subclasses of Lightning's launchers, which start the ranks of a run."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial, partialmethod
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
import torch.multiprocessing as mp
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import multiprocessing, subprocess_script
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.backend.bootstrap import handover
from lightning_ringstrategy.backend.bootstrap.handover import Handover
from lightning_ringstrategy.backend.bootstrap.launch_info import launched
from lightning_ringstrategy.backend.bootstrap.listening import own_listener
from lightning_ringstrategy.backend.group import NAME
from lightning_ringstrategy.launch import renumbering, spawned_ranks
from lightning_ringstrategy.launch.child_ranks import Command, child_ranks
from lightning_ringstrategy.launch.environment import Launched, SingleRank, started_as
from lightning_ringstrategy.launch.lockstep import Lockstep
from lightning_ringstrategy.launch.rank_states import State, StateFile, this_rank
from lightning_ringstrategy.launch.stop_request import stop_request
from lightning_ringstrategy.launch.swept_job import SweptJob, keep_variables
from lightning_ringstrategy.options import resolve
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops.connectors import guard_saves
from lightning_ringstrategy.strategy.loops.prediction import save_predictions
from lightning_ringstrategy.strategy.loops.recovery import Recovery

_StockScripts = subprocess_script._SubprocessScriptLauncher


def follow_hydra() -> None:
    """Does nothing until the program has imported Hydra, which takes a while."""
    if "hydra" in sys.modules:
        from lightning_ringstrategy.launch import hydra_jobs

        hydra_jobs.follow(_sweep_stock_ddp)


def choose_launcher(strategy: DDPStrategy) -> "Launcher":
    follow_hydra()
    environment, method = strategy.cluster_environment, strategy._start_method
    assert environment is not None
    launcher: Launcher
    if isinstance(environment, Launched | SLURMEnvironment | TorchElasticEnvironment):
        launcher = Launcher()
    elif method == "popen":
        launcher = _ScriptLauncher(environment, strategy.num_processes, strategy.num_nodes)
    else:
        launcher = _SpawnLauncher(strategy, start_method=method)
    launcher.devices = strategy.num_processes * strategy.num_nodes
    return launcher


def follow_launcher(strategy: DDPStrategy, exchange: Exchange) -> None:
    """Once the ranks have met, makes the Trainer's counts of hosts and devices the real ones."""
    environment, devices = strategy.cluster_environment, strategy.parallel_devices
    assert devices is not None
    if isinstance(environment, SingleRank):
        return
    if isinstance(environment, Launched):
        asked = len(devices) * strategy.num_nodes
        if asked > strategy.world_size and not renumbering.current:
            rank_zero_info(
                f"The launcher's world size of {strategy.world_size} overrides "
                f"devices x num_nodes = {asked}."
            )
        strategy.num_nodes, ranks_here = environment.count_hosts(exchange)
        count = max(ranks_here, strategy.local_rank + 1)  # this rank's device stays what it is
        strategy.parallel_devices = [devices[n % len(devices)] for n in range(count)]
    _set_num_threads_if_needed(strategy.num_processes)


def is_single(strategy: DDPStrategy) -> bool:
    """Whether it has run on its own beside a job. It then leaves the job's state alone."""
    return isinstance(strategy.cluster_environment, SingleRank)


def is_beside_job(strategy: DDPStrategy, *, fitting: bool = True) -> bool:
    """Whether a Trainer of one device would run on its own, in a process that is a job's rank."""
    environment = strategy.cluster_environment
    if environment is None or strategy.num_processes * strategy.num_nodes > 1:
        return False
    if this_rank.in_run or is_single(strategy):
        return True
    if environment.world_size() > 1:  # an outside launcher, whose job may have `devices=1` too
        return this_rank.job_devices > 1 and not fitting
    has_peers = dist.is_initialized() and dist.get_world_size() > 1
    return has_peers or this_rank.job_devices > 1 or child_ranks().is_child


class Launcher(_Launcher):
    """Runs the function in this process, as a rank that has been started already."""

    devices = 1  # x num_nodes, as the Trainer was given them

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any
    ) -> Any:
        strategy = trainer.strategy
        guard_saves(trainer)
        if _recovers(trainer):
            _expect_losses_to_be_borne(trainer)
        if not is_beside_job(strategy, fitting=trainer.state.fn == TrainerFn.FITTING):
            return self._launch(trainer, partial(_as_rank, trainer, function), args, kwargs)
        # For good, as a later `save_checkpoint` must not wait for the job's ranks either.
        strategy.cluster_environment, strategy._launcher = SingleRank(), Launcher()
        trainer._accelerator_connector.cluster_environment = strategy.cluster_environment
        return _as_rank(trainer, function, *args, **kwargs)

    def end_run(self) -> None:
        """For the strategy's `teardown`, which after a failure follows the `on_exception` hooks."""

    def kill(self, signum: int) -> None:
        """It has no children."""

    def _launch(self, trainer: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _join_sweep(trainer, trainer.global_rank, trainer.world_size)
        return run(*args, **kwargs)


class _ScriptLauncher(Launcher, _StockScripts):
    @property
    def is_interactive_compatible(self) -> bool:
        return False

    def end_run(self) -> None:
        if not this_rank.in_run:  # else `on_fit_end` is still to come, and the launch ends it
            child_ranks().stop_watching()

    def kill(self, signum: int) -> None:
        if signum == signal.SIGKILL:  # Lightning's answer to Ctrl-C
            child_ranks().kill_after_saves()
        else:
            child_ranks().signal(signum)

    def _launch(self, trainer: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        environment, size = self.cluster_environment, self.cluster_environment.world_size()
        met = dist.get_world_size() if dist.is_initialized() else child_ranks().world_size
        if met not in (1, size):
            raise ValueError(
                f"This Trainer's world size is {size}, but the ranks have already met as a world "
                f"of {met}. Give every Trainer of a script, or of a job in a sweep, the same "
                "`devices` and `num_nodes`."
            )
        in_sweep = SweptJob.current is not None
        on_ring = trainer.strategy.process_group_backend == NAME
        if environment.creates_processes_externally:
            _join_sweep(trainer, environment.global_rank(), size)
        else:
            if in_sweep and self.num_nodes > 1 and self.num_processes > 1 and not on_ring:
                raise ValueError(_needs_launcher("another process_group_backend"))
            _join_sweep(trainer, environment.node_rank(), self.num_nodes)
        self._call_children_scripts()
        # In a sweep, a child's failure is to end the job and not this process.
        timeout = resolve(trainer.strategy._options).timeout
        with child_ranks().running(timeout, watch=not (in_sweep and on_ring)):
            return run(*args, **kwargs)

    def _call_children_scripts(self) -> None:
        self.cluster_environment.validate_settings(self.num_processes, self.num_nodes)
        child_ranks().start(self.cluster_environment, self.num_processes, self._command)
        _set_num_threads_if_needed(self.num_processes)

    def _command(self, local_rank: int) -> Command:
        self._check_can_spawn_children()
        if "hydra" in sys.modules:
            from lightning_ringstrategy.launch import hydra_jobs

            if hydra_jobs.in_job():
                return hydra_jobs.child_command(local_rank)
            if hydra_jobs.HydraConfig.initialized():
                return subprocess_script._hydra_subprocess_cmd(local_rank)
        return subprocess_script._basic_subprocess_cmd(), None


class _SpawnLauncher(Launcher, multiprocessing._MultiProcessingLauncher):
    @property
    def is_interactive_compatible(self) -> bool:
        return self._start_method == "fork"

    def _launch(self, trainer: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not trainer.predicting:
            return self._spawn(trainer, run, args, kwargs)
        with TemporaryDirectory() as folder:
            path = Path(folder, "predictions")
            self._spawn(trainer, partial(save_predictions, path, run), args, kwargs)
            with path.open("rb") as file:
                return pickle.load(file)

    def _spawn(self, trainer: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """As Lightning's `launch`, which has no hook for how the parent waits."""
        strategy, method = trainer.strategy, self._start_method
        fitting, spawning = trainer.state.fn == TrainerFn.FITTING, method == "spawn"
        if spawning:
            multiprocessing._check_missing_main_guard()
        else:
            multiprocessing._check_bad_cuda_fork()
        if self._already_fit and fitting:
            raise NotImplementedError(
                "Calling `trainer.fit()` twice on the same Trainer instance using a spawn-based "
                "strategy is not supported. Make a new Trainer, and pass `fit(ckpt_path=...)`."
            )
        if SweptJob.current and strategy.num_nodes > 1:
            raise ValueError(_needs_launcher(f"start_method={method!r}"))
        _join_sweep(trainer, 0, 1)
        count, results = strategy.num_processes, mp.get_context(method).SimpleQueue()
        told = Handover.for_ranks(strategy.node_rank * count, count, count * strategy.num_nodes)
        snapshot = multiprocessing._GlobalStateSnapshot.capture() if spawning else None
        seconds = resolve(strategy._options).timeout.total_seconds()
        strategy._is_untrained_copy = False
        with Patches() as undo, closing(StateFile.create(count)) as states:
            keep_variables(undo, ["MASTER_PORT"])
            os.environ["MASTER_PORT"] = str(_port_for_new_ranks(strategy))
            in_rank = partial(_as_spawned_rank, told, states, trainer, run)
            arguments = trainer, in_rank, args, kwargs, results, snapshot
            try:
                spawned_ranks.run(
                    self._wrapping_function, arguments, count, method, states, seconds
                )
            except BaseException:
                strategy._is_untrained_copy = True
                raise
        output = results.get()
        self._already_fit |= fitting
        self._recover_results_in_main_process(output, trainer)
        return output.trainer_results

    def get_extra_results(self, trainer: Any) -> dict[str, Any]:
        # Lightning would search a list for tensors, and refuses a frozen dataclass.
        kept = SimpleNamespace(fits=trainer.strategy.checkpoints.fits)
        return super().get_extra_results(trainer) | {"ring": kept}

    def update_main_process_results(self, trainer: Any, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)
        trainer.strategy.checkpoints.fits[:] = extra["ring"].fits


def _port_for_new_ranks(strategy: Any) -> int:
    """An earlier run's store may hold MASTER_PORT, in this process or in the one that began it."""
    environment = strategy.cluster_environment
    taken = child_ranks().is_child or own_listener(environment.main_port) is not None
    if taken and strategy.num_nodes == 1 and isinstance(environment, LightningEnvironment):
        environment._main_port = find_free_network_port()
    return int(environment.main_port)


def _join_sweep(trainer: Any, rank: int, size: int) -> None:
    """`rank` and `size` count the processes that each run the whole sweep, if there is one."""
    if job := SweptJob.current:
        environment, settings = (
            trainer.strategy.cluster_environment,
            resolve(trainer.strategy._options),
        )
        job.run_starts(partial(Lockstep, environment, rank, size, settings) if size > 1 else None)


def _needs_launcher(setting: str) -> str:
    return f"With {setting}, a sweep over several hosts needs torchrun, mpirun or SLURM."


def _sweep_stock_ddp(job: SweptJob) -> None:
    """So that `strategy=ring,ddp` can be one sweep. DDPStrategy takes no other launcher."""
    job.undo.set(_StockScripts, "launch", partialmethod(_launch_stock, job))


def _launch_stock(
    stock: _StockScripts,
    job: SweptJob,
    function: Callable[..., Any],
    *args: Any,
    trainer: object = None,
    **kwargs: Any,
) -> Any:
    job.run_starts()
    ours = _ScriptLauncher(stock.cluster_environment, stock.num_processes, stock.num_nodes)
    ours._call_children_scripts()
    stock.procs = child_ranks().processes
    this_rank.set(State.RUNNING)
    stop_request.clear()
    try:
        with child_ranks().running(dist.default_pg_timeout, watch=True):
            return function(*args, **kwargs)
    finally:
        child_ranks().stop_watching()


def _as_spawned_rank(
    told: Handover,
    states: StateFile,
    trainer: Any,
    run: Callable[..., Any],
    /,
    *args: Any,
    **kw: Any,
) -> Any:
    """Lightning would call the `on_exception` hooks only in the parent, on its untrained model."""
    handover.current = told
    with spawned_ranks.as_rank(states, trainer.lightning_module):
        try:
            return run(*args, **kw)
        except BaseException as error:
            call._interrupt(trainer, error)
            trainer._teardown()
            raise


def _as_rank(trainer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The strategy's `on_exception` would come after the user's."""
    strategy = trainer.strategy
    strategy.start_run(trainer)
    try:
        with nullcontext() if is_single(strategy) else this_rank.running(strategy.launcher.devices):
            if not _recovers(trainer) or trainer.world_size == 1:
                return function(*args, **kwargs)
            recovery = Recovery(trainer, partial(_follow_renumbering, trainer))
            return recovery.fit(partial(function, *args, **kwargs))
    except BaseException as error:
        strategy.on_exception(error)
        raise


def _recovers(trainer: Any) -> bool:
    is_fit = trainer.state.fn == TrainerFn.FITTING and not trainer.fast_dev_run
    return is_fit and trainer.strategy._settings.min_ranks is not None


def _expect_losses_to_be_borne(trainer: Any) -> None:
    launch, least = launched(), trainer.strategy._settings.min_ranks
    if least > trainer.world_size:
        raise ValueError(f"min_ranks={least} is more than the {trainer.world_size} that there are.")
    if launch and launch.launcher in ("torchrun", "mpirun"):
        obstacle = f"{launch.launcher} ends the other ranks when one is lost"
    elif isinstance(trainer.strategy.launcher, _SpawnLauncher):
        obstacle = "spawned ranks end together"
    elif SweptJob.current:
        obstacle = "a lost rank would be missing from the sweep's later jobs"
    else:
        return
    raise ValueError(
        f"min_ranks cannot work here, as {obstacle}.\nStart the ranks with `lightning-ring run` or "
        "by hand, or leave min_ranks out."
    )


def _follow_renumbering(trainer: Any) -> None:
    assert renumbering.current is not None
    strategy, environment = trainer.strategy, started_as(renumbering.current.launch)
    strategy.cluster_environment = trainer._accelerator_connector.cluster_environment = environment
    devices, strategy._launcher = strategy.launcher.devices, Launcher()
    strategy.launcher.devices = devices
    DDPStrategy.set_world_ranks(strategy)
