"""The faults that end a ring."""

import traceback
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


def summary(error: BaseException) -> str:
    """As in "ValueError: no data (train.py:88)", for the other ranks to report."""
    text = "".join(traceback.format_exception_only(error)).strip()
    for frame in traceback.extract_tb(error.__traceback__, limit=-1):
        text += f" ({frame.filename.rpartition('/')[2]}:{frame.lineno})"
    return text
