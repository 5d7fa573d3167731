"""The faults that end a ring."""

from collections.abc import Iterable
from typing import Any


class RingError(RuntimeError):
    """A fault in the ring. `ranks` holds the ranks at fault, numbered as in the default group."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.ranks)


class MismatchError(RingError):
    """Ranks disagree on a call, an option or the model."""


class PeerLostError(RingError):
    """A rank has exited, failed or cannot be reached."""


class RingTimeoutError(RingError):
    """A rank did not arrive in time."""


class CorruptionError(RingError):
    """Bytes were altered on a link."""
