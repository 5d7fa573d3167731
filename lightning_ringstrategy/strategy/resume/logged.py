"""What a run has logged, which schedulers and early stopping will ask for after a resume."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.resume.place import LoopPosition

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step")


def capture(trainer: pl.Trainer, waiting: dict[str, Any]) -> dict[str, Any]:
    """The latest values, and the running sums of the training epoch. It never communicates."""
    running = dict(waiting)
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.is_tensor and result.meta.on_epoch and not result.has_reset:
            options = {name: getattr(result.meta, name) for name in _OPTIONS}
            running[key] = {
                "options": options | {"reduce_fx": result.meta.reduce_fx.__name__},
                "sums": _copies({name: getattr(result, name) for name in result._defaults}),
            }
    return {"latest": _copies(trainer._logger_connector._callback_metrics), "running": running}


def restore(
    patches: Patches, trainer: pl.Trainer, state: dict[str, Any], place: LoopPosition
) -> dict[str, Any]:
    """`patches` are to last until the epoch ends.

    Returns the sums that are `waiting` for their names to be logged again, kept up to date.
    """
    device, results = trainer.strategy.root_device, trainer.fit_loop.epoch_loop._results
    latest = {name: value.to(device) for name, value in state["latest"].items()}
    trainer._logger_connector._callback_metrics.update(latest)
    running = {} if place.epoch_ended else dict(state["running"])

    def carry_on(key: str, each: dict[str, Any]) -> None:
        for name, value in each["sums"].items():
            setattr(results[key], name, value.to(device))

    def update(original: Callable[..., None], key: str, *args: Any) -> None:
        if key in running:
            carry_on(key, running.pop(key))
        original(key, *args)

    def log_the_rest() -> None:
        for key in list(running):
            each = running.pop(key)
            value = each["sums"]["value"].to(device)
            internals.ResultCollection.log(results, value=value, batch_size=1, **each["options"])
            carry_on(key, each)
            patches.callback(results.pop, key)

    def end_epoch(original: Callable[[], None]) -> None:
        log_the_rest()
        original()

    if place.last:
        log_the_rest()
    else:
        # Only as each is logged again: Lightning refuses a name whose options have changed.
        patches.wrap(results, "update_metrics", update)
        patches.wrap(trainer.fit_loop, "on_advance_end", end_epoch)
    return running


def _copies(values: dict[str, Any]) -> dict[str, Tensor]:
    return {name: x.detach().cpu().clone() for name, x in values.items() if isinstance(x, Tensor)}
