"""Fabric's strategy. It checks its options, and wires the step into the user's loop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import Unpack

from lightning_ringstrategy.checkpoint.files import default_io
from lightning_ringstrategy.launch import elastic
from lightning_ringstrategy.launch.devices import own_first
from lightning_ringstrategy.launch.groups import lasting_groups
from lightning_ringstrategy.parallel.aggregation import LossAggregation
from lightning_ringstrategy.parallel.functional import gather_stacked
from lightning_ringstrategy.parallel.reduction import reduce
from lightning_ringstrategy.parallel.settings import BUCKET_CAP_MB
from lightning_ringstrategy.strategy import allocator
from lightning_ringstrategy.strategy.arguments import check_arguments, register_names
from lightning_ringstrategy.strategy.ddp_arguments import DDPArguments
from lightning_ringstrategy.strategy.fabric import checkpoints, launchers
from lightning_ringstrategy.strategy.fabric.loaders import Replicated, share_out
from lightning_ringstrategy.strategy.fabric.training import Training
from lightning_ringstrategy.strategy.loops.launchers import follow_launcher
from lightning_ringstrategy.strategy.twins import Twinned


class FabricRingStrategy(Twinned, DDPStrategy):
    """Data-parallel training under Fabric, with gradients reduced in buckets over the native ring.

    The options are RingStrategy's, without `shard_optimizer`, `log_stats` and `trace_path`. With
    `loss_aggregation="weighted"`, call `fabric.backward(loss, weight=n)`.
    """

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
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
        keep_freed_memory: bool = True,
        timeout: float | timedelta | None = None,
        peer_timeout: float | timedelta | None = None,
        verify_every: int = 100,
        broadcast_buffers: bool | None = True,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **ddp_arguments: Unpack[DDPArguments],
    ) -> None:
        self._checked = arguments = check_arguments(FabricRingStrategy, locals())
        self._options = arguments.options
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision,
            process_group_backend=arguments.backend,
            start_method=arguments.start_method,
        )
        self._backward_sync_control = _Accumulation(self)
        self._has_own_environment = cluster_environment is not None
        self.training: Training | None = None  # once the ranks have met

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        register_names(cls, strategy_registry)

    @property
    def is_repeat(self) -> bool:
        """Whether the batch just fetched only repeats rank 0's, as none of it was left for us.

        `fabric.backward` leaves it out by itself. A metric should too.
        """
        return self.training is not None and self.training.feed.is_repeat

    def align(self) -> None:
        """Gives every rank the same model, or raises if they have drifted. All ranks call it."""
        if self.training is not None:
            self.training.step.align()

    @property
    def accelerator(self) -> Accelerator | None:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Accelerator) -> None:
        """The first thing that Fabric gives its strategy. It shows which package that is of."""
        if self.twin and not isinstance(accelerator, Accelerator):
            self.twin.adopt(self)
        self._accelerator = accelerator

    @property
    def root_device(self) -> torch.device:
        """A launcher may start more ranks than `devices` names. They then share those."""
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": Replicated(self.world_size), "rank": self.global_rank}

    @property
    def checkpoint_io(self) -> CheckpointIO:
        self._checkpoint_io = default_io(self._checkpoint_io)
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def setup_environment(self) -> None:
        environment, arguments = self.cluster_environment, self._checked
        assert environment is not None
        assert self.parallel_devices is not None
        assert self.accelerator is not None
        self.parallel_devices = own_first(self.parallel_devices, environment)
        self.accelerator.setup_device(self.root_device)
        self._set_world_ranks()
        elastic.check_launch()
        groups = lasting_groups(environment, arguments.backend, self._options, self.root_device)
        if self.training is None or self.training.exchange.group is not groups.world:
            self.training = Training(groups, self.root_device, arguments.settings, self.precision)
        follow_launcher(self, self.training.exchange)  # type: ignore[arg-type]
        if arguments.keep_freed_memory and self.root_device.type == "cpu":
            allocator.keep_freed_memory()

    def setup_module(self, module: nn.Module) -> nn.Module:  # type: ignore[override]
        self._launched.add_module(module)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._launched.add_optimizer(optimizer)
        return optimizer

    def process_dataloader(self, dataloader: DataLoader[Any]) -> Any:
        return share_out(dataloader, self._launched.feed, self._checked.settings)

    def backward(
        self, tensor: Tensor, module: nn.Module | None, *args: Any, weight: Any = None, **kw: Any
    ) -> None:
        stock = super().backward
        self._launched.backward(tensor, weight, lambda loss: stock(loss, module, *args, **kw))

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        closure = kwargs.pop("closure", None)
        step = partial(super().optimizer_step, optimizer, **kwargs)
        return self._launched.update(optimizer, step, closure)

    @torch.compiler.disable
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not dist.is_initialized():
            return tensor
        with nullcontext() if sync_grads else torch.no_grad():
            return gather_stacked(tensor, group, tensor.device)

    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if not (isinstance(tensor, Tensor) and dist.is_initialized()):
            return tensor
        return reduce(tensor, group, reduce_op, None)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        write = partial(
            super().save_checkpoint, path, storage_options=storage_options, filter=filter
        )
        checkpoints.save(self.training, state, write)

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        read = partial(super().load_checkpoint, path, state, *args, **kwargs)
        return checkpoints.load(self.training, path, state, read)

    def __getstate__(self) -> dict[str, Any]:
        """A set-up model holds its strategy, and may be copied or returned from `launch`."""
        return vars(self) | {"training": None}

    def _configure_launcher(self) -> None:
        if not self._has_own_environment:
            self.cluster_environment = launchers.better_environment(self)
            self._set_world_ranks()
        self._launcher = launchers.choose_launcher(self)

    @property
    def _launched(self) -> Training:
        if self.training is None:
            raise RuntimeError(
                "This process is not one of Fabric's ranks, or the model or optimizer is a copy. "
                "With ring_spawn and ring_fork, train inside the function that `launch` is given."
            )
        return self.training


class _Accumulation(_BackwardSyncControl):
    def __init__(self, strategy: FabricRingStrategy) -> None:
        self._strategy = strategy

    def no_backward_sync(
        self, module: nn.Module, enabled: bool = True
    ) -> AbstractContextManager[None]:
        return self._strategy._launched.step.accumulating() if enabled else nullcontext()
