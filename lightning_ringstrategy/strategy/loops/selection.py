"""What the Trainer does before it asks its strategy anything.

It is changed for good at import, and only for a Trainer that was given this strategy.
"""

from functools import wraps
from typing import Any

from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.strategies import Strategy, StrategyRegistry

from lightning_ringstrategy.checkpoint.locations import can_search, watch_loggers
from lightning_ringstrategy.launch.environment import choose_environment
from lightning_ringstrategy.launch.rank_states import this_rank
from lightning_ringstrategy.launch.stop_request import not_ended_by_sigterm
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops.internals import (
    AcceleratorConnector,
    CheckpointConnector,
)


def adapt_trainer(ours: type[Strategy]) -> None:
    choose = AcceleratorConnector._choose_and_init_cluster_environment
    check = AcceleratorConnector._check_config_and_set_final_flags
    parse = CheckpointConnector._parse_ckpt_path
    save = Trainer.save_checkpoint

    def is_ours(strategy: object) -> bool:
        if isinstance(strategy, str) and strategy in StrategyRegistry:
            kind = StrategyRegistry[strategy]["strategy"]
            return isinstance(kind, type) and issubclass(kind, ours)
        return isinstance(strategy, ours)

    def choose_for_ring(connector: Any) -> Any:
        """Lightning's own refuse hosts of different sizes, and see mpirun only through mpi4py."""
        if is_ours(connector._strategy_flag) and connector._cluster_environment_flag is None:
            return choose_environment(connector._num_nodes_flag)
        return choose(connector)

    def check_for_ring(connector: Any, strategy: Any, **flags: Any) -> None:
        """Lightning refuses every parallel strategy on MPS, which its backends cannot carry."""
        with Patches() as patches:
            if is_ours(strategy):
                patches.set(MPSAccelerator, "is_available", staticmethod(lambda: False))
            check(connector, strategy, **flags)

    def parse_for_ring(connector: Any, state_fn: Any, ckpt_path: Any, **given: bool) -> Any:
        """The ranks settle what "last" is once they have met, unless they cannot read the files."""
        trainer = connector.trainer
        if is_ours(trainer.strategy) and can_search(trainer):
            if ckpt_path == "last":
                return ckpt_path
            # Lightning would resume unasked from any requeued job's file.
            unasked = ckpt_path is None and state_fn == "fit" and SLURMEnvironment.detect()
            if unasked and connector._hpc_resume_path:
                return "hpc"
        return parse(connector, state_fn, ckpt_path, **given)

    @wraps(save)
    def save_for_ring(trainer: Any, *args: Any, **kwargs: Any) -> None:
        """A launcher waits for it. A hook in the parent must not overwrite what its ranks saved."""
        if not is_ours(trainer.strategy):
            save(trainer, *args, **kwargs)
        elif not trainer.strategy._is_untrained_copy:
            with this_rank.saving(), not_ended_by_sigterm():
                save(trainer, *args, **kwargs)

    for_good = Patches()
    watch_loggers(for_good)
    for_good.set(Trainer, "save_checkpoint", save_for_ring)
    for_good.set(CheckpointConnector, "_parse_ckpt_path", parse_for_ring)
    for_good.set(AcceleratorConnector, "_choose_and_init_cluster_environment", choose_for_ring)
    for_good.set(AcceleratorConnector, "_check_config_and_set_final_flags", check_for_ring)
