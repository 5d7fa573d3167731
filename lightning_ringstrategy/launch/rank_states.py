"""Each rank tells the process that started it whether it is saving, and so must not be killed."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from multiprocessing.reduction import DupFd
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ringstrategy.checkpoint.emergency import emergency_of
from lightning_ringstrategy.launch.stop_request import stop_request

_TOKEN = b"!"
_PRESSES_AT, _STATES_AT = 1, 2


class State(IntEnum):
    """A launcher waits for those from MAY_SAVE on."""

    RUNNING = 0  # or starting, with nothing to save
    DONE = 1  # its run has ended well
    MAY_SAVE = 2  # it trains, and saves if the run fails
    SAVING = 3  # it makes a checkpoint, or its run has raised and the hooks are running
    RAISED = 4  # that is over, but the script may catch the exception and save
    CULPRIT = 5  # the same in a spawned rank, whose exception was not the ring's


class StateFile:
    """A nameless file that a host's ranks share: a token, a count of Ctrl-Cs, and a byte each."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls, ranks: int) -> "StateFile":
        with tempfile.TemporaryFile() as file:
            os.pwrite(file.fileno(), _TOKEN.ljust(_STATES_AT + ranks, b"\0"), 0)
            return cls(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (DupFd(self.descriptor),)

    def close(self) -> None:
        os.close(self.descriptor)

    def take_token(self) -> bool:
        """True for the first caller alone, as the ranks share the file's offset."""
        return os.read(self.descriptor, 1) == _TOKEN

    @property
    def presses(self) -> int:
        return os.pread(self.descriptor, 1, _PRESSES_AT)[0]

    @presses.setter
    def presses(self, count: int) -> None:
        os.pwrite(self.descriptor, bytes([min(count, 3)]), _PRESSES_AT)

    def __getitem__(self, local_rank: int) -> State:
        return State(os.pread(self.descriptor, 1, _STATES_AT + local_rank)[0])

    def __setitem__(self, local_rank: int, state: State) -> None:
        os.pwrite(self.descriptor, bytes([state]), _STATES_AT + local_rank)


def _inherit(duplicate: Any) -> StateFile:
    return StateFile(duplicate.detach())


class ThisRank:
    """What this process is doing, as a rank of its job."""

    def __init__(self) -> None:
        self.state = State.RUNNING
        self.in_run = False
        self.job_devices = 0  # x num_nodes, as the Trainer of the job's latest run was given them
        self.attach(None)

    def attach(self, file: StateFile | None, local_rank: int = 0, *, spawned: bool = False) -> None:
        """There is no file under an outside launcher."""
        self.file, self._local_rank, self.spawned = file, local_rank, spawned

    def set(self, state: State) -> None:
        self.state = state
        if self.file is not None:
            self.file[self._local_rank] = state

    @contextmanager
    def running(self, devices: int) -> Iterator[None]:
        self.in_run, self.job_devices = True, devices
        self.set(State.RUNNING)
        stop_request.clear()
        try:
            yield
            stop_request.raise_if_any()  # one that came after the ranks last agreed
        except BaseException:
            self.set(State.SAVING)
            raise
        finally:
            self.in_run = False

    @contextmanager
    def saving(self) -> Iterator[None]:
        before = self.state
        self.set(State.SAVING)
        try:
            yield
        finally:
            self.set(before)

    def start_training(self, trainer: pl.Trainer, sharded: bool) -> None:
        saves_alone = emergency_of(trainer) is not None and not sharded
        writes_behind = isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO)
        if saves_alone or writes_behind or _has_exception_hook(trainer):
            self.set(State.MAY_SAVE)

    def end_run(self) -> None:
        self.set(State.RAISED if self.state >= State.SAVING else State.DONE)


this_rank = ThisRank()


def _has_exception_hook(trainer: Any) -> bool:
    def may_save(callback: pl.Callback) -> bool:
        hook = getattr(callback.on_exception, "__func__", None)
        if hook is ModelCheckpoint.on_exception:
            return bool(getattr(callback, "save_on_exception", False))
        return hook is not pl.Callback.on_exception and not isinstance(callback, ProgressBar)

    data = trainer.datamodule
    return any(map(may_save, trainer.callbacks)) or is_overridden("on_exception", data)
