"""Puts a call of ours ahead of each collective that the user's code makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.parallel.functional import step_state


@contextmanager
def preceded_by(call: Callable[[], None] | None) -> Iterator[None]:
    """For collectives on the default group. Of another backend's, it sees only this package's."""

    @contextmanager
    def announce(kind: str, group: Any, *_: object) -> Iterator[None]:
        with preceded_by(None):
            if call and (group is None or group is dist.group.WORLD):
                call()
            yield

    def see(group: RingGroup, kind: str, *_: object) -> None:
        with announce(kind, group):
            pass

    before = step_state.announce, RingGroup.observer
    step_state.announce, RingGroup.observer = (announce, see) if call else (None, None)
    try:
        yield
    finally:
        step_state.announce, RingGroup.observer = before
