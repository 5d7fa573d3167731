"""Measures one rank's training steps. The core times its own calls and the waits for them."""

import itertools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.device.staging_thread import StagingThread
from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.parallel.exchange import Exchange, Wait
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.versions import ALL_GATHER_METHOD

# As in csrc/group/recorder.h: kind, what, group, number, begin, end, bytes, bytes sent over TCP.
EVENT = struct.Struct("<8q")
CALL, BUCKET, WAIT, BUCKET_WAIT, PHASE = range(5)
UNKNOWN = -1  # the `what` of a call that the core did not see

# Keeps two phases apart in a viewer that rounds their times.
_GAP_NS = 10

# NCCL queues a blocking call on the caller's stream, and gives nothing to wait for.
_USUAL_CALLS = "allreduce", "broadcast", "barrier", "allgather", ALL_GATHER_METHOD


class Phase(IntEnum):
    BATCH = 0
    TRAINING_STEP = 1
    BACKWARD = 2
    OPTIMIZER = 3
    VALIDATION = 4
    PROFILING = 5


class _Totals(NamedTuple):
    now: int
    waited: int
    bucket_waited: int
    bucket_time: int
    buckets: int
    payload: int
    sent: int


@dataclass
class Timings:
    """One rank's, in nanoseconds and bytes. A step takes in the batches that it accumulates."""

    # For each step.
    times: list[int] = field(default_factory=list)
    waits: list[int] = field(default_factory=list)
    # For each time that gradients or parameters were averaged.
    bucket_waits: list[int] = field(default_factory=list)
    bucket_times: list[int] = field(default_factory=list)
    # In all.
    loading: int = 0  # work ahead of training_step
    buckets: int = 0
    payload: int = 0
    sent: int = 0


class Recording:
    def __init__(self, exchange: Exchange) -> None:
        group = exchange.group
        self.recorder = (group.world if isinstance(group, RingGroup) else _core.World()).recorder
        self._exchange = exchange
        self._tracing = False
        self._timings = Timings()
        self._time = self._waited = 0  # of the step so far
        self._batch_began = self._totals()
        self._loading_since: _Totals | None = None  # until the batch's training_step
        self._counted = self._totals()  # buckets up to here are in the timings
        self._phase_ended = 0
        self._bucket_numbers = itertools.count()
        self._waiting = False

    def start(self, patches: Patches, device: torch.device, events: int | None) -> None:
        """Keeps the latest `events` for a trace, if there is one."""
        self._tracing = events is not None
        self.recorder.start(events or 0)
        self._time_unseen_waits(patches, device)

    def work(self) -> float:
        """Seconds, on a clock that stands still while this rank waits for a call."""
        totals = self._totals()
        return (totals.now - totals.waited) / 1e9

    def take(self) -> Timings:
        taken, self._timings = self._timings, Timings()
        return taken

    @contextmanager
    def batch(self, step: int) -> Iterator[None]:
        self._counted = self._batch_began = self._loading_since = began = self._totals()
        try:
            yield
        finally:
            self._end(Phase.BATCH, began.now, step)

    def end_batch(self, *, stepped: bool) -> None:
        began, ended, timings = self._batch_began, self._count_buckets(), self._timings
        self._time += ended.now - began.now
        self._waited += ended.waited - began.waited
        timings.sent += ended.sent - began.sent
        if stepped:
            timings.times.append(self._time)
            timings.waits.append(self._waited)
            self._time = self._waited = 0

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        here = self._totals()
        if phase == Phase.TRAINING_STEP and (began := self._loading_since):
            self._timings.loading += here.now - began.now - (here.waited - began.waited)
            self._loading_since = None
        try:
            yield
        finally:
            # An optimizer's closure has run the forward and backward passes.
            inner = self._phase_ended + _GAP_NS if phase == Phase.OPTIMIZER else 0
            self._end(phase, max(here.now, inner))
        if phase == Phase.BACKWARD:
            self._count_buckets()

    @contextmanager
    def for_next_step(self) -> Iterator[None]:
        """Counts the waits inside as part of the next step."""
        before = self._totals().waited
        yield
        self._time = self._waited = self._totals().waited - before

    def _end(self, phase: Phase, begin: int, number: int = 0) -> None:
        if self._tracing:
            self._phase_ended = self.recorder.now()
            self.recorder.add(PHASE, phase, number, begin, self._phase_ended, 0)

    def _totals(self) -> _Totals:
        return _Totals._make(self.recorder.totals())

    def _count_buckets(self) -> _Totals:
        before, here, timings = self._counted, self._totals(), self._timings
        if here.buckets > before.buckets:
            timings.bucket_waits.append(here.bucket_waited - before.bucket_waited)
            timings.bucket_times.append(here.bucket_time - before.bucket_time)
            timings.buckets += here.buckets - before.buckets
            timings.payload += here.payload - before.payload
            self._counted = here
        return here

    def _time_unseen_waits(self, patches: Patches, device: torch.device) -> None:
        """The core sees nothing of a foreign backend, and no wait for tensors on a device."""
        on_ring = isinstance(self._exchange.group, RingGroup)
        if self._exchange.size == 1 or (on_ring and device.type == "cpu"):
            return

        def timed(wait: Callable[..., Any], kind: int = WAIT, number: int = 0) -> Any:
            # A function, and not a partial, so that it can be a method.
            return lambda *args, **kw: self._wait(partial(wait, *args, **kw), kind, number, device)

        def start_mean(start: Callable[..., Wait], tensors: list[Tensor], *args: Any) -> Any:
            number, now = next(self._bucket_numbers), self.recorder.now()
            if not on_ring:
                size = sum(tensor.nbytes for tensor in tensors)
                self.recorder.add(BUCKET, UNKNOWN, number, now, now, size)
            return timed(start(tensors, *args), BUCKET_WAIT, number)

        def timed_if_blocking(call: Callable[..., Any]) -> Any:
            def method(*args: Any, **kw: Any) -> Any:
                in_background = getattr(kw.get("opts", args[-1]), "asyncOp", True)
                return (call if in_background else timed(call))(*args, **kw)

            return method

        patches.wrap(self._exchange, "start_mean", start_mean)
        if on_ring:
            patches.set(StagingThread, "wait", timed(StagingThread.wait))
        else:
            patches.set(dist.Work, "wait", timed(vars(dist.Work)["wait"]))
            patches.set(dist, "_broadcast_coalesced", timed(dist._broadcast_coalesced))
            kind = type(self._exchange.group)
            for name in _USUAL_CALLS if self._exchange.device.type != "cpu" else ():
                patches.set(kind, name, timed_if_blocking(getattr(kind, name)))

    @torch.compiler.disable
    def _wait(self, wait: Callable[[], Any], kind: int, number: int, device: torch.device) -> Any:
        if self._waiting:
            return wait()
        # The host runs ahead of a device, whose own work is no wait for communication.
        _catch_up(device)
        self._waiting, begin = True, self.recorder.now()
        try:
            result = wait()
            _catch_up(device)  # under NCCL only the stream waits
            return result
        finally:
            self._waiting = False
            self.recorder.add(kind, UNKNOWN, number, begin, self.recorder.now(), 0)


def _catch_up(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
