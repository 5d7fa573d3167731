"""What a run has logged, which schedulers and early stopping will ask for after a resume."""

from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_ringstrategy.checkpoint.format import LoggedState, LoopPosition, RunningSum
from lightning_ringstrategy.strategy.loops import internals

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step")


class RunningSums:
    """The latest logged values, and the sums of the training epoch. It never communicates."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        # Until each name is logged again: Lightning refuses a name whose options have changed.
        self._waiting: dict[str, RunningSum] = {}
        self._stand_ins: list[str] = []

    def state_dict(self) -> LoggedState:
        running = dict(self._waiting)
        for key, result in self._results.items():
            if result.is_tensor and result.meta.on_epoch and not result.has_reset:
                options = {name: getattr(result.meta, name) for name in _OPTIONS}
                running[key] = {
                    "options": options | {"reduce_fx": result.meta.reduce_fx.__name__},
                    "sums": _copies({name: getattr(result, name) for name in result._defaults}),
                }
        latest = _copies(self._trainer._logger_connector._callback_metrics)
        return {"latest": latest, "running": running}

    def load_state_dict(self, state: LoggedState, position: LoopPosition) -> None:
        device = self._trainer.strategy.root_device
        latest = {name: value.to(device) for name, value in state["latest"].items()}
        self._trainer._logger_connector._callback_metrics.update(latest)
        self._waiting = {} if position.epoch_ended else dict(state["running"])
        if position.last:
            self.log_the_rest()

    def carry_on(self, key: str) -> None:
        """As a value is about to be added under that key."""
        if (waiting := self._waiting.pop(key, None)) is not None:
            for name, value in waiting["sums"].items():
                setattr(self._results[key], name, value.to(self._trainer.strategy.root_device))

    def log_the_rest(self) -> None:
        """For names that the rest of the epoch has not logged."""
        for key in list(self._waiting):
            each = self._waiting.pop(key)
            value = each["sums"]["value"].to(self._trainer.strategy.root_device)
            internals.ResultCollection.log(
                self._results, value=value, batch_size=1, **each["options"]
            )
            self._waiting[key] = each
            self.carry_on(key)
            self._stand_ins.append(key)

    def end_epoch(self) -> None:
        while self._stand_ins:
            self._results.pop(self._stand_ins.pop())


def _copies(values: dict[str, Any]) -> dict[str, Tensor]:
    return {name: x.detach().cpu().clone() for name, x in values.items() if isinstance(x, Tensor)}
