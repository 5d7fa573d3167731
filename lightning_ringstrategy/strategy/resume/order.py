"""Lets the module end its batch before a callback saves it, as Lightning does at an epoch's end.

Otherwise what the module's `on_train_batch_end` does, such as an average of the weights, is missing
from the checkpoint and never made up for.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ringstrategy.strategy import internals

_HOOK = "on_train_batch_end"


def save_after_module(patches: internals.Patches, trainer: pl.Trainer) -> None:
    if not is_overridden(_HOOK, trainer.lightning_module):
        return
    waiting: list[Callable[[], None]] = []

    def put_off(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        waiting.append(partial(hook, *args, **kwargs))

    def catch_up(on_batch_end: Callable[[], None]) -> None:
        while waiting:
            waiting.pop(0)()
        on_batch_end()

    for callback in trainer.checkpoint_callbacks:
        patches.wrap(callback, _HOOK, put_off)
    patches.wrap(trainer._logger_connector, "on_batch_end", catch_up)
