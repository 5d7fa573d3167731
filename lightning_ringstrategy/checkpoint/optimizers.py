"""The settings of a module's optimizers, which tell two jobs of one script apart."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_ringstrategy.checkpoint.settings import LIMIT, RATE, Settings, flatten

_NOT_SETTINGS = {"params", "param_names", "initial_lr", "foreach", "fused", "capturable"}
# Other attributes may be counters, or differ at every start.
_ATTRIBUTE = re.compile(rf"{RATE.pattern}|weight_decay|wd|momentum|betas")


def of_attributes(module: pl.LightningModule) -> Settings:
    """What can be told before `configure_optimizers` runs, which is after a checkpoint loads."""
    return dict(flatten({k: v for k, v in vars(module).items() if _ATTRIBUTE.fullmatch(k)}))


def of_groups(optimizers: Iterable[Iterable[Mapping[str, Any]]]) -> Settings:
    """From each optimizer's `param_groups`, with the learning rate before any schedule."""

    def settings(group: Mapping[str, Any]) -> dict[str, Any]:
        rate = group.get("initial_lr", group.get("lr"))
        own = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
        return own | {"lr": rate.item() if isinstance(rate, Tensor) else rate}

    flat = flatten([list(map(settings, groups)) for groups in optimizers])
    return {name: value for name, value in flat if not LIMIT.fullmatch(name)}


def of_trainer(trainer: pl.Trainer) -> Settings:
    kinds = {f"{n}.class": type(each).__name__ for n, each in enumerate(trainer.optimizers)}
    return kinds | of_groups(each.param_groups for each in trainer.optimizers)
