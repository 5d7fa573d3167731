"""Sync policies: what the ranks exchange, and when their replicas are identical."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_ringstrategy.parallel.aggregation import LocalSGD
from lightning_ringstrategy.parallel.averager import Averager
from lightning_ringstrategy.parallel.buffers import BufferSync
from lightning_ringstrategy.parallel.drift import DriftCheck
from lightning_ringstrategy.parallel.gradients import GradientSync
from lightning_ringstrategy.parallel.record import Occasion
from lightning_ringstrategy.parallel.redraws import Pruning, Redraws
from lightning_ringstrategy.parallel.replicas import Replicas


class SyncPolicy:
    """Synchronous training: gradients are averaged at every step, so the replicas never part."""

    # If not, each rank has optimizer state and buffers of its own, and steps change them unshared.
    reduces_gradients = True

    def __init__(
        self,
        gradients: GradientSync,
        buffers: BufferSync,
        drift: DriftCheck,
        pruning: Pruning,
        redraws: Redraws,
    ) -> None:
        self._gradients = gradients
        self._buffers = buffers
        self._drift = drift
        self._pruning = pruning
        self._redraws = redraws

    def start(self, optimizers: Sequence[Optimizer]) -> None:
        """Refuses what the policy cannot train."""

    def before_forward(self, *, opens_epoch: bool) -> None:
        self._pruning.share()
        self._buffers.before_forward(opens_epoch=opens_epoch)

    def before_manual_update(self, set_by_hand: list[Tensor]) -> list[Tensor]:
        """Returns the parameters whose gradients it has reduced."""
        return self._gradients.reduce_leftovers(set_by_hand)

    def skips(self, parameters: Callable[[], list[Tensor]]) -> bool:
        """Whether this rank leaves out an optimizer's step that others may take."""
        return False

    def after_update(self, steps: int) -> None:
        self._drift.stepped()
        self._drift.check_if_due(next_chance=1)

    def align(self) -> None:
        """Makes the replicas identical, before anything looks at them."""
        self._buffers.share()
        self.before_hooks()

    def before_hooks(self) -> None:
        """Those outside the training batches."""
        self._pruning.share()
        self._redraws.begin()

    def after_hooks(self) -> None:
        self._pruning.share()
        self._redraws.end()

    def after_last_hooks(self) -> None:
        """In those, one rank may have rebuilt its model alone, for export."""
        if self._pruning.is_alike():
            self.after_hooks()

    def realign(self, *, swapped: bool) -> None:
        """After hooks that may have `swapped` in this rank's average of its weights over time."""
        self._buffers.differ = True
        if self._pruning.is_alike():  # as in `after_last_hooks`
            self.align()

    def before_save(self) -> None:
        """A checkpoint is not made of replicas that differ."""
        self._pruning.share()
        self._redraws.share(Occasion.CHECKPOINT.value)
        self._drift.compare(Occasion.CHECKPOINT)

    def finish(self) -> None:
        self.align()
        self._drift.check()


class AverageParameters(SyncPolicy):
    """Local SGD: each rank follows its own gradient, and parameters are averaged now and then."""

    reduces_gradients = False

    def __init__(
        self, *parts: Any, options: LocalSGD, averager: Averager, replicas: Replicas
    ) -> None:
        super().__init__(*parts)
        self._replicas = replicas
        self.options = options
        self.averager = averager
        self._apart = False

    def start(self, optimizers: Sequence[Optimizer]) -> None:
        if any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
            raise ValueError("LBFGS needs the same gradient on every rank; drop average_every")
        if self._gradients.rank == 0:
            warnings.warn(
                "This is not synchronous training: each rank follows its own gradient, and the "
                f"parameters are averaged every {self.options.average_every} steps (local SGD). "
                "Use loss_aggregation='mean' to compute what one process would.",
                stacklevel=1,
            )

    def before_forward(self, *, opens_epoch: bool) -> None:
        """Buffers stay on their rank until the ranks next have one model."""
        self._pruning.share()
        if self.averager.has_anchors and not self.averager.is_tracking:
            self._drift.follow_rank_0()  # a mean of changes would never even out what a hook drew
        self.averager.track(self._gradients.trained())

    def before_hooks(self) -> None:
        """The next plain average evens out what they change. Any other would distort it."""
        self._pruning.share()
        if self.averager.has_anchors or self.options.overlap:
            self._settle()

    def before_manual_update(self, set_by_hand: list[Tensor]) -> list[Tensor]:
        self._gradients.count_as_diverged(set_by_hand)
        self.averager.track(self._gradients.trained())
        return []

    def skips(self, parameters: Callable[[], list[Tensor]]) -> bool:
        self.averager.track(self._gradients.trained())
        # It may have skipped its batch, and GradScaler asserts that there is a gradient.
        return all(parameter.grad is None for parameter in parameters())

    def after_update(self, steps: int) -> None:
        self._drift.stepped()
        self._apart = True
        if self.options.overlap:
            self.averager.step(steps)
        elif steps % self.options.average_every == 0:
            self.align()
            self._drift.check_if_due(next_chance=self.options.average_every)

    def align(self) -> None:
        self._settle()
        super().align()

    def realign(self, *, swapped: bool) -> None:
        if swapped:
            self.averager.average_plainly(self._gradients.trained())
        super().realign(swapped=swapped)

    def before_save(self) -> None:
        self._pruning.share()

    def _settle(self) -> None:
        if self._apart:
            self._apart = False
            self.averager.settle(self._replicas.parameters())
            self._gradients.forget_divergence()
