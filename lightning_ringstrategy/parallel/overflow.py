"""Says whose gradient was Inf or NaN. The reduction itself finds them, at no further cost."""

import warnings
from collections.abc import Callable, Iterable

from lightning_ringstrategy.parallel.mismatch import name_ranks
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Overflow, Record


class OverflowWatch:
    """A rank finds them after a step's exchange, so they ride with the next."""

    def __init__(self, agreement: Agreement) -> None:
        self._rank = agreement.exchange.rank
        self._found: list[Overflow] = []
        self._reported = False
        self.scale: Callable[[], float] | None = None  # GradScaler's, if there is one
        agreement.parties.append(self)

    def note(self, found: Iterable[Overflow]) -> None:
        # GradScaler overflows on purpose, to find its scale. Below 1 it is not to blame.
        found = [] if self._reported or self._found else list(found)
        if found and (self.scale is None or self.scale() < 1):
            self._found = found

    def tell(self, record: Record, occasion: Occasion) -> None:
        if self._found:
            record.overflows, self._found = self._found, []

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        found = [overflow for record in records for overflow in record.overflows]
        if found and not self._reported:
            self._reported = True
            if self._rank == 0:
                _warn(found)

    def close(self) -> None:
        """The run has failed before the next exchange, perhaps because of them."""
        if self._found:
            _warn(self._found)


def _warn(found: list[Overflow]) -> None:
    if known := sorted(overflow for overflow in found if overflow.rank >= 0):
        first = known[0]
        message = f"{first.what} is NaN or Inf on rank {first.rank}."
        if others := sorted({overflow.rank for overflow in known} - {first.rank}):
            message += f" There are such values on {name_ranks(others)} too."
        message += (
            " Every rank gets them through the mean. Look at that rank's batch and loss; "
            "Trainer(detect_anomaly=True) finds the operation."
        )
    else:
        message = (
            f"{min(found).what} became NaN or Inf as the ranks' values were added or "
            "compressed. If compression is 'fp16', take 'bf16', which has more range."
        )
    warnings.warn(f"{message} Later cases are not reported.", RuntimeWarning, stacklevel=2)
