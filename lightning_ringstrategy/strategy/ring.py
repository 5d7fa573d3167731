"""The strategy. It wires collaborators into Lightning, and does little itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from inspect import signature
from itertools import chain
from os import PathLike
from typing import Any, Literal

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from lightning_ringstrategy.backend.group import NAME
from lightning_ringstrategy.checkpoint.files import default_io
from lightning_ringstrategy.launch import elastic
from lightning_ringstrategy.launch.groups import Groups
from lightning_ringstrategy.launch.rank_states import this_rank
from lightning_ringstrategy.launch.signals import AgreedSignals, stopped_together
from lightning_ringstrategy.options import (
    RingOptions,
    choice,
    flag,
    given,
    refuse_stray_variables,
    resolve,
    unknown_option,
)
from lightning_ringstrategy.parallel.aggregation import LossAggregation, resolve_aggregation
from lightning_ringstrategy.parallel.batchnorm import portable_sync_batchnorm
from lightning_ringstrategy.parallel.exchange import Exchange, float64_device
from lightning_ringstrategy.parallel.mismatch import expect_same
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.profiling import Profiling
from lightning_ringstrategy.strategy import allocator
from lightning_ringstrategy.strategy.failure import FailureReport
from lightning_ringstrategy.strategy.loops.evaluation import UnpaddedEvaluation
from lightning_ringstrategy.strategy.loops.launchers import (
    Launcher,
    choose_launcher,
    follow_launcher,
    is_beside_job,
    is_single,
)
from lightning_ringstrategy.strategy.loops.logging import NamedLogging
from lightning_ringstrategy.strategy.loops.prepare_data import keep_gloo_out
from lightning_ringstrategy.strategy.loops.replay import ReplayedTraining
from lightning_ringstrategy.strategy.resume.checkpoints import Checkpoints
from lightning_ringstrategy.strategy.sharding import ShardedOptimizers
from lightning_ringstrategy.strategy.training import Training, scaled

_NAMES = {"ring": "popen", "ring_spawn": "spawn", "ring_fork": "fork", "ring_notebook": "fork"}
_NEEDLESS = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")
_NO_HOOKS = "the ring has no DDP hooks. To send fewer bytes, use compression or loss_only"
_REFUSED = {
    "ddp_comm_state": _NO_HOOKS,
    "ddp_comm_hook": _NO_HOOKS,
    "ddp_comm_wrapper": _NO_HOOKS,
    "model_averaging_period": "for loss_only, pass loss_aggregation=LossOnly(average_every=k)",
}


class RingStrategy(DDPStrategy):
    """Data-parallel training, with gradients reduced in buckets over the native ring.

    Args:
        bucket_cap_mb: A bucket closes before the tensor that would take it over this many MiB.
        transport: "auto", "shm" or "tcp".
        topology: "auto", "ring", "bidirectional" or "hierarchical".
        interfaces: Names or subnets of the cables to use together. Else the fastest that works.
        port_range: The ports to listen on, as in "29600-29700".
        advertise: The name or address that peers dial, for a host behind NAT.
        trust_network: Whether hosts meet with no secret, so that anyone who reaches them can join.
        compression: None, "bf16", "fp16" or "int8", for gradients on TCP links.
        loss_aggregation: "mean", "sum", "samples", "weighted", "loss_only" or a LossAggregation.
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
        bucket_cap_mb: float = 25,
        transport: str | None = None,
        topology: str | None = None,
        interfaces: Sequence[str] | None = None,
        port_range: str | None = None,
        advertise: str | None = None,
        trust_network: bool | None = None,
        compression: str | None = None,
        loss_aggregation: str | LossAggregation = "mean",
        shard_optimizer: bool = False,
        keep_freed_memory: bool = True,
        timeout: float | timedelta | None = None,
        peer_timeout: float | timedelta | None = None,
        verify_every: int = 100,
        log_stats: bool = False,
        trace_path: str | PathLike[str] | None = None,
        broadcast_buffers: bool = True,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **ddp_arguments: Any,
    ) -> None:
        _check_ddp_arguments(ddp_arguments)
        refuse_stray_variables(signature(RingStrategy).parameters)
        self._options = RingOptions(
            transport=transport,
            topology=topology,
            interfaces=interfaces,
            port_range=port_range,
            advertise=advertise,
            trust_network=trust_network,
            timeout=timeout,
            peer_timeout=peer_timeout,
        )
        self._aggregation = resolve_aggregation(loss_aggregation)
        self._settings = TrainingSettings(
            bucket_cap_mb=bucket_cap_mb,
            compression=compression,
            aggregation=self._aggregation,
            shard_optimizer=shard_optimizer,
            verify_every=verify_every,
            broadcast_buffers=broadcast_buffers,
        )
        self._keep_freed_memory = flag("keep_freed_memory", keep_freed_memory)
        self._profiling = Profiling(log_stats=log_stats, trace_path=trace_path)
        backend = _check_backend(process_group_backend or NAME, self._options, compression)
        methods = ("popen", "spawn", "fork", "forkserver")
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=backend,
            start_method=choice("start_method", start_method, methods),  # type: ignore[arg-type]
        )
        self._checkpoints = Checkpoints()
        self._is_untrained_copy = False  # in the parent of spawned ranks whose run has raised
        # These last for one run. Between runs the strategy can be pickled.
        self._patches: Patches | None = None
        self._groups: Groups | None = None
        self._training: Training | None = None
        self._evaluation: UnpaddedEvaluation | None = None
        self._failure: FailureReport | None = None
        self._signals: AgreedSignals | None = None
        self._logging: NamedLogging | None = None
        self._replay: ReplayedTraining | None = None

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, start_method in _NAMES.items():
            description = f"Ring strategy with `start_method` {start_method!r}"
            strategy_registry.register(
                name, cls, description, override=True, start_method=start_method
            )

    @property
    def root_device(self) -> torch.device:
        """A launcher may start more ranks than `devices` names. They then share those."""
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def checkpoint_io(self) -> CheckpointIO:
        self._checkpoint_io = default_io(self._checkpoint_io)
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def _configure_launcher(self) -> None:
        self._launcher = choose_launcher(self)

    def set_world_ranks(self) -> None:
        if not is_beside_job(self):  # it sets `rank_zero_only.rank`
            super().set_world_ranks()

    def setup_distributed(self) -> None:
        if not is_single(self):
            reset_seed()
        self.set_world_ranks()
        assert self.cluster_environment is not None
        assert self.lightning_module is not None
        backend = self._get_process_group_backend()
        elastic.check_launch()
        self._end_run()
        self._groups = Groups(self.cluster_environment, backend, self._options, self.root_device)
        self._patches = patches = Patches()
        trainer = self.lightning_module.trainer
        exchange = self._exchange(self._groups.world)
        self._failure = FailureReport(patches, trainer)
        follow_launcher(self, exchange)
        keep_gloo_out(patches, self._groups.world)
        # Before the `setup` hooks, which may already ask for the number of batches.
        self._logging = logging = NamedLogging(patches, trainer, exchange)
        self._evaluation = UnpaddedEvaluation(patches, trainer, exchange, logging)
        buffers = self._settings.broadcast_buffers
        self._replay = ReplayedTraining(patches, trainer, exchange, broadcast_buffers=buffers)
        self._checkpoints.start_run(patches, trainer, exchange, self._replay)
        timeout, can_go_back = resolve(self._options).timeout, self._checkpoints.can_go_back
        self._signals = AgreedSignals(patches, trainer, exchange, timeout, can_go_back)

    def setup(self, trainer: pl.Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            return super().setup(trainer)
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        assert self._groups is not None
        Replicas(self.model, self._exchange(self._groups.world)).start()
        self.setup_precision_plugin()

    def configure_ddp(self) -> None:
        assert self.lightning_module is not None
        assert self._patches is not None
        assert self._groups is not None
        module = self.lightning_module
        exchange = self._exchange(self._groups.gradients())
        _check_agreement(exchange, module.trainer, self._settings)
        if self._keep_freed_memory and self.root_device.type == "cpu":
            allocator.keep_freed_memory()
        self.optimizers = []  # those of an earlier fit
        replicas = Replicas(module, exchange, self._optimized_parameters)
        replicas.start()
        self._profiling.watch(self._patches, module.trainer, exchange, self._settings)
        self._patches.enter_context(portable_sync_batchnorm(module))
        self._training = Training(self._patches, module.trainer, replicas, exchange, self._settings)
        if self._settings.shard_optimizer:
            assert self._failure is not None
            ShardedOptimizers(
                self._patches,
                module.trainer,
                replicas,
                self._failure,
                self._settings,
                self._groups,
            )
        assert self._logging is not None
        assert self._replay is not None
        parts = self._training, self._logging, self._replay
        self._checkpoints.start_fit(self._patches, module.trainer, replicas, self._settings, *parts)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._training is not None
        return self._training.step(partial(super().training_step, *args, **kwargs), args[0])

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        weight = kwargs.pop("weight", None)
        if self._training is None:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        module, precision = self.lightning_module, self.precision_plugin
        assert module is not None
        loss = precision.pre_backward(closure_loss, module)

        def run(factor: float) -> None:
            precision.backward(scaled(loss, factor), module, optimizer, *args, **kwargs)

        # Between these two, so that `on_after_backward` sees reduced gradients.
        self._training.backward(closure_loss, run, weight)
        return precision.post_backward(loss, module)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with Patches() as patches:
            if self._training is not None:
                patches.set(self._training, "accumulating", True)
            yield

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        step = super().optimizer_step

        def run(evaluate: Callable[[], Any]) -> Any:
            return step(optimizer, evaluate, model, **kwargs)

        if self._training is None:
            return run(closure)
        return self._training.optimizer_step(run, optimizer, closure)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not is_single(self):
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if is_single(self) else super().broadcast(obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if group is None and is_single(self):
            return (tensor if sync_grads else tensor.detach()).unsqueeze(0).clone()
        return super().all_gather(tensor, group, sync_grads)

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """In place, except that the mean of integers is a new tensor of floats."""
        if not isinstance(tensor, Tensor) or not dist.is_initialized():
            return tensor
        if group is None and is_single(self):
            return tensor
        if isinstance(reduce_op, str):
            name = reduce_op.upper()
            reduce_op = getattr(dist.ReduceOp, "AVG" if name == "MEAN" else name)
        if reduce_op != dist.ReduceOp.AVG:
            dist.all_reduce(tensor, dist.ReduceOp.SUM if reduce_op is None else reduce_op, group)
            return tensor
        if tensor.is_floating_point() or tensor.is_complex():
            dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
            return tensor
        total = tensor.to(float64_device(tensor.device)).double()
        dist.all_reduce(total, dist.ReduceOp.AVG, group)
        return total.to(torch.get_default_dtype()).to(tensor.device)

    def on_train_start(self) -> None:
        assert self._training is not None
        assert self.lightning_module is not None
        self._training.start()
        self._checkpoints.start_training(self.lightning_module.trainer)
        if not is_single(self):
            this_rank.start_training(self.lightning_module.trainer, self._settings.shard_optimizer)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._training is not None and self._aggregation.average_every is not None:
            assert self._failure is not None
            if self._failure.in_step():
                self._training.alignment.agree()
        return super().lightning_module_state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        # The parent of spawned ranks has a module with no Trainer.
        if trainer := getattr(self.lightning_module, "_trainer", None):
            in_step = self._failure is None or self._failure.surely_in_step()
            self._checkpoints.complete(checkpoint, trainer, in_step=in_step)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def on_exception(self, exception: BaseException) -> None:
        self._report(exception)

    def teardown(self) -> None:
        self._end_run()
        super().teardown()
        self._is_untrained_copy = False
        if not is_single(self):
            this_rank.end_run()
        if isinstance(self.launcher, Launcher):
            self.launcher.end_run()

    def _report(self, error: BaseException) -> None:
        """Our launchers call it before any `on_exception` hook."""
        if self._failure is None or self._failure.made:
            return
        if self._signals is not None:
            self._signals.stand_down()
        if self._evaluation is not None:
            self._evaluation.explain(error)
        assert self.lightning_module is not None
        self._failure.agreed = stopped_together(error, self.lightning_module.trainer)
        self._failure.make(error)
        self._checkpoints.rescue(error, self.lightning_module.trainer)

    def _end_run(self) -> None:
        if self._patches is not None:
            self._patches.close()
        if self._groups is not None:
            self._groups.close(failed=self._failure is not None and self._failure.made)
        self._patches = self._training = self._evaluation = self._failure = self._signals = None
        self._logging = self._replay = self._groups = None

    def _exchange(self, group: dist.ProcessGroup | None) -> Exchange:
        assert group is not None
        return Exchange(group, self.root_device)

    def _optimized_parameters(self) -> Iterator[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return chain.from_iterable(group["params"] for group in groups)


def _check_agreement(exchange: Exchange, trainer: pl.Trainer, settings: TrainingSettings) -> None:
    own = settings.shared() | {
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "precision": trainer.precision,
    }
    everyones = exchange.gather([repr(value) for value in own.values()])
    for name, values in zip(own, zip(*everyones, strict=True), strict=True):
        expect_same(values, name, "Every rank needs the same value.")


def _check_backend(name: str, options: RingOptions, compression: str | None) -> str:
    backends = [known for known in dist.Backend.backend_list if known != "undefined"]
    backend = choice("process_group_backend", name, backends)
    for option, value in (given(options) | {"compression": compression}).items():
        if backend != NAME and value is not None and option not in ("timeout", "trust_network"):
            raise ValueError(
                f"{option} applies to the ring, not to process_group_backend={backend!r}"
            )
    return backend


def _check_ddp_arguments(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name in _REFUSED:
            if value is not None:
                raise ValueError(f"RingStrategy does not take {name}: {_REFUSED[name]}.")
        elif name not in _NEEDLESS:
            valid = signature(RingStrategy).parameters.keys() - {"ddp_arguments"}
            raise unknown_option("RingStrategy", name, [*valid, *_NEEDLESS])
