"""During validation, `WeightAveraging` keeps the averaged weights in the module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import WeightAveraging

from lightning_ringstrategy.patches import Patches


class Swaps:
    def __init__(self, patches: Patches, trainer: pl.Trainer) -> None:
        self._module = trainer.lightning_module
        self._swapped: set[WeightAveraging] = set()
        averaging = [x for x in trainer.callbacks if isinstance(x, WeightAveraging)]  # type: ignore[attr-defined]
        for callback in averaging:
            patches.wrap(callback, "_swap_models", partial(self._swap, callback))
        if averaging:
            patches.wrap(trainer, "save_checkpoint", self._save)

    def undo(self) -> None:
        """Gives the module its own weights back."""
        self._swap_each(list(self._swapped))

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The callback would save the two sets of weights under each other's name."""
        weights_only = args[1] if len(args) > 1 else kwargs.get("weights_only")
        swapped = [] if weights_only else list(self._swapped)
        self._swap_each(swapped)
        try:
            save(*args, **kwargs)
        finally:
            self._swap_each(swapped)

    def _swap_each(self, callbacks: list[WeightAveraging]) -> None:
        for callback in callbacks:
            callback._swap_models(self._module)

    def _swap(
        self, callback: WeightAveraging, swap: Callable[..., None], module: pl.LightningModule
    ) -> None:
        swap(module)
        self._swapped ^= {callback}
