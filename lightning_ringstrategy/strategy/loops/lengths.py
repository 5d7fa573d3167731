"""Makes a loop's number of batches the same on every rank: that of the longest loader."""

from collections.abc import Callable
from types import ModuleType

import lightning.pytorch as pl

from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches


def counting_by_longest(
    loop_module: ModuleType, trainer: pl.Trainer, exchange: Exchange
) -> Patches:
    """Around a loop's `setup_data`, which would refuse a rank with no batch or let it skip."""

    def count(original: Callable[..., float], stage: object, length: float, limit: float) -> float:
        return original(stage, max(exchange.gather(length, "counts its batches")), limit)

    patches = Patches()
    patches.wrap(loop_module, "_parse_num_batches", count)
    patches.set(
        trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True
    )
    return patches
