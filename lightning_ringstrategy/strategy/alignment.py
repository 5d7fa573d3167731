"""When, during a `fit`, the replicas are made identical, and when that is checked."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lightning_ringstrategy.parallel.drift import DriftCheck
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.parallel.synchronizer import Synchronizer
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals


class Alignment:
    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        replicas: Replicas,
        synchronizer: Synchronizer,
        settings: TrainingSettings,
    ) -> None:
        self._trainer = trainer
        self._replicas = replicas
        self._synchronizer = synchronizer
        self._period = settings.aggregation.average_every
        self._broadcast_buffers = settings.broadcast_buffers
        self._drift = DriftCheck(replicas, settings.verify_every, sharded=settings.shard_optimizer)
        self._parameters_differ = False
        self.buffers_differ = False
        self.steps = 0  # of the optimizers
        patches.wrap(internals.call, "_call_callback_hooks", self._agree_around)

    def before_batch(self) -> None:
        self._replicas.adopt()
        if self._period is None:
            self._share_buffers()

    def after_step(self) -> None:
        self.steps += 1
        self._drift.stepped()
        if self._period is None:
            self._drift.check_if_due(next_chance=1)
            return
        self._parameters_differ = True
        if self.steps % self._period == 0:
            self.agree()
            self._drift.check_if_due(next_chance=self._period)

    def agree(self) -> None:
        """Makes the replicas identical, before anything looks at them."""
        if self._parameters_differ:
            self._parameters_differ = False
            self._synchronizer.average_parameters()
        self._share_buffers()

    def _agree_around(
        self, call: Callable[..., None], trainer: pl.Trainer, hook: str, *args: Any, **kwargs: Any
    ) -> None:
        """Wraps the callbacks' hooks, as the strategy's own come after the user's."""
        if trainer is self._trainer and hook in ("on_validation_start", "on_train_end"):
            self.agree()
            if hook == "on_train_end":
                self._drift.check()
        call(trainer, hook, *args, **kwargs)
        if trainer is self._trainer and hook in ("on_validation_epoch_start", "on_train_end"):
            # A callback that averages weights over time has just swapped in this rank's own.
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            swaps = any(
                isinstance(c, WeightAveraging | StochasticWeightAveraging) for c in callbacks
            )
            self._parameters_differ = swaps and self._period is not None
            self.buffers_differ = True
            self.agree()

    def _share_buffers(self) -> None:
        if self.buffers_differ and self._broadcast_buffers:
            self._replicas.share_buffers()
        self.buffers_differ = False
