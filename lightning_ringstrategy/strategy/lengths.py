"""Lets a rank have an empty loader, which Lightning would refuse."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_ringstrategy.strategy.internals import Patches


def allow_empty_ranks(patches: Patches, loop_module: ModuleType) -> None:
    patches.wrap(loop_module, "has_len_all_ranks", _has_len)


def _has_len(has_len: Callable[..., bool], loader: Any, strategy: Any, *_: object) -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*but local rank has zero length")
        return has_len(loader, strategy, True)
