"""Hooks around the point at which a checkpoint is made."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ringstrategy.errors import RingError, summary
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals


def save_after_module(patches: Patches, trainer: pl.Trainer) -> None:
    """As Lightning does at an epoch's end.

    Otherwise what the module does in that hook, such as an average of the weights, is missing from
    the checkpoint and never made up for.
    """
    waiting: list[Callable[[], None]] = []

    def put_off(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        waiting.append(partial(hook, *args, **kwargs))

    def catch_up(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        while waiting:
            waiting.pop(0)()
        return result

    hooks = ("on_train_batch_end", "on_validation_end")
    if own := [hook for hook in hooks if is_overridden(hook, trainer.lightning_module)]:
        patches.wrap(internals.call, "_call_lightning_module_hook", catch_up)
    for hook in own:
        for callback in trainer.checkpoint_callbacks:
            patches.wrap(callback, hook, put_off)


def excuse_empty_epoch(patches: Patches, trainer: pl.Trainer) -> None:
    """For an epoch that was resumed after its last batch, whose end Lightning would leave out.

    A hook that sums up a list of the epoch's outputs finds it empty, and would fail every restart.
    """

    def excuse(hook: Callable[..., None], *args: Any) -> None:
        try:
            hook(*args)
        except RingError:
            raise
        except Exception as error:
            rank_zero_warn(
                f"The rest of {getattr(hook, '__qualname__', 'on_train_epoch_end')} is left out "
                f"for epoch {trainer.current_epoch}, which was resumed after its last batch: "
                f"{summary(error)}. Keep what the hook needs in on_save_checkpoint."
            )

    for owner in trainer.lightning_module, *trainer.callbacks:  # type: ignore[attr-defined]
        if not isinstance(owner, Checkpoint):
            patches.wrap(owner, "on_train_epoch_end", excuse)
