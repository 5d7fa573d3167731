"""Callbacks that average weights over time. `WeightAveraging` swaps them in for validation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from torch import Tensor, nn

from lightning_ringstrategy.parallel.averager import Averager
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops.internals import WeightAveraging


class Swaps:
    def __init__(self, patches: Patches, trainer: pl.Trainer) -> None:
        self._module = trainer.lightning_module
        self._swapped: set[WeightAveraging] = set()
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging):
                patches.wrap(callback, "_swap_models", partial(self._swap, callback))

    def undo(self) -> None:
        """Gives the module its own weights back."""
        for callback in list(self._swapped):
            callback._swap_models(self._module)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Around a save, in which the callback would put each set under the other's name."""
        swapped = list(self._swapped)
        self.undo()
        try:
            yield
        finally:
            for callback in swapped:
                callback._swap_models(self._module)

    def _swap(
        self, callback: WeightAveraging, swap: Callable[..., None], module: pl.LightningModule
    ) -> None:
        swap(module)
        self._swapped ^= {callback}


def share_averages(trainer: Any, averager: Averager, exchange: Exchange) -> None:
    """Under local SGD a callback averages its rank's own weights, and a file holds only one."""
    for callback in trainer.callbacks:
        if isinstance(model := getattr(callback, "_average_model", None), nn.Module):
            device = trainer.strategy.root_device
            own: list[dict[str, Tensor]]
            own = [dict(model.named_parameters()), dict(model.named_buffers())]
            parameters, buffers = ({k: x.data.to(device) for k, x in y.items()} for y in own)
            averager.average_plainly({k: x for k, x in parameters.items() if x.is_floating_point()})
            exchange.copy_from(0, list(buffers.values()))
            for tensors, shared in zip(own, (parameters, buffers), strict=True):
                for name, tensor in tensors.items():
                    tensor.data.copy_(shared[name])
