"""The arithmetic of loss aggregation over one accumulation window. It does no communication."""

import math
from collections.abc import Sequence

from lightning_ringstrategy.parallel.aggregation import LossAggregation


class Window:
    """Gradients are always averaged over the ranks. Scaling each loss turns that into any mode."""

    def __init__(self, aggregation: LossAggregation, batches: int) -> None:
        self._aggregation = aggregation
        self._batches = batches
        self._seen = 0
        self._contributors: set[int] = set()
        self.divisor: float | None = None  # for the latest batch; None while no rank has a weight
        self.weight = 0.0
        self.loss = 0.0  # the aggregate, once the last batch is in

    @property
    def is_empty(self) -> bool:
        return not self._seen

    def add(self, weights: Sequence[float], losses: Sequence[float], *, last: bool) -> float:
        """Takes a batch's weight and loss from each rank.

        Returns a factor for the gradients accumulated so far.
        """
        present = [rank for rank, weight in enumerate(weights) if weight > 0]
        self._seen += 1
        self._contributors.update(present)
        self.weight += sum(weights)
        rescale = 1.0
        if self._aggregation._divides_each_batch:
            self.divisor = self._ask(sum(weights), len(present)) if present else None
        elif self._contributors:
            # The true divisor comes only with the last batch. Until then an estimate stands in,
            # and is replaced when it is far enough off to risk float16's range.
            per_batch = self.weight / (self._batches if last else self._seen)
            divisor = self._ask(per_batch, len(self._contributors))
            if self.divisor is None or last or not 0.5 <= divisor / self.divisor <= 2:
                rescale = (self.divisor or divisor) / divisor
                self.divisor = divisor
        divisor = self.divisor or 1.0
        self.loss = self.loss * rescale + sum(weights[r] * losses[r] for r in present) / divisor
        return rescale

    def _ask(self, total_weight: float, contributors: int) -> float:
        divisor = float(self._aggregation.divisor(total_weight, contributors))
        if not 0 < divisor < math.inf:
            raise ValueError(
                f"{type(self._aggregation).__name__}.divisor({total_weight}, {contributors}) must "
                f"be positive and finite; got {divisor}"
            )
        return divisor
