"""The streams, events and copies that staging needs, for CUDA and MPS."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from lightning_ringstrategy.versions import check_mps

Copies = Sequence[tuple[Tensor, Tensor]]  # (target, source)


class Event(Protocol):
    def query(self) -> bool:
        """Whether the work before this event is complete. It does not block."""


class Device(ABC):
    """`view` and `record_event` run on the caller's thread, the others on the staging thread."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def view(self, tensor: Tensor) -> Tensor:
        """The same memory, as `copy` takes it."""
        return tensor

    @abstractmethod
    def record_event(self) -> Event:
        """Follows the work that is queued on the caller's stream."""

    def enter(self) -> None:  # noqa: B027
        """Makes this device and its side stream the thread's current ones."""

    def host_buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    @abstractmethod
    def copy(self, copies: Copies) -> Event:
        """Queues copies on the side stream, which runs them in order."""


class Cuda(Device):
    """Or any device whose module is like `torch.cuda`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._cuda = torch.get_device_module(device)
        # torch hands out a few streams in turn. Computation rarely takes those of high priority.
        self._side = self._cuda.Stream(device, priority=-1)

    def record_event(self) -> Event:
        if self._cuda.is_current_stream_capturing():
            raise ValueError("a CUDA graph cannot capture the ring backend's calls")
        return self._cuda.current_stream(self.device).record_event()  # type: ignore[no-any-return]

    def enter(self) -> None:
        # `torch.cuda.stream` would go back to the thread's first device, and make a context on it.
        self._cuda.set_stream(self._side)

    def host_buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, copies: Copies) -> Event:
        for target, source in copies:
            target.copy_(source, non_blocking=True)
        return self._side.record_event()  # type: ignore[no-any-return]


class Mps(Device):
    """torch has one Metal stream, and can crash when two threads use it.

    The GPU's memory is the host's, so the processor makes the copies and needs no stream.
    """

    def __init__(self, device: torch.device) -> None:
        check_mps()
        super().__init__(device)

    def view(self, tensor: Tensor) -> Tensor:
        if tensor.numel() == 0:
            return torch.empty_like(tensor, device="cpu")
        alias = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
            torch.mps._host_alias_storage(tensor.untyped_storage()),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )
        alias = alias.conj() if tensor.is_conj() else alias
        return torch._neg_view(alias) if tensor.is_neg() else alias

    def record_event(self) -> Event:
        event = torch.mps.Event()
        event.record()  # also commits the queued work
        return event

    def copy(self, copies: Copies) -> Event:
        for target, source in copies:
            target.copy_(source)
        return _Past()


class _Past:
    def query(self) -> bool:
        return True


KINDS: dict[str, type[Device]] = {"cuda": Cuda, "mps": Mps}


def locate(tensors: Sequence[Tensor]) -> Device | None:
    """The device of one call's tensors; None for the CPU."""
    for tensor in tensors:
        if not tensor.is_cpu:
            break
    else:
        return None
    if tensor.device.type not in KINDS:
        raise ValueError(
            f"the ring backend takes CPU, CUDA and MPS tensors; got one on {tensor.device}"
        )
    if len(devices := {other.device for other in tensors}) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise ValueError(f"the tensors of one call must be on one device; got {names}")
    return _open(tensor.device)


@cache
def _open(device: torch.device) -> Device:
    return KINDS[device.type](device)
