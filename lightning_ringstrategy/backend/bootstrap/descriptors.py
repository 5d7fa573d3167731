"""Turns a shortage of file descriptors during set-up into an error that says how many it takes."""

import errno
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning_ringstrategy import _core
from lightning_ringstrategy.errors import RingError

_SHORTAGE = re.compile(r"too many open files(?! in system)|\bEMFILE\b", re.IGNORECASE)
_GROUPS = 2  # a Trainer's


@contextmanager
def enough_descriptors(rank: int, ranks: int, *, at_least: int = 0) -> Iterator[None]:
    """Raises RingError in place of an error that a shortage has caused.

    `at_least` descriptors must be free at the start. That is for code that would hide a shortage:
    torch's store server hangs up on the ranks that it has no room for.
    """
    try:
        with ExitStack() as spare:
            for _ in range(at_least):
                spare.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield
    except Exception as error:
        if not is_shortage(error) or (isinstance(error, RingError) and "ulimit -n" in str(error)):
            raise
        raise RingError(
            f"rank {rank} ({socket.gethostname()}) has too many open files to set up its group.\n"
            + _core.descriptor_advice(ranks=ranks, groups=_GROUPS, cables=1),
            [rank],
        ) from error


def is_shortage(error: BaseException | None) -> bool:
    """torch and the core give only the system's words, and some errors only as their cause."""
    if error is None:
        return False
    numbered = isinstance(error, OSError) and error.errno == errno.EMFILE
    return numbered or bool(_SHORTAGE.search(str(error))) or is_shortage(error.__cause__)
