"""How the ranks' losses combine into the one whose gradient the optimizer sees."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from lightning_ringstrategy.options import choice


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
    """A rank's weight is 1, or less if its batch is short."""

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
                "{'loss': loss, 'weight': n} or call self.manual_backward(loss, weight=n)"
            )
        return float(output["weight"])


class LossOnly(Mean):
    """Local SGD: each rank follows its own gradient, and only the loss is aggregated each step.

    The parameters are averaged every `average_every` optimizer steps, and before validation,
    checkpoints and the end of training.
    """

    def __init__(self, average_every: int = 8) -> None:
        self.average_every = _check_period(average_every)


_BY_NAME = {
    "mean": Mean,
    "sum": Sum,
    "samples": Samples,
    "weighted": Weighted,
    "loss_only": LossOnly,
}


def resolve_aggregation(value: object) -> LossAggregation:
    if not isinstance(value, LossAggregation):
        try:
            value = _BY_NAME[choice("loss_aggregation", value, _BY_NAME)]()
        except ValueError as error:
            raise ValueError(f"{error}. It may also be an instance of LossAggregation") from None
    assert isinstance(value, LossAggregation)
    if value.average_every is not None:
        _check_period(value.average_every)
    return value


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


def _check_period(steps: object) -> int:
    if isinstance(steps, int) and not isinstance(steps, bool) and steps >= 1:
        return steps
    raise ValueError(f"average_every must be a whole number >= 1; got {steps!r}")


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
