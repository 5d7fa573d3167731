"""The training step, taken apart into the calls that a user's loop makes.

It is that of manual optimisation, without the exchanges that an ordinary loop does not need. No
rank is ever idle, and nothing communicates in a forward pass, so one rank may evaluate alone.
"""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_ringstrategy.parallel.aggregation import LocalSGD, LossOnly, Mean
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.gradients import Contribution
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.record import Agreement, Occasion
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.parallel.step import Batch, Step
from lightning_ringstrategy.parallel.updates import Updates
from lightning_ringstrategy.strategy.fabric.feed import Share


class LoopStep(Step):
    def __init__(
        self,
        replicas: Replicas,
        agreement: Agreement,
        settings: TrainingSettings,
        optimizers: Sequence[Optimizer],
    ) -> None:
        idle = IdleRanks(agreement.exchange, agreement.exchange.device)
        # With no random state to go by, every difference between the replicas counts as drift.
        super().__init__(replicas, agreement, idle, settings, lambda: optimizers, _ignore, _ignore)
        self.updates = _Updates(
            self.gradients,
            self.clipping,
            lambda: self.policy,
            idle,
            self._optimizers,
            _ignore,
            self.commit,
        )
        self._pruning_hook.remove()  # a global one, which would keep the models alive for good
        self.buffers.has_hooks = False
        self.is_started = False  # with the models and optimizers that there are now
        self.is_aligned = True
        self.has_begun = False  # since the last update
        self._unstepped: set[int] = set()  # optimizers, since the last backward pass
        self._has_plain_mean = type(settings.aggregation) in (Mean, LocalSGD, LossOnly)

    @property
    def steps_done(self) -> int:
        return self._committed

    def resume_at(self, steps_done: int) -> None:
        self._committed, self.is_started = steps_done, False

    def open(self, share: Share) -> None:
        """Fabric shows a batch to its strategy only at `backward`, when forward has run."""
        self._replicas.adopt_used(self._replicas.parameters())
        if not self.is_started:
            self.start(self._committed, manual=True)
        results = step_state.results
        batch = Batch(
            rows=share.rows, fraction=share.weight, number=1, window=1, closes_window=True
        )
        self.begin(batch, manual=True)
        step_state.results = results or []
        self.is_started = self.has_begun = True
        self.is_aligned = False

    def open_update(self, optimizer: Optimizer) -> None:
        """One backward pass may serve several optimizers, each of which commits a step."""
        self.gradients.weighed |= id(optimizer) in self._unstepped
        self._unstepped.discard(id(optimizer))

    def run_backward(self, own: Contribution, share: Share) -> None:
        self.open(share)
        self._unstepped.update(map(id, self._optimizers()))
        # A rank with no rows would find no gradient to clip, and so would not join the others.
        accumulates = self.is_accumulating and all(share.weights)
        stays_local = accumulates or not self.policy.reduces_gradients
        if stays_local and share.is_regular and self._has_plain_mean:
            self.gradients.backward_alone(own, share.rows)
            return
        # A pass that reduces is an automatic one: it need not wait for the weights first.
        asked = self.is_accumulating
        self.gradients.manual, self.is_accumulating = stays_local, accumulates
        try:
            sent = self.backward(own)
        finally:
            self.gradients.manual, self.is_accumulating = True, asked
        self.agree(sent)
        if not stays_local:
            self.buffers.before_forward(opens_epoch=False)
        self.buffers.differ = False
        if not self._optimizers():  # one that was not set up never commits
            self.updates.windows.clear()
            step_state.results = []

    def commit(self) -> None:
        if not self.policy.reduces_gradients:
            self._agreement.post(Occasion.BATCH_END)  # shows a lost rank, and one that trains more
            self.buffers.differ = True
        super().commit()
        self.has_begun = self.is_aligned = False
        step_state.results = []

    def align(self) -> None:
        """It communicates only if the ranks have trained since the last time."""
        if not self.is_aligned:
            self.is_aligned = self.buffers.differ = True
            self._agreement.catch_up()
            self.policy.finish()

    def align_to_save(self) -> None:
        self._agreement.agree(Occasion.CHECKPOINT)
        self.align()
        self.policy.before_save()


class _Updates(Updates):
    def _finish_gradients(self, optimizer: Optimizer) -> None:
        """The ranks need not ask each other about gradients that a backward pass has reduced."""
        gradients = self._gradients
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        with_one = [parameter for parameter in parameters if parameter.grad is not None]
        if not self._policy().reduces_gradients:
            self._policy().before_manual_update([])
        elif (
            with_one
            and all(map(gradients.is_from_backward, with_one))
            and len(gradients.undiverged(parameters)) == len(parameters)
        ):
            for parameter in with_one:
                del gradients._reduced[id(parameter)]
            self._clipping.note_reduced(with_one)  # a GradScaler has yet to unscale them
        else:
            super()._finish_gradients(optimizer)


def _ignore(*_: Any) -> None:
    pass
