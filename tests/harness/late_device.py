"""A stand-in for a GPU, on CPU tensors. Its streams are threads, and their work happens late."""

import queue
import random
import threading
import time
import weakref
from contextlib import contextmanager

import torch
import torch.distributed as dist

from lightning_ringstrategy.backend import group, staging
from lightning_ringstrategy.backend.device import runtime as device
from lightning_ringstrategy.backend.device import staged_call

BUFFER_BYTES = 512


class Event:
    def __init__(self):
        self.happened = False

    def query(self):
        return self.happened


class Stream:
    def __init__(self):
        self._work = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def later(self, action=lambda: None):
        event = Event()
        self._work.put((action, event))
        return event

    @contextmanager
    def held(self):
        """What is queued inside waits for the end of the block, as behind a long kernel."""
        gate = threading.Event()
        self.later(gate.wait)
        try:
            yield
        finally:
            gate.set()

    def _run(self):
        delays = random.Random(0)
        with torch.inference_mode():
            while True:
                action, event = self._work.get()
                if delay := delays.choice((0, 0, 0, 1e-4, 1e-4, 1e-3)):
                    time.sleep(delay)
                action()
                del action  # it holds tensors
                event.happened = True


class Late(device.Device):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.callers, self.side = Stream(), Stream()
        self.buffers = []  # weak references to all that it ever made

    def record_event(self):
        return self.callers.later()

    def host_buffer(self, size):
        buffer = super().host_buffer(size).fill_(0xFF)
        self.buffers.append(weakref.ref(buffer))
        return buffer

    def copy(self, copies):
        return self.side.later(lambda: [target.copy_(source) for target, source in copies])


class HostMps(device.Mps):
    """The MPS code itself, where a storage is its own alias."""

    def __init__(self):
        torch.mps._host_alias_storage = lambda storage: storage
        super().__init__(torch.device("cpu"))
        self.record_event = Stream().later


def install(stand_in, buffer_bytes=BUFFER_BYTES):
    """From now on, this process's CPU tensors are on the stand-in."""
    staged_call.BUFFER_BYTES = buffer_bytes
    group.DIRECT_CODES = {}
    staging.locate = lambda tensors: device.locate(tensors) or (stand_in if tensors else None)
    return stand_in


@contextmanager
def on_cpu():
    """Calls made inside take the CPU's paths."""
    saved = staging.locate, group.DIRECT_CODES
    staging.locate, group.DIRECT_CODES = device.locate, staging.DIRECT_CODES
    try:
        yield
    finally:
        staging.locate, group.DIRECT_CODES = saved


def leave():
    dist.group.WORLD.abort()
    dist.destroy_process_group()
