"""The settings of a module's optimizers, which tell two jobs of one script apart."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import lightning.pytorch as pl
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_ringstrategy.checkpoint.settings import LIMIT, Settings, flatten
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.patches import Patches

_NOT_SETTINGS = {"params", "param_names", "initial_lr", "foreach", "fused", "capturable"}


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


def preview(trainer: pl.Trainer) -> Settings | None:
    """Makes the optimizers and drops them, as Lightning loads a checkpoint before it makes them.

    The data stays untouched, since the checkpoint may hold its state. None if they depend on it.
    """
    asked: list[pl.Trainer] = []

    def with_steps(count: int) -> Settings | None:
        with Patches() as patches:
            made_up = property(lambda trainer: asked.append(trainer) or count)  # type: ignore[func-returns-value]
            patches.set(pl.Trainer, "estimated_stepping_batches", made_up)
            return _make(trainer)

    settings = with_steps(100_000)
    return None if asked and settings != with_steps(70_001) else settings


def _make(trainer: pl.Trainer) -> Settings | None:
    strategy = trainer.strategy
    with Patches() as patches, isolate_rng():
        patches.set(trainer.fit_loop, "setup_data", _refuse)
        for name in "optimizers", "lr_scheduler_configs":
            patches.callback(setattr, strategy, name, getattr(strategy, name))
        try:
            strategy.setup_optimizers(trainer)
        except RingError:
            raise
        except Exception:  # a real fault comes again when Lightning makes them
            return None
        return of_trainer(trainer)


def _refuse() -> NoReturn:
    raise RuntimeError("the data is not set up before the checkpoint is loaded")
