"""How the ranks' losses combine into the one whose gradient the optimizer sees."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from lightning_ringstrategy.options import choice, non_negative


class LossAggregation:
    """The optimizer sees the gradient of `sum(weight * loss) / divisor`.

    The sum runs over the ranks and the batches of an accumulation window. As it stands, this class
    is their plain mean; a subclass overrides any of the three hooks.

    Attributes:
        average_every: None trains synchronously. With a number, gradients stay on their rank and
            the parameters are averaged every so many optimizer steps.
    """

    average_every: int | None = None

    # Whether each batch of a window has a divisor of its own.
    _divides_each_batch = False

    def weight(self, output: Any, batch: Any) -> float:
        """The weight of this rank's loss, given what `training_step` returned. 0 leaves it out."""
        _refuse_weight(self, output)
        return 1.0

    def divisor(self, total_weight: float, contributors: int) -> float:
        """Must be positive, and the same on every rank.

        Args:
            total_weight: The sum of all weights. Lightning divides each loss by
                `accumulate_grad_batches`, and this is divided likewise.
            contributors: The number of ranks that had a weight above 0.
        """
        return total_weight


class Mean(LossAggregation):
    """A rank's weight is 1 for an equal share of a full batch, and follows its rows."""

    _divides_each_batch = True


class Sum(LossAggregation):
    def divisor(self, total_weight: float, contributors: int) -> float:
        return 1.0


class Samples(LossAggregation):
    def weight(self, output: Any, batch: Any) -> float:
        _refuse_weight(self, output)
        sizes = set(first_dimensions(batch))
        if len(sizes) != 1:
            found = f"its parts have {sorted(sizes)} rows" if sizes else "it holds no tensor"
            raise ValueError(
                f"loss_aggregation='samples' cannot tell the size of the batch: {found}. Use "
                "loss_aggregation='weighted' and return {'loss': loss, 'weight': size}"
            )
        return sizes.pop()


class Weighted(LossAggregation):
    def weight(self, output: Any, batch: Any) -> float:
        if not _has_weight(output):
            raise ValueError(
                "the weight is missing. With loss_aggregation='weighted', return "
                "{'loss': loss, 'weight': n} or pass weight=n to manual_backward or fabric.backward"
            )
        return float(output["weight"])


class LocalSGD(Mean):
    """Each rank follows its own gradient, and their changes are averaged in the background.

    The ranks have one model for validation, checkpoints and the end of training.

    Args:
        average_every: Optimizer steps between two averages of a parameter.
        overlap: Steps that training goes on before an average is applied. Unless it is 0,
            fragments of the model take turns.
        warm_up: Synchronous steps at the start.
        outer_lr: The share of the ranks' mean change that is applied.
        outer_momentum: Nesterov's momentum on those changes.
    """

    average_every: int
    overlap, warm_up, outer_lr, outer_momentum = 0, 0, 1.0, 0.0

    def __init__(
        self,
        average_every: int = 16,
        overlap: int = 1,
        warm_up: int = 100,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.4,
    ) -> None:
        self.average_every = _steps("average_every", average_every, least=1)
        self.overlap = _steps("overlap", overlap)
        self.warm_up = _steps("warm_up", warm_up)
        self.outer_lr = non_negative("outer_lr", outer_lr)
        self.outer_momentum = non_negative("outer_momentum", outer_momentum)
        if self.overlap > average_every:
            raise ValueError(
                f"overlap must be at most average_every, which is {average_every}; got {overlap}"
            )
        if not 0 < self.outer_lr < math.inf:
            raise ValueError(f"outer_lr must be positive and finite; got {outer_lr!r}")
        if self.outer_momentum >= 1:
            raise ValueError(f"outer_momentum must be below 1; got {outer_momentum!r}")

    @staticmethod
    def diloco(average_every: int = 500) -> "LocalSGD":
        """The settings of DiLoCo (Douillard et al., 2023), which are for long runs."""
        return LocalSGD(average_every, overlap=0, warm_up=0, outer_lr=0.7, outer_momentum=0.9)


class LossOnly(LocalSGD):
    """Plain local SGD: from the first step, with a wait for each average."""

    def __init__(self, average_every: int = 8) -> None:
        self.average_every = _steps("average_every", average_every, least=1)


_BY_NAME: dict[str, Callable[[], LossAggregation]] = {
    "mean": Mean,
    "sum": Sum,
    "samples": Samples,
    "weighted": Weighted,
    "loss_only": LossOnly,
    "local_sgd": LocalSGD,
    "diloco": LocalSGD.diloco,
}


def resolve_aggregation(value: object) -> LossAggregation:
    if not isinstance(value, LossAggregation):
        try:
            value = _BY_NAME[choice("loss_aggregation", value, _BY_NAME)]()
        except ValueError as error:
            raise ValueError(f"{error}. It may also be an instance of LossAggregation") from None
    assert isinstance(value, LossAggregation)
    if value.average_every is not None:
        _steps("average_every", value.average_every, least=1)
    return value


def local_sgd_of(aggregation: LossAggregation) -> LocalSGD | None:
    """Any mode may set `average_every`, for the plain form."""
    if isinstance(aggregation, LocalSGD):
        return aggregation
    return None if aggregation.average_every is None else LossOnly(aggregation.average_every)


def _has_weight(output: Any) -> bool:
    return isinstance(output, Mapping) and output.get("weight") is not None


def _refuse_weight(aggregation: LossAggregation, output: Any) -> None:
    """Using it could be as wrong as dropping it: under DDP, that key is only for hooks."""
    if _has_weight(output):
        names = (repr(name) for name, mode in _BY_NAME.items() if mode is type(aggregation))
        raise ValueError(
            f"the step gives a weight, which loss_aggregation="
            f"{next(names, type(aggregation).__name__)} would ignore. To train with it, use "
            "loss_aggregation='weighted'. If it is only for your own hooks, give the key another "
            "name than 'weight'"
        )


def _steps(name: str, steps: object, least: int = 0) -> int:
    if isinstance(steps, int) and not isinstance(steps, bool) and steps >= least:
        return steps
    raise ValueError(f"{name} must be a whole number >= {least}; got {steps!r}")


def first_dimensions(batch: Any) -> Iterator[int]:
    if hasattr(batch, "shape"):
        yield from batch.shape[:1]
    elif isinstance(batch, Mapping):
        for part in batch.values():
            yield from first_dimensions(part)
    elif is_dataclass(batch):
        for field in fields(batch):
            yield from first_dimensions(getattr(batch, field.name))
    elif isinstance(batch, list | tuple):
        if batch and all(isinstance(part, str | int | float) for part in batch):
            yield len(batch)  # texts or labels, one a sample
        for part in batch:
            yield from first_dimensions(part)
