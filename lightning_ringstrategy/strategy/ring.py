"""The strategy. It checks its options, and wires a Run into Lightning."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from os import PathLike
from typing import Any, Literal

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import Precision
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack

from lightning_ringstrategy.launch import elastic, renumbering
from lightning_ringstrategy.launch.groups import Groups
from lightning_ringstrategy.launch.rank_states import this_rank
from lightning_ringstrategy.parallel.aggregation import LossAggregation
from lightning_ringstrategy.parallel.compiled import splitting_graphs
from lightning_ringstrategy.parallel.functional import gather_stacked
from lightning_ringstrategy.parallel.reduction import reduce
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import BUCKET_CAP_MB
from lightning_ringstrategy.profiling import Profiling
from lightning_ringstrategy.profiling.recording import Phase
from lightning_ringstrategy.strategy import allocator
from lightning_ringstrategy.strategy.arguments import check_arguments, register_names
from lightning_ringstrategy.strategy.ddp_arguments import (
    DDPArguments,
)
from lightning_ringstrategy.strategy.loops.base_strategy import BaseStrategy
from lightning_ringstrategy.strategy.loops.launchers import (
    Launcher,
    follow_launcher,
    is_beside_job,
    is_single,
)
from lightning_ringstrategy.strategy.loops.optimization import backward_in_step
from lightning_ringstrategy.strategy.loops.resume.checkpoints import Checkpoints
from lightning_ringstrategy.strategy.run import Fit, Run
from lightning_ringstrategy.strategy.twins import Twinned


class RingStrategy(Twinned, BaseStrategy):
    """Data-parallel training, with gradients reduced in buckets over the native ring.

    Args:
        bucket_cap_mb: A bucket closes before the tensor that would take it over this many MiB.
        transport: "auto", "shm" or "tcp".
        topology: "auto", "ring", "bidirectional" or "hierarchical".
        interfaces: Names or subnets of the cables to use together. Else the fastest that works.
        port_range: The ports to listen on, as in "29600-29700".
        advertise: The name or address that peers dial, for a host behind NAT.
        trust_network: Whether hosts meet with no secret, so that anyone who reaches them can join.
        compression: None, "bf16", "fp16", "int8" or "int4", for what training sends on TCP links.
        loss_aggregation: "mean", "sum", "samples", "weighted", "local_sgd", "loss_only",
            "diloco" or a LossAggregation.
        batch_shares: A number for each rank, or "auto", to split each global batch by speed.
        min_ranks: A fit goes on, in the same processes, while this many ranks remain.
        shard_optimizer: Whether the ranks of a host split the optimizer's work and state.
        keep_freed_memory: Whether glibc keeps a CPU step's freed memory for the next.
        timeout: Seconds, or a timedelta, to wait for set-up and for a late rank.
        peer_timeout: The same, for a rank that is silent or cannot be reached.
        verify_every: Optimizer steps between comparisons of the replicas; 0 for never.
        log_stats: Whether the Trainer's logger gets figures on communication.
        trace_path: Where rank 0 writes a Perfetto trace of all ranks.
        broadcast_buffers: Whether buffers follow rank 0's during training.
        process_group_backend: Another torch.distributed backend to carry the bytes.

    Those that RingOptions also takes default to `LIGHTNING_RING_<NAME>`. The other arguments are
    DDPStrategy's.
    """

    strategy_name = "ring"

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        *,
        bucket_cap_mb: float | None = BUCKET_CAP_MB,
        transport: str | None = None,
        topology: str | None = None,
        interfaces: Sequence[str] | None = None,
        port_range: str | None = None,
        advertise: str | None = None,
        trust_network: bool | None = None,
        compression: str | None = None,
        loss_aggregation: str | LossAggregation = "mean",
        batch_shares: Sequence[float] | Literal["auto"] | None = None,
        min_ranks: int | None = None,
        shard_optimizer: bool = False,
        keep_freed_memory: bool = True,
        timeout: float | timedelta | None = None,
        peer_timeout: float | timedelta | None = None,
        verify_every: int = 100,
        log_stats: bool = False,
        trace_path: str | PathLike[str] | None = None,
        broadcast_buffers: bool | None = True,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **ddp_arguments: Unpack[DDPArguments],
    ) -> None:
        arguments = check_arguments(RingStrategy, locals())
        self._options, self._settings = arguments.options, arguments.settings
        self._aggregation = arguments.settings.aggregation
        self._keep_freed_memory = arguments.keep_freed_memory
        self._profiling = Profiling(log_stats=log_stats, trace_path=trace_path)
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=arguments.backend,
            start_method=arguments.start_method,
        )
        self.checkpoints = Checkpoints()
        self.run: Run | None = None  # between runs, the strategy can be pickled
        self._is_untrained_copy = False  # in the parent of spawned ranks whose run has raised

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        register_names(cls, strategy_registry)

    @property
    def root_device(self) -> torch.device:
        """A launcher may start more ranks than `devices` names. They then share those."""
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        if not is_beside_job(self):  # it sets `rank_zero_only.rank`
            super().set_world_ranks()

    def start_run(self, trainer: pl.Trainer) -> Run:
        """Our launchers call it in each rank."""
        self._end_run()
        settings = self._settings
        if not is_single(self):
            settings = settings.among(*renumbering.origin(self.world_size))
        self.run = Run(trainer, settings, self.checkpoints)
        return self.run

    def setup_distributed(self) -> None:
        assert self.cluster_environment is not None
        assert self.lightning_module is not None
        assert self.process_group_backend is not None
        if not is_single(self):
            reset_seed()
        self.set_world_ranks()
        elastic.check_launch()
        run = self.run
        if run is None or run.is_open:  # a subclass has a launcher of its own
            run = self.start_run(self.lightning_module.trainer)
        backend, device = self.process_group_backend, self.root_device
        run.open(Groups(self.cluster_environment, backend, self._options, device), self._options)
        follow_launcher(self, run.exchange)

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        assert self.model is not None
        assert self.run is not None
        if trainer.state.fn == TrainerFn.FITTING:
            super().setup(trainer)
            return self.run.fit.after_optimizers_are_made()
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        Replicas(self.model, self.run.exchange).start()
        self.setup_precision_plugin()

    def configure_ddp(self) -> None:
        assert self.run is not None
        if self._keep_freed_memory and self.root_device.type == "cpu":
            allocator.keep_freed_memory()
        self.optimizers = []  # those of an earlier fit
        self.run.start_fit(self._profiling)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # In shared memory the buckets take too little time to be worth a graph's lost fusions.
        fit = self._fit
        if fit is None or not (fit.step.policy.reduces_gradients and fit.replicas.exchange.is_slow):
            return super().training_step(*args, **kwargs)
        with splitting_graphs(self._settings.bucket_cap_mb * 2**20):
            return super().training_step(*args, **kwargs)

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        weight, module = kwargs.pop("weight", None), self.lightning_module
        if self.run is None or self._fit is None:
            return super().backward(closure_loss, optimizer, *args, **kwargs)

        def backward(loss: Tensor) -> None:
            assert module is not None
            self.precision_plugin.backward(loss, module, optimizer, *args, **kwargs)

        backward_in_step(self.run, closure_loss, weight, backward)
        return closure_loss.detach()

    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._fit.step.accumulating() if self._fit else nullcontext()

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        step: Any = partial(super().optimizer_step, optimizer, model=model, **kwargs)
        if self.run is None or self._fit is None:
            return step(closure)
        with self.run.profile.phase(Phase.OPTIMIZER):
            return self._fit.step.updates.run(step, optimizer, closure)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._has_company():
            with self._unless_lost():
                super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._has_company():
            with self._unless_lost():
                obj = super().broadcast(obj, src)
        return obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        with self._unless_lost():
            decision = super().reduce_boolean_decision(decision, all)
        return decision

    @torch.compiler.disable
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        with nullcontext() if sync_grads else torch.no_grad():
            if self._is_alone(group):
                return tensor.unsqueeze(0).clone() if is_single(self) else tensor
            device = getattr(tensor, "device", self.root_device)  # None: only others have one
            return gather_stacked(tensor, group, device)

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if not isinstance(tensor, Tensor) or self._is_alone(group):
            return tensor
        idle = self.run.idle if self.run is not None and self.run.is_open else None
        return reduce(tensor, group, reduce_op, len(idle.active) if idle and idle.any else None)

    def on_train_start(self) -> None:
        assert self.run is not None
        self.run.fit.start_training()
        if not is_single(self):
            this_rank.start_training(self.run.trainer, self._settings.shard_optimizer)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        def move(rows: Any) -> Any:
            return BaseStrategy.batch_to_device(self, rows, *args, **kwargs)

        batches = self.run.batches if self.run is not None and self.run.is_training else None
        return batches.transfer(batch, move) if batches and batches.awaits_transfer else move(batch)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self._fit is not None
        self._fit.sharding.follow()

    def on_validation_end(self) -> None:
        assert self.run is not None
        self.run.hooks.catch_up()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self.run is not None and self._fit is not None:
            self._fit.before_checkpoint()
        return super().lightning_module_state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if trainer := self._attached_trainer():
            self.checkpoints.complete(checkpoint, trainer, self.run)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if not (self.run and self.run.interrupted_saves.puts_off("remove", filepath)):
            super().remove_checkpoint(filepath)

    def on_exception(self, exception: BaseException) -> None:
        if self.run is not None:
            self.run.report(exception)

    def teardown(self) -> None:
        self._end_run()
        super().teardown()
        self._is_untrained_copy = False
        if not is_single(self):
            this_rank.end_run()
        if isinstance(self.launcher, Launcher):
            self.launcher.end_run()

    @property
    def _fit(self) -> Fit | None:
        return self.run.fit if self.run is not None and self.run.is_training else None

    def _is_alone(self, group: Any) -> bool:
        return not dist.is_initialized() or (is_single(self) and group in (None, dist.group.WORLD))

    def _has_company(self) -> bool:
        """After a failure, a hook that saves would raise the fault again, and hide the cause."""
        return not is_single(self) and (self.run is None or self.run.in_step())

    def _unless_lost(self) -> AbstractContextManager[None]:
        run = self.run
        return run.interrupted_saves.unless_lost() if run and run.recovery else nullcontext()

    def _end_run(self) -> None:
        run, self.run = self.run, None
        if run is not None:
            run.close()
