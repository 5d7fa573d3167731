"""The training step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import NotRequired, TypedDict

from lightning_ringstrategy.parallel.aggregation import LocalSGD, LossOnly, local_sgd_of
from lightning_ringstrategy.parallel.averager import Averager
from lightning_ringstrategy.parallel.buffers import BufferSync
from lightning_ringstrategy.parallel.catch_up import CatchUp
from lightning_ringstrategy.parallel.clipping import Clipping
from lightning_ringstrategy.parallel.drift import DriftCheck
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.gradients import Backward, Contribution, GradientSync
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.policies import AverageParameters, SyncPolicy
from lightning_ringstrategy.parallel.record import Agreement, Occasion
from lightning_ringstrategy.parallel.redraws import Pruning, Redraws
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.parallel.updates import Updates
from lightning_ringstrategy.parallel.window import Window


@dataclass(frozen=True, kw_only=True)
class Batch:
    """This rank's rows of a global batch, and where that batch stands."""

    rows: Any
    fraction: float = 1.0  # of an equal share of a full batch
    number: int  # within its epoch
    window: int  # how many batches an optimizer step accumulates
    closes_window: bool
    is_regular: bool = False  # every rank is known to have its full share of it


class Program(Protocol):
    """The user's code for one batch."""

    def forward(self) -> Any:
        """Gives the loss and its weight, in any form, or None. An idle rank leaves it out."""

    def backward(self, output: Any, reduce: Callable[[Contribution], None]) -> None:
        """Calls `reduce` amid its hooks, with cleared gradients if the batch opens a window."""

    def update(self, evaluate: Callable[[], None]) -> None:
        """Steps the optimizer, which first calls `evaluate`: once, or several times as in LBFGS."""


def train_step(step: "Step", batch: Batch, program: Program) -> None:
    """Batch, forward, backward, agree, update. Until `agree` returns, nothing lasting changes.

    Under manual optimisation the user's own code makes these calls, in its own order.
    """
    step.begin(batch)  # batch: this rank's rows, of which there may be none

    def evaluate() -> None:
        output = step.forward(program)  # forward: the user's code gives a loss and a weight
        program.backward(output, reduce)

    def reduce(own: Contribution) -> None:
        sent = step.backward(own)  # backward: buckets leave as they fill
        step.agree(sent)  # agree: the one blocking exchange, beside the last bucket

    if batch.closes_window:
        program.update(evaluate)  # update: the optimizer steps, and the step is committed
        step.commit()
    else:
        with step.accumulating():
            evaluate()


class StepState(TypedDict):
    """What earlier steps have taught. It decides how the next one rounds."""

    divisor: float | None
    steps: NotRequired[int]  # under local SGD, with those that `global_step` has not counted
    outer_momenta: NotRequired[dict[str, Tensor]]


class Step:
    """The parts of a step, and what they keep from one to the next.

    `on_loss` gets each committed step's global loss and weight.
    """

    def __init__(
        self,
        replicas: Replicas,
        agreement: Agreement,
        idle: IdleRanks,
        settings: TrainingSettings,
        optimizers: Callable[[], Sequence[Optimizer]],
        on_loss: Callable[[float, float], None],
        random_state: Callable[[], object],
    ) -> None:
        self._replicas = replicas
        self._agreement = agreement
        self._aggregation = settings.aggregation
        self._on_loss = on_loss
        self._idle = idle
        self._optimizers = optimizers
        self._catch_up = CatchUp(replicas, idle, optimizers)
        self.gradients = GradientSync(replicas, agreement, idle, settings)
        self.buffers = BufferSync(replicas, settings.broadcast_buffers)
        self._drift = drift = DriftCheck(replicas, agreement, settings)
        pruning = Pruning(replicas)
        redraws = Redraws(agreement.exchange, self.buffers, drift, random_state)
        parts = self.gradients, self.buffers, drift, pruning, redraws
        self.policy = self._synchronous = SyncPolicy(*parts)
        self.local: AverageParameters | None = None  # which takes over after its warm-up
        if options := local_sgd_of(settings.aggregation):
            codec, cap = settings.compression, settings.bucket_cap_mb * 2**20
            averager = Averager(replicas.exchange, options, codec, cap, self.gradients.overflows)
            self.local = AverageParameters(
                *parts, options=options, averager=averager, replicas=replicas
            )
        self.must_wait = True  # some code needs each step's records before the next
        self._pruning_hook = pruning.watching()
        self.clipping = Clipping(replicas, agreement, idle, self.gradients)
        self.updates = Updates(
            self.gradients,
            self.clipping,
            lambda: self.policy,
            idle,
            optimizers,
            self._catch_up_to_update,
            self.commit,
        )
        self._batch = Batch(rows=None, number=0, window=1, closes_window=True)
        self._window: Window | None = None
        self.is_accumulating = False
        self._committed = 0  # optimizer steps
        self._loaded_steps: int | None = None
        self._collectives = 0  # the user's, as this batch began
        self._cleanup = ExitStack()
        # Goes around calls that communicate once a step has been applied.
        self.late_calls: Callable[[], AbstractContextManager[object]] = nullcontext
        self._choose_policy()

    @property
    def posts(self) -> bool:
        """Whether a batch's record leaves at its end, and is heard some batches later."""
        local = self.local if self.policy is self.local else None
        if local is None or self.must_wait or self.gradients.manual:
            return False
        is_rare = local.options.average_every > 1 or local.options.overlap > 0
        return is_rare and type(self._aggregation) in (LocalSGD, LossOnly)

    @property
    def warm_up_has_ended(self) -> bool:
        """Then the next batch begins by making the replicas identical."""
        return self.policy is not self.local and self._is_warm()

    def start(self, steps_done: int, *, manual: bool) -> None:
        """Once the optimizers exist and a checkpoint has been restored."""
        self.gradients.check_plan()
        (self.local or self.policy).start(self._optimizers())
        self._committed, self.gradients.manual = self._loaded_steps or steps_done, manual
        self._loaded_steps = None
        self._choose_policy()
        self._cleanup.close()
        self._cleanup.enter_context(self.updates.watching(self._optimizers()))

    def begin(self, batch: Batch, *, manual: bool = False) -> None:
        self._batch, self.gradients.manual, self.gradients.weighed = batch, manual, False
        self.gradients.fraction = batch.fraction
        if batch.number % batch.window == 0:
            self._window = None
        self._replicas.adopt()
        if self.warm_up_has_ended:
            self.policy.finish()
            self.policy.after_hooks()
            self.gradients.compressor.drop()
            self._choose_policy()
        self._collectives = step_state.collectives
        self.policy.before_forward(opens_epoch=batch.number == 0)
        if self._idle.any and self.policy.reduces_gradients:
            self._drift.check()  # or catching up would hide it
        step_state.results = []

    def forward(self, program: Program) -> Any:
        with self._idle.user_code():
            output = None if step_state.idle else program.forward()
        self.catch_up()
        return output

    def catch_up(self) -> None:
        """Gives idle ranks what the user's code has changed on the others."""
        self._catch_up.settings()
        if self.policy.reduces_gradients:
            self._catch_up.tensors(all_buffers=self.buffers.enabled)

    def backward(self, own: Contribution) -> Backward | None:
        """None if there is nothing to agree on."""
        manual, reduces = self.gradients.manual, not self.is_accumulating
        is_quiet = self._collectives == step_state.collectives and not self._idle.any
        # An epoch's first batch waits, so that a mistake on any rank shows before an update.
        if self.posts and self._batch.is_regular and self._batch.number and is_quiet:
            self.gradients.backward_alone(own, self._batch.rows)
            self.buffers.differ = True
            return None
        if manual and self._idle.any:
            self._catch_up.settings()
            self._catch_up_gradients(self._replicas.parameters().values())
        # Under manual optimisation only the user knows the window, so each call is its own.
        last = manual or reduces
        window = self._window or Window(self._aggregation, self._batch.window)
        self._window = None if last else window
        reduce = reduces and self.policy.reduces_gradients
        sent = self.gradients.backward(own, self._batch.rows, window, last=last, reduce=reduce)
        self.buffers.differ |= reduces
        if reduce and not manual:
            self.buffers.send()
        return sent

    def agree(self, sent: Backward | None) -> None:
        if sent is None:
            return
        records = self.gradients.agree(sent)
        self.buffers.receive(usable=not any(record.idle for record in records))
        if sent.last:
            self.updates.windows.append(sent.window)
        if sent.hooks:
            sent.hooks.run(record.fired for record in records)
        if not self.gradients.manual:
            step_state.results = []  # for a line search's next trial

    def commit(self) -> None:
        """Does nothing unless an optimizer has stepped since the last call."""
        if (windows := self.updates.take()) is None:
            return
        self._committed += 1
        self.gradients.commit()
        with self.late_calls():
            self.policy.after_update(self._committed)
        if weight := sum(window.weight for window in windows):
            self._on_loss(sum(window.loss for window in windows), weight)

    def end_manual(self) -> None:
        """Shows that no rank has left out a call, and carries what the step has logged."""
        if self._idle.any:
            self._catch_up_to_update(list(self._replicas.parameters().values()))
        self._agreement.agree(Occasion.STEP_END)

    def end_batch(self) -> None:
        """After the user's hooks, so that the record has what they logged and decided."""
        if self.posts:
            self._agreement.post(Occasion.BATCH_END)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Gradients stay on their rank until a backward pass outside it."""
        before, self.is_accumulating = self.is_accumulating, True
        try:
            yield
        finally:
            self.is_accumulating = before

    def state_dict(self) -> StepState:
        state = StepState(divisor=self.gradients.divisor)
        if self.local:
            state["steps"] = self._loaded_steps or self._committed
        if self.local and (momenta := self.local.averager.momenta):
            state["outer_momenta"] = {name: x.to("cpu", copy=True) for name, x in momenta.items()}
        return state

    def load_state_dict(self, state: StepState) -> None:
        self.gradients.divisor = state["divisor"]
        if self.local:
            self._loaded_steps = state.get("steps")
            momenta = state.get("outer_momenta", {})
            self.local.averager.momenta = {name: x.clone() for name, x in momenta.items()}

    def close(self) -> None:
        self._cleanup.close()
        self._pruning_hook.remove()
        self.gradients.close()
        step_state.results = None

    def _is_warm(self) -> bool:
        return self.local is not None and self._committed >= self.local.options.warm_up

    def _choose_policy(self) -> None:
        self.policy = self.local if self.local and self._is_warm() else self._synchronous
        self.gradients.are_shared = (
            self.policy.reduces_gradients and self._replicas.exchange.size > 1
        )

    def _catch_up_to_update(self, parameters: list[Tensor]) -> None:
        if self._idle.any:
            self.catch_up()
            self._catch_up_gradients(parameters)

    def _catch_up_gradients(self, parameters: Iterable[Tensor]) -> None:
        if self.policy.reduces_gradients:
            self._catch_up.gradients(self.gradients.undiverged(parameters))
        elif self._idle.here:
            for parameter in parameters:
                parameter.grad = None
