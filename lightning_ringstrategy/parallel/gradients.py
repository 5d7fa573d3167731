"""Turns each rank's backward pass into its share of one global one.

A loss is scaled by its weight over the divisor, which depends on every rank's weight. So that
backward need not wait for those, it takes the divisor that is expected, and the mean is corrected
if the real one differs. Where that cannot be done, the weights go first.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.aggregation import Mean
from lightning_ringstrategy.parallel.compression import Compressor
from lightning_ringstrategy.parallel.device_numbers import read_later
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.gradient_hooks import HeldHooks
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.overflow import OverflowWatch
from lightning_ringstrategy.parallel.plan import Plan
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record
from lightning_ringstrategy.parallel.reducer import Reducer, Reduction, exclusive
from lightning_ringstrategy.parallel.replicas import SAME_MODEL, Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.parallel.window import Window

_IS_TRAINED, _GRADIENT = attrgetter("requires_grad"), attrgetter("grad")
_TENSOR_HOOKS = attrgetter("_backward_hooks")


@dataclass(frozen=True, kw_only=True)
class Contribution:
    """One rank's part in a backward pass."""

    loss: Tensor | None  # None if the rank skipped its batch
    output: Any  # for `LossAggregation.weight`
    backward: Callable[[float], None]  # runs backward on the loss times a factor
    loss_scale: Callable[[], float] | None = None  # GradScaler's; a call waits for the device


@dataclass(kw_only=True)
class Backward:
    """A backward pass, until the ranks have agreed on it."""

    plan: Plan
    window: Window
    last: bool  # of its window
    record: Record
    expected: float | None  # the divisor that scales the loss, unless the real one does
    records: list[Record] | None = None  # if the weights went first
    reduction: Reduction | None = None
    hooks: HeldHooks | None = None

    @property
    def correction(self) -> float:
        divisor = self.window.divisor
        factor = self.expected / divisor if self.expected and divisor else 1.0
        # The weights of unequal shares add up to the number of ranks only within rounding.
        return 1.0 if abs(factor - 1) < 1e-14 else factor


class _Trained(NamedTuple):
    """The trainable ones of `source`, kept from step to step."""

    source: dict[str, Tensor]
    flags: list[bool]
    named: dict[str, Tensor]
    ids: set[int]


class GradientSync:
    def __init__(
        self, replicas: Replicas, agreement: Agreement, idle: IdleRanks, settings: TrainingSettings
    ) -> None:
        self._replicas = replicas
        self._agreement = agreement
        self._idle = idle
        self._exchange = exchange = replicas.exchange
        self.rank = exchange.rank
        self._aggregation = settings.aggregation
        self._cap = settings.bucket_cap_mb * 2**20
        self.compressor = Compressor(replicas, settings.compression)
        self.reducer = Reducer(replicas.module, exchange, self._cap, self.compressor)
        self.overflows = OverflowWatch(agreement)
        self.fraction = 1.0  # this rank's rows, over an equal share of a full batch
        self.weight = 0.0  # this rank's, in the latest backward pass
        self.weighed = False  # this batch has had one
        self.are_shared = exchange.size > 1  # not under local SGD
        self.manual = False  # the user's code calls backward and steps the optimizers
        self.divisor: float | None = None  # of the last committed step
        self._latest_divisor: float | None = None
        self._agreed_plan = 0  # its digest
        # Parameters trained since the ranks last agreed on them, though they may be frozen by now.
        self._diverged: set[int] = set()
        self._trained = _Trained({}, [], {}, set())
        self._reduced: dict[int, Callable[[], Tensor | None]] = {}
        self._own_plan: Plan | None = None  # of the latest `backward_alone`
        agreement.parties.append(self)

    def check_plan(self) -> None:
        """At set-up. Each backward pass checks it again, as freezing changes it."""
        named = self._replicas.parameters()
        self._compare_plans(self.reducer.plan({k: p for k, p in named.items() if p.requires_grad}))

    def backward(
        self, own: Contribution, rows: Any, window: Window, *, last: bool, reduce: bool
    ) -> Backward:
        """`last` closes the window. Without `reduce`, gradients stay local until a later call."""
        self.compressor.follow_scale(own.loss_scale)
        self.overflows.scale = own.loss_scale
        named = self._replicas.parameters()
        self._replicas.adopt_used(named)
        plan = self.reducer.plan(self._diverge(named))
        record = Record(
            weight=self._weigh(own, rows),
            loss=0.0 if own.loss is None else read_later(own.loss.detach().sum()),
            plan=plan.digest,
            idle=step_state.idle,
        )
        hooks = HeldHooks(plan.parameters, self.reducer.hook_ids) if self.are_shared else None
        if hooks and hooks.any:
            record.holds_hooks, record.fired = True, hooks.fired
        else:
            hooks = None
        alone = reduce and window.is_empty and not self.manual
        expected = self._expected_divisor(own, plan) if alone else None
        current = Backward(
            plan=plan, window=window, last=last, record=record, expected=expected, hooks=hooks
        )

        record.needs_divisor = expected not in (None, self._exchange.size) and any(
            map(_TENSOR_HOOKS, plan.parameters)
        )
        if expected is None or record.needs_divisor or self._needs_weights_first(plan):
            record.reached = step_state.reached_from(own.loss)
            current.records = self._agree_on_weights(current)
            # An idle rank's hooks would find no gradient to clip, and so would not join the others.
            reduce |= self.are_shared and self.manual and self._idle.any
            reduce |= any(each.holds_hooks for each in current.records)
        with self._idle.user_code(), hooks.holding() if hooks else nullcontext():
            run = self._share_of_backward(own, current)
            if reduce and self._exchange.size > 1:
                current.reduction = self.reducer.reduce(plan, run)
            else:
                run()
        if reduce:
            self._diverged.clear()
        return current

    def backward_alone(self, own: Contribution, rows: Any) -> None:
        """Under local SGD, where the ranks' weights are known to add up to their number."""
        self.overflows.scale = own.loss_scale
        named = self._replicas.parameters()
        self._replicas.adopt_used(named)
        self._own_plan = self.reducer.plan(self._diverge(named))
        if isinstance(weight := self._weigh(own, rows), str):
            raise RingError(f"rank {self.rank} has no valid loss weight: {weight}", [self.rank])
        self.weight, self.weighed = weight, True
        if weight:
            own.backward(weight)

    def tell(self, record: Record, occasion: Occasion) -> None:
        if occasion is Occasion.BATCH_END and self._own_plan:
            record.plan = self._own_plan.digest

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        if occasion is Occasion.BATCH_END and len({record.plan for record in records}) > 1:
            assert self._own_plan is not None
            self._compare_plans(self._own_plan)

    def agree(self, current: Backward) -> list[Record]:
        """Leaves the global gradients in place, if they were to be reduced.

        Returns the records of the last exchange that it took.
        """
        reduction = current.reduction
        held = None if reduction is None else reduction.held
        if (records := current.records) is None:
            current.record.held = held
            records = self._agree_on_weights(current)
        if reduction is not None:
            early = any(record.held is None for record in records)
            if early:
                records = self._agree_on_gradients(reduction, current.record.fired)
            self._finish(reduction, records)
            if (correction := current.correction) != 1:
                gradients = map(_GRADIENT, current.plan.parameters)
                if means := [mean for mean in gradients if mean is not None]:
                    torch._foreach_mul_(means, correction)
            self._note_means(current.plan.parameters)
        return records

    def commit(self) -> None:
        self.divisor = self._latest_divisor or self.divisor

    def is_from_backward(self, parameter: Tensor) -> bool:
        """Whether a backward pass has reduced its gradient, under manual optimisation."""
        return parameter.grad is self._reduced.get(id(parameter), lambda: None)()

    def find_set_by_hand(self, parameters: list[Tensor], occasion: Occasion) -> list[Tensor]:
        """All of them, if any rank has a gradient that comes from no backward pass. Else none."""
        by_hand = (
            self._exchange.size > 1
            and not step_state.idle
            and any(
                p.grad is not None and not self.is_from_backward(p)
                for p in self.undiverged(parameters)
            )
        )
        for parameter in parameters:
            self._reduced.pop(id(parameter), None)
        is_mean = isinstance(self._aggregation, Mean)
        weight = 0.0 if step_state.idle else self.fraction if is_mean else 1.0
        own = Record(set_by_hand=by_hand, weight=weight)
        records = self._agreement.agree(occasion, own)
        if not (ranks := [rank for rank, record in enumerate(records) if record.set_by_hand]):
            return []
        if not (is_mean or self.weighed):
            raise RingError(
                "gradients were set by hand, so they can only be averaged: that needs "
                "loss_aggregation='mean'.",
                ranks,
            )
        # Those that a backward pass has left local carry their weight already.
        unweighted = self.undiverged(parameters)
        if not weight:
            for parameter in unweighted:
                parameter.grad = None
        elif (factor := weight * len(records) / sum(_valid_weights(records))) != 1:
            _scale_gradients(unweighted, factor)
        return parameters

    def undiverged(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Those whose gradients have had no local backward pass since they were last reduced."""
        return [parameter for parameter in parameters if id(parameter) not in self._diverged]

    def count_as_diverged(self, parameters: Iterable[Tensor]) -> None:
        self._diverged.update(map(id, parameters))

    def reduce_leftovers(self, also: Iterable[Tensor]) -> list[Tensor]:
        """Averages gradients that are still local, before they are used. Returns whose they are."""
        self.count_as_diverged(also)
        parameters = []
        if self._diverged and self._exchange.size > 1:
            plan = self.reducer.plan(self._only_diverged(self._replicas.parameters()))
            reduction, parameters = self.reducer.reduce(plan, lambda: None), plan.parameters
            self._finish(reduction, self._agree_on_gradients(reduction))
            self.compressor.note_means(parameters)
        self._diverged.clear()
        return parameters

    def trained(self) -> dict[str, Tensor]:
        """The parameters that an optimizer may be about to change."""
        named = self._replicas.parameters().items()
        return {name: p for name, p in named if p.requires_grad or id(p) in self._diverged}

    def forget_divergence(self) -> None:
        self._diverged.clear()

    def close(self) -> None:
        self.reducer.close()
        self.overflows.close()

    def _expected_divisor(self, own: Contribution, plan: Plan) -> float | None:
        """For a window of one batch. It is the same on every rank."""
        if self._exchange.size == 1:
            return None
        if isinstance(self._aggregation, Mean):
            return self._exchange.size
        # A poor guess could leave float16's range, or put a carried error to the wrong scale.
        delicate = own.loss_scale is not None or plan.has_float16 or self.compressor.carries_errors
        return None if delicate else self.divisor

    def _needs_weights_first(self, plan: Plan) -> bool:
        """The ranks may differ in this, as it changes only the order of calls and no arithmetic."""
        return (
            self._idle.any  # those ranks follow the others' backward pass
            or plan.digest != self._agreed_plan  # its buckets may not match the other ranks'
            or bool(step_state.results)  # with weight 0, it would have to pass gradients on
            or set(map(type, map(_GRADIENT, plan.parameters))) != {type(None)}  # earlier ones
        )

    def _agree_on_weights(self, current: Backward) -> list[Record]:
        records = self._agreement.agree(Occasion.BACKWARD, current.record)
        weights = _valid_weights(records)
        self.weight, self.weighed = weights[self.rank], True
        if any(record.plan != current.plan.digest for record in records):
            self._compare_plans(current.plan)
        self._agreed_plan = current.plan.digest
        if all(record.needs_divisor for record in records):
            current.expected = None
        rescale = current.window.add(weights, [r.loss for r in records], last=current.last)
        self._latest_divisor = current.window.divisor
        # Gradients from before this pass are to come through its correction unchanged.
        if current.reduction is None and (rescale := rescale / current.correction) != 1:
            _scale_gradients(current.plan.parameters, rescale)
        return records

    def _share_of_backward(self, own: Contribution, current: Backward) -> Callable[[], None]:
        """A rank of weight 0 must still meet the others in any collective inside backward."""
        if isinstance(weight := current.record.weight, float) and weight:
            divisor = current.expected or current.window.divisor
            assert divisor is not None
            return lambda: own.backward(weight * self._exchange.size / divisor)
        weighted = [record for record in current.records or () if record.weight]
        needed = sorted({index for record in weighted for index in record.reached})
        if needed and not step_state.idle:
            # The other ranks' losses depend on this one's data. Not from its own: 0 x NaN is NaN.
            results = [(step_state.results or [])[index] for index in needed]
            return lambda: torch.autograd.backward(results, list(map(torch.zeros_like, results)))
        if (current.records is None or weighted) and getattr(own.loss, "requires_grad", False):
            _discarding_gradients(current.plan.parameters, lambda: own.backward(0.0))
        return lambda: None

    def _agree_on_gradients(self, reduction: Reduction, fired: Sequence[int] = ()) -> list[Record]:
        own = Record(held=reduction.held, fired=fired, idle=step_state.idle)
        return self._agreement.agree(Occasion.GRADIENTS, own)

    def _finish(self, reduction: Reduction, records: list[Record]) -> None:
        self.overflows.note(self.reducer.finish(reduction, [r.held or 0 for r in records]))

    def _note_means(self, parameters: list[Tensor]) -> None:
        self.compressor.note_means(parameters)
        if self.manual:
            with_one = (parameter for parameter in parameters if parameter.grad is not None)
            self._reduced.update((id(p), weakref.ref(p.grad)) for p in with_one)

    def _diverge(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        """Counts the trainable ones as diverged, and returns all that are."""
        flags = list(map(_IS_TRAINED, named.values()))
        if named is not self._trained.source or flags != self._trained.flags:
            trained = dict(compress(named.items(), flags))
            self._trained = _Trained(named, flags, trained, set(map(id, trained.values())))
        self._diverged |= self._trained.ids
        if len(self._diverged) == len(self._trained.ids):
            return self._trained.named
        return self._only_diverged(named)

    def _only_diverged(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in named.items() if id(tensor) in self._diverged}

    def _weigh(self, own: Contribution, rows: Any) -> float | str:
        """The weight, or what is wrong with it: every rank is to raise that."""
        if own.loss is None:
            return 0.0
        try:
            weight = float(self._aggregation.weight(own.output, rows))
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            return f"{type(error).__name__}: {error}"
        weight *= self.fraction if isinstance(self._aggregation, Mean) else 1
        return weight if 0 <= weight < math.inf else f"it must be finite and >= 0; got {weight}"

    def _compare_plans(self, plan: Plan) -> None:
        self._agreement.exchange.compare(plan.entries, "the trainable parameters", SAME_MODEL)
        self._agreed_plan = plan.digest


def _valid_weights(records: list[Record]) -> list[float]:
    problems = {rank: r.weight for rank, r in enumerate(records) if isinstance(r.weight, str)}
    if problems:
        lines = (f"rank {rank} has no valid loss weight: {text}" for rank, text in problems.items())
        raise RingError("\n".join(lines), problems)
    return [float(record.weight) for record in records]


def _scale_gradients(parameters: list[Tensor], factor: float) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = exclusive(parameter.grad).mul_(factor)


def _discarding_gradients(parameters: list[Tensor], backward: Callable[[], None]) -> None:
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    backward()
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
