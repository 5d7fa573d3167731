"""The fits that this process has made. Their order tells apart the folds of one script."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Timer

from lightning_ringstrategy.checkpoint import optimizers
from lightning_ringstrategy.checkpoint.job import ATTRIBUTES, TURN, Job
from lightning_ringstrategy.checkpoint.settings import digests


@dataclass(kw_only=True)
class PastFit:
    job: Job
    limits: list[float | None]
    places: set[str]  # where it looks for checkpoints
    follows: str  # the tag of the same module's fit before, or empty
    last_step: int | None = None  # if it has run to its end


FITS: dict[str, list[PastFit]] = {}  # by Hydra's output folder, so for each job of a sweep
_of_module: WeakKeyDictionary[pl.LightningModule, PastFit] = WeakKeyDictionary()


def begin(fits: list[PastFit], job: Job, trainer: pl.Trainer, places: set[str]) -> PastFit:
    """Adds a fit. Its turn counts the finished ones that it could be taken for."""
    module = trainer.lightning_module
    timers = [x.time_remaining() for x in trainer.callbacks if isinstance(x, Timer)]  # type: ignore[attr-defined]
    limits = [trainer.max_steps, trainer.max_epochs, *timers]
    attributes = digests(optimizers.of_attributes(module), ranks=trainer.world_size)
    # Training may have changed a module's attributes.
    own = _of_module.get(module)
    job = job.with_traits({ATTRIBUTES: own.job.traits[ATTRIBUTES] if own else attributes})
    before = [
        x for x in _alike(fits, job, places) if x.limits == limits and x.last_step is not None
    ]
    turn = own.job.traits[TURN] if own and own.limits != limits else [str(len(before))]
    job = job.with_traits({TURN: turn})
    fits.append(
        fit := PastFit(job=job, limits=limits, places=places, follows=own.job.tag if own else "")
    )
    _of_module[module] = fit
    return fit


def in_latest_turn(fits: list[PastFit], job: Job, places: set[str]) -> Job:
    """For an evaluation."""
    alike = _alike(fits, job, places)
    return job.with_traits({TURN: alike[-1].job.traits[TURN]}) if alike else job


def _alike(fits: list[PastFit], job: Job, places: set[str]) -> list[PastFit]:
    return [x for x in fits if x.places & places and x.job.tag and not job.differences(x.job)]
