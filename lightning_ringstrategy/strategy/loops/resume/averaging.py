"""During validation, `WeightAveraging` keeps the averaged weights in the module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import lightning.pytorch as pl
from lightning.pytorch.callbacks import WeightAveraging

from lightning_ringstrategy.patches import Patches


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
