"""Orders the current stream after the streams that have made its inputs."""

import torch
from torch import Tensor
from torch.accelerator import current_stream


class Producers:
    """Autograd makes a gradient, and runs its hooks, on the stream of the forward pass that used
    its parameter. The hook that sends a bucket may thus be on another."""

    def __init__(self) -> None:
        self._streams: set[torch.Stream] = set()
        self._crossed = False

    def note(self, device: torch.device) -> None:
        """The current stream has made a tensor on that device."""
        if device.type != "mps":  # which has only one
            self._streams.add(current_stream(device))

    def join(self) -> None:
        """Makes the current streams wait for those noted. The host does not wait."""
        for stream in self._streams:
            if stream != (current := current_stream(stream.device)):
                current.wait_stream(stream)
                self._crossed = True

    def protect(self, tensor: Tensor) -> None:
        """Once freed, its memory goes back to its own stream, which must not reuse it too soon."""
        if self._crossed and not tensor.is_cpu:
            tensor.record_stream(current_stream(tensor.device))
