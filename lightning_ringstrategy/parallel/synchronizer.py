"""Turns each rank's backward pass into its share of one global one."""

import math
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.compression import Compressor
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.overflow import OverflowWatch
from lightning_ringstrategy.parallel.plan import plan_buckets
from lightning_ringstrategy.parallel.reducer import Plan, Reducer, exclusive
from lightning_ringstrategy.parallel.replicas import SAME_MODEL, Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.parallel.window import Window

T = TypeVar("T")

_IS_TRAINED = attrgetter("requires_grad")


@dataclass(frozen=True, kw_only=True)
class Contribution:
    """One rank's part in a backward pass."""

    loss: Tensor | None  # None if the rank skipped its batch
    output: Any  # this and the batch go to `LossAggregation.weight`
    batch: Any
    backward: Callable[[float], None]  # runs backward on the loss times a factor


class _Trained(NamedTuple):
    """The trainable ones of `source`, kept from step to step."""

    source: dict[str, Tensor]
    flags: list[bool]
    named: dict[str, Tensor]
    ids: set[int]


class Synchronizer:
    def __init__(self, replicas: Replicas, exchange: Exchange, settings: TrainingSettings) -> None:
        self._replicas = replicas
        self._exchange = exchange
        self._aggregation = settings.aggregation
        self._cap = settings.bucket_cap_mb * 2**20
        self._compressor = Compressor(exchange, settings.compression)
        self._overflows = OverflowWatch(exchange.rank)
        self._reducer = Reducer(
            replicas.module,
            exchange,
            cap=self._cap,
            compressor=self._compressor,
            overflows=self._overflows,
        )
        # Parameters trained since the ranks last agreed on them, though they may be frozen by now.
        self._diverged: set[int] = set()
        self._trained = _Trained({}, [], {}, set())
        self.manual = False  # `set_by_hand` will be asked
        self._reduced: dict[int, Callable[[], Tensor | None]] = {}

    @property
    def local(self) -> bool:
        """Whether gradients stay on their rank."""
        return self._aggregation.average_every is not None

    def check_plan(self) -> None:
        """At set-up. Each backward pass checks it again, as freezing changes it."""
        named = self._replicas.parameters()
        self._compare_plans(self._reducer.plan({k: p for k, p in named.items() if p.requires_grad}))

    def follow_scale(self, scale: float | None) -> None:
        """Takes GradScaler's factor, if there is one, before each backward pass."""
        self._compressor.follow_scale(scale)
        self._overflows.scale = scale

    def backward(self, own: Contribution, window: Window, *, last: bool, reduce: bool) -> None:
        """`last` closes the window. Without `reduce`, gradients stay local until a later call."""
        named = self._replicas.parameters()
        self._replicas.adopt_used(named)
        plan = self._reducer.plan(self._diverge(named))

        # Weights go first and apart: a bucket's dtype could not hold them exactly.
        loss = 0.0 if own.loss is None else float(own.loss.detach().sum())
        notes = self.meet("calls backward", (self._weigh(own), loss, plan.digest))
        weights, losses, digests = zip(*notes, strict=True)
        _check_weights(weights)
        if len(set(digests)) > 1:
            self._compare_plans(plan)
        factors, rescale = window.add(weights, losses, last=last)
        if rescale != 1:
            for parameter in plan.parameters:
                if parameter.grad is not None:
                    parameter.grad = exclusive(parameter.grad).mul_(rescale)

        run = self._share_of_backward(own, factors, plan.parameters)
        reduce = reduce and not self.local
        with self._reducer.reducing(plan) if reduce else nullcontext():
            run()
        if reduce:
            self._settle(plan.parameters)

    def meet(self, doing: str, note: T) -> list[T]:
        """Every rank's note, once it is certain that all are `doing` the same."""
        return self._exchange.gather(
            note,
            doing,
            "Under manual optimisation every rank must make the same backward calls and optimizer "
            "steps. To leave a rank's loss out, give it weight 0 with loss_aggregation='weighted'.",
        )

    def set_by_hand(self, parameters: list[Tensor]) -> bool:
        """Whether any gradient comes from no backward pass since the last call that named it."""
        ours = [self._reduced.pop(id(parameter), lambda: None)() for parameter in parameters]
        return any(
            parameter.grad is not None
            and parameter.grad is not gradient
            and id(parameter) not in self._diverged
            for parameter, gradient in zip(parameters, ours, strict=True)
        )

    def reduce_leftovers(self, also: Iterable[Tensor] = ()) -> None:
        """Averages gradients that are still local, before an optimizer uses them."""
        self._diverged.update(map(id, also))
        if self._diverged and not self.local:
            plan = self._reducer.plan(self._only_diverged(self._replicas.parameters()))
            with self._reducer.reducing(plan):
                pass
            self._diverged.clear()
            self._compressor.note_means(plan.parameters)

    def after_step(self) -> None:
        """After an optimizer's step, while its gradients still stand."""
        self._compressor.after_step()

    def average_parameters(self) -> None:
        named = self._replicas.parameters()
        # Frozen parameters are left alone: the mean of equal values can round to another.
        named = self._diverge(named)
        names, tensors = list(named), [tensor.data for tensor in named.values()]
        culprits: dict[int, str] = {}
        for bucket in plan_buckets(tensors, range(len(tensors)), self._cap):
            for rank, position in self._exchange.start_mean([tensors[i] for i in bucket])():
                culprits.setdefault(rank, names[bucket[position]])
        everyones = self._exchange.gather(culprits, "averages the parameters")
        findings = [found for own in everyones for found in own.items()]
        self._overflows.report(findings, "parameter")
        self._diverged.clear()

    def plans(self) -> list[dict[str, Any]]:
        return self._reducer.state()

    def residuals(self) -> dict[str, Any]:
        return self._compressor.state(self._replicas.parameters())

    def restore(self, plans: list[dict[str, Any]], residuals: dict[str, Any] | None) -> None:
        """Takes what `plans` and `residuals` gave in an earlier run."""
        self._reducer.restore(plans)
        if residuals:
            self._compressor.restore(residuals, self._replicas.parameters())

    def close(self) -> None:
        self._reducer.close()

    def _settle(self, parameters: list[Tensor]) -> None:
        self._diverged.clear()
        self._compressor.note_means(parameters)
        if self.manual:
            with_one = (parameter for parameter in parameters if parameter.grad is not None)
            self._reduced.update((id(p), weakref.ref(p.grad)) for p in with_one)

    def _share_of_backward(
        self, own: Contribution, factors: list[float], parameters: list[Tensor]
    ) -> Callable[[], None]:
        """A rank of weight 0 must still meet the others in any collective inside backward."""
        factor = factors[self._exchange.rank]
        if all(factors):
            return lambda: own.backward(factor)
        reached = step_state.reached_from(own.loss) if factor else []
        needed = sorted(set().union(*self._exchange.gather(reached)))
        if factor:
            return lambda: own.backward(factor)

        def from_collectives() -> None:
            # Not from the loss, as 0 x NaN is NaN.
            results = [(step_state.results or [])[index] for index in needed]
            torch.autograd.backward(results, [torch.zeros_like(result) for result in results])

        if needed and not step_state.replaying:
            return from_collectives  # the other ranks' losses depend on this one's data
        if any(factors) and own.loss is not None and own.loss.requires_grad:
            _discarding_gradients(parameters, lambda: own.backward(0.0))
        elif needed:
            _discarding_gradients(parameters, from_collectives)
        return lambda: None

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

    def _weigh(self, own: Contribution) -> float | str:
        """The weight, or what is wrong with it: every rank is to raise that."""
        if own.loss is None or step_state.replaying:
            return 0.0
        try:
            weight = float(self._aggregation.weight(own.output, own.batch))
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            return f"{type(error).__name__}: {error}"
        return weight if 0 <= weight < math.inf else f"it must be finite and >= 0; got {weight}"

    def _compare_plans(self, plan: Plan) -> None:
        self._exchange.compare(plan.entries, "the trainable parameters", SAME_MODEL)


def _check_weights(weights: tuple[float | str, ...]) -> None:
    problems = {rank: weight for rank, weight in enumerate(weights) if isinstance(weight, str)}
    if problems:
        lines = (f"rank {rank} has no valid loss weight: {text}" for rank, text in problems.items())
        raise RingError("\n".join(lines), problems)


def _discarding_gradients(parameters: list[Tensor], backward: Callable[[], None]) -> None:
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    backward()
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
