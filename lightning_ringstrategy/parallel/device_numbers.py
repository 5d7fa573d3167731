"""Single numbers on a device. Reading or writing one makes the host wait for all queued work."""

import math
from array import array
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Unread(float):
    """Stands for a tensor's value, until an exchange reads all of its record's together."""

    tensor: Tensor


def read_later(tensor: Tensor) -> float:
    """For a tensor of one element, which nothing will change."""
    if tensor.is_cpu:
        return float(tensor.detach())
    number = Unread(math.nan)
    number.tensor = tensor.detach().reshape(())
    return number


class Reading(NamedTuple):
    """The values of a list's unread numbers."""

    places: list[int]
    code: str  # `array`'s
    data: bytes

    def fill(self, numbers: list[float | None]) -> None:
        for place, value in zip(self.places, array(self.code, self.data), strict=True):
            numbers[place] = value


def collect(numbers: Sequence[float | None]) -> tuple[Reading, Tensor] | None:
    """A reading that is still blank, and the bytes on the device that belong in it."""
    unread = {place: x.tensor for place, x in enumerate(numbers) if isinstance(x, Unread)}
    if not unread:
        return None
    tensors = list(unread.values())
    double = any(tensor.dtype == torch.float64 for tensor in tensors)
    dtype = torch.float64 if double else torch.float32
    data = torch.stack([x.to(tensors[0].device, dtype) for x in tensors]).view(torch.uint8)
    return Reading(list(unread), "d" if double else "f", bytes(len(data))), data


def scalar(number: float, device: torch.device, *, double: bool) -> Tensor:
    """Made by a kernel, as a copy to the device would wait for it."""
    if double:
        return torch.full((), number, dtype=torch.float64, device=float64_device(device))
    # `full` refuses what is out of range, and a conversion makes it Inf.
    return torch.full((), array("f", [number])[0], dtype=torch.float32, device=device)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """To the device, unless that lacks its dtype."""
    return tensor.to(float64_device(device) if tensor.dtype == torch.float64 else device)


@cache
def float64_device(device: torch.device) -> torch.device:
    """MPS has no float64. Only the ring carries its tensors, and that takes the CPU's too."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return torch.device("cpu")
    return device
