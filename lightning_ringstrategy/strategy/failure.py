"""Tells the other ranks of an exception that ends this rank's run."""

import torch.distributed as dist

from lightning_ringstrategy.backend.group import Purpose, RingGroup
from lightning_ringstrategy.errors import RingError, summary
from lightning_ringstrategy.patches import Patches


class FailureReport:
    """An exception that every rank raises leaves the ring whole, so that a script can go on."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._ring = group if isinstance(group, RingGroup) else None
        self._in_step: bool | None = True  # None: only a roll call can tell
        self.made = False
        self.agreed = False  # the ranks stopped together, for a signal

    def make(self, error: BaseException, *, agreed: bool) -> None:
        self.made, self.agreed = True, agreed
        if self._ring is not None:
            self._ring.world.announce_failure(summary(error))
            self._in_step = None

    def in_step(self) -> bool:
        """Whether no rank is known to have raised, or all have. Ask only ahead of a collective."""
        if self._in_step is None:
            assert self._ring is not None
            try:
                self._ring.gather_bytes(b"!", Purpose.ROLL_CALL)
                self._in_step = True
            except RingError:
                self._in_step = False
        return self._in_step

    def surely_in_step(self) -> bool:
        """A foreign backend cannot tell if the others have raised too. Signals are agreed on."""
        return self.in_step() if self._ring is not None else not self.made or self.agreed

    def alone(self) -> Patches:
        """Inside it, this rank counts on no other."""
        patches = Patches()
        patches.set(self, "_in_step", False)
        return patches
