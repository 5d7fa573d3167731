"""Makes a loop's number of batches the same on every rank: that of the longest loader."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.patches import Patches


def count_by_longest(patches: Patches, loop_module: ModuleType, exchange: Exchange) -> None:
    """Otherwise Lightning refuses a rank with no batch, or lets it skip the loop and its hooks."""

    def count(original: Callable[..., float], stage: object, length: float, limit: float) -> float:
        return original(stage, max(exchange.gather(length, "counts its batches")), limit)

    patches.wrap(loop_module, "_parse_num_batches", count)
    patches.wrap(loop_module, "has_len_all_ranks", _has_len)


def _has_len(has_len: Callable[..., bool], loader: Any, strategy: Any, *_: object) -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*but local rank has zero length")
        return has_len(loader, strategy, True)
