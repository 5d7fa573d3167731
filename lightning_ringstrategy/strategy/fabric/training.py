"""What one Fabric trains on one rank, from its launch on."""

import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from itertools import chain
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning.fabric import wrappers
from lightning.fabric.plugins import Precision
from lightning.fabric.utilities import rank_zero_info
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from lightning_ringstrategy.data.balancer import Balancer
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.launch.groups import Groups
from lightning_ringstrategy.parallel.batchnorm import portable_sync_batchnorm
from lightning_ringstrategy.parallel.compiled import splitting_graphs
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.gradients import Contribution
from lightning_ringstrategy.parallel.mismatch import expect_same
from lightning_ringstrategy.parallel.record import Agreement
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.profiling.recording import Recording
from lightning_ringstrategy.strategy.fabric.feed import Feed, Share
from lightning_ringstrategy.strategy.fabric.step import LoopStep

IGNORED = "_ddp_params_and_buffers_to_ignore"


class Training:
    """Its models count as one, so a backward pass through several still blocks once."""

    # Fabric has no end, so what changes the whole process belongs to the one that trained last.
    latest: ClassVar["Training | None"] = None

    def __init__(
        self, groups: Groups, device: torch.device, settings: TrainingSettings, precision: Precision
    ) -> None:
        self.device, self.precision, self._settings = device, precision, settings
        self.exchange = Exchange(groups.world, device)
        own = settings.shared() | {"precision": precision.precision}
        everyones = self.exchange.gather(list(map(repr, own.values())), "launches Fabric")
        for name, values in zip(own, zip(*everyones, strict=True), strict=True):
            expect_same(values, name, "Every rank needs the same value.")
        self._models = nn.Module()
        self._optimizers: list[Optimizer] = []
        self._replicas = Replicas(
            self._models, Exchange(groups.gradients(), device), self._optimized
        )
        agreement = Agreement(self.exchange)
        balancer = Balancer(agreement, settings, rank_zero_info)
        self.step = LoopStep(self._replicas, agreement, settings, self._optimizers)
        self.feed = Feed(self.exchange, balancer, self._models, self.step.align)
        self.restore_later: Callable[[], None] | None = None  # it needs the models to be set up
        self._swapped_layers = ExitStack()
        self._patches = Patches()
        self._shares_gradients = False  # when those were made

    def add_module(self, module: nn.Module) -> None:
        self.step.align()
        name = f"model_{len(list(self._models.children()))}"
        self._models.add_module(name, module)
        ignored = [f"{name}.{each}" for each in getattr(module, IGNORED, ())]
        setattr(self._models, IGNORED, [*getattr(self._models, IGNORED, ()), *ignored])
        self._replicas.adopt()
        buffers = self._replicas.buffers().items()
        self._replicas.copy(
            {key: x for key, x in buffers if key.startswith(f"{name}.")}, always=True
        )
        self._swapped_layers.enter_context(portable_sync_batchnorm(module))
        self.step.is_started = False
        step_state.results = step_state.results or []
        self._take_over()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)
        self._replicas.adopt()
        self.step.is_started = False

    @torch.compiler.disable
    def backward(self, loss: Tensor, weight: object, backward: Callable[[Tensor], None]) -> None:
        if self.step.local and not self._optimizers:
            raise RuntimeError(
                "Local SGD counts an optimizer's steps, so pass that to fabric.setup or "
                "fabric.setup_optimizers."
            )

        def scaled(factor: float) -> None:
            with torch.enable_grad():
                root = loss if factor == 1 else loss * factor
            backward(root)

        with self.feed.backward() as share:
            if (scaler := self._scaler()) and share.is_repeat:
                scaler.scale(loss)  # it starts with its first loss, and has to step here too
            own = Contribution(
                loss=None if share.is_repeat else loss,
                output={"loss": loss, "weight": weight},
                backward=scaled,
                loss_scale=scaler.get_scale if scaler else None,
            )
            self.restore_now()
            self.step.run_backward(own, share)
        self._take_over()

    @torch.compiler.disable
    def update(self, optimizer: Optimizer, step: Callable[..., Any], closure: Any) -> Any:
        def evaluate_and_step(evaluate: Callable[[], Any]) -> Any:
            if closure is not None:
                return step(closure=evaluate)
            evaluate()  # a GradScaler takes no closure
            return step()

        if not self.step.has_begun:  # gradients were set by hand, or a closure will make them
            self.restore_now()
            self.step.open(self.feed.take() if closure is None else Share())
            self._take_over()
        self.step.open_update(optimizer)
        result = self.step.updates.run(evaluate_and_step, optimizer, closure or (lambda: None))
        if scaler := self._scaler():  # it would remember clipping before a step that was skipped
            scaler._per_optimizer_states.pop(id(optimizer), None)
        return result

    def restore_now(self) -> None:
        restore, self.restore_later = self.restore_later, None
        if restore:
            restore()

    def _take_over(self) -> None:
        shares = self.step.gradients.are_shared
        if Training.latest is self and shares == self._shares_gradients:
            return
        if Training.latest is not None:
            Training.latest._patches.close()
        Training.latest, self._shares_gradients = self, shares
        _settle_at_exit()
        self._patches.wrap(clip_grad, "_group_tensors_by_device_and_dtype", _unless_empty)
        self._patches.wrap(wrappers, "_backward_hook", _only_if_accumulating)
        if self.feed.balancer.is_auto:
            recording = Recording(self._replicas.exchange)
            recording.start(self._patches, self.device, None)
            self._patches.callback(recording.recorder.stop)
            self.feed.balancer.clock = recording.work
        if shares:
            self.step.clipping.intercept(self._patches)
            if self._replicas.exchange.is_slow:
                self._patches.enter_context(splitting_graphs(self._settings.bucket_cap_mb * 2**20))

    def _scaler(self) -> Any:
        scaler = getattr(self.precision, "scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None

    def _optimized(self) -> Iterator[Tensor]:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return chain.from_iterable(group["params"] for group in groups)


def _only_if_accumulating(refuse: Callable[..., None], *args: Any) -> None:
    """A gradient penalty's `autograd.grad` leaves `.grad` alone, so it may pass us by."""
    if torch.autograd._is_checkpoint_valid():  # False in a pass that was given its inputs
        refuse(*args)


def _unless_empty(group: Callable[..., Any], lists: list[list[Tensor]]) -> Any:
    """Under local SGD a rank with no rows has no gradients, which `clip_grad_value_` refuses."""
    return group(lists) if lists[0] else {}


@cache
def _settle_at_exit() -> None:
    """Under local SGD a rank may be steps ahead of the others, which still need its messages."""

    def settle() -> None:
        latest = None if hasattr(sys, "last_value") else Training.latest  # set by an uncaught error
        if latest and latest.step.local and latest.exchange.group is dist.group.WORLD:
            with suppress(RingError):
                latest.step.align()

    atexit.register(settle)
