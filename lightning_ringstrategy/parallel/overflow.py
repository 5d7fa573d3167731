"""Says whose gradient was Inf or NaN. The reduction itself finds them, at no further cost."""

import warnings

from lightning_ringstrategy.parallel.mismatch import name_ranks


class OverflowWatch:
    def __init__(self, rank: int) -> None:
        self._silent = rank != 0  # every rank knows the same, and one says it
        self.scale: float | None = None  # GradScaler's, if there is one

    def report(self, findings: list[tuple[int, str]], what: str = "the gradient of") -> None:
        """A finding is a rank, or -1 if unknown, and a parameter's name. The earliest is first."""
        # GradScaler overflows on purpose, to find its scale. Below 1 it is not to blame.
        if self._silent or not findings or (self.scale is not None and self.scale >= 1):
            return
        self._silent = True
        if known := [(rank, name) for rank, name in findings if rank >= 0]:
            first, name = known[0]
            message = f"{what} {name} is NaN or Inf on rank {first}."
            if others := sorted({rank for rank, _ in known} - {first}):
                message += f" There are such values on {name_ranks(others)} too."
            message += (
                " Every rank gets them through the mean. Look at that rank's batch and loss; "
                "Trainer(detect_anomaly=True) finds the operation."
            )
        else:
            message = (
                f"{what} {findings[0][1]} became NaN or Inf as the ranks' values were added or "
                "compressed. If compression is 'fp16', take 'bf16', which has more range."
            )
        warnings.warn(f"{message} Later cases are not reported.", RuntimeWarning, stacklevel=2)
