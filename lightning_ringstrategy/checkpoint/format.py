"""Our entry in a Lightning checkpoint. docs/resuming.md describes it.

It holds only tensors and Python's own types, so that it loads with `weights_only=True` and without
this package. Files of every release must open, so a key is never renamed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar, cast

from torch import Tensor
from typing_extensions import NotRequired, TypedDict

from lightning_ringstrategy.data.drawing import SavedOrder
from lightning_ringstrategy.data.randomness import RandomState
from lightning_ringstrategy.parallel.compression import CompressorState
from lightning_ringstrategy.parallel.plan import PlanState
from lightning_ringstrategy.parallel.step import StepState

KEY = "lightning_ringstrategy"
VERSION = 1

T = TypeVar("T")


class Stage(IntEnum):
    """What has been done since the last batch."""

    STEPPED = 0  # its validation, if one is due, has yet to run
    VALIDATED = 1  # schedulers that follow a metric have yet to step
    BATCH_OVER = 2
    EPOCH_HOOKS_RUN = 3  # the same schedulers, by epoch, have yet to step
    EPOCH_OVER = 4


@dataclass(frozen=True, kw_only=True)
class LoopPosition:
    """A point in a fit, in terms of Lightning's counters."""

    step: int  # Lightning's global_step
    epoch: int
    batch: int  # how many of this epoch are done
    batches: int  # and how many in all
    logger_step: int
    last: bool  # the epoch has no more batches
    stage: int

    @property
    def epoch_ended(self) -> bool:
        return self.stage >= Stage.EPOCH_HOOKS_RUN

    @property
    def progress(self) -> tuple[int, int, int]:
        """Later positions compare as greater."""
        return self.step, self.epoch, self.stage if self.batch else -1


class LoaderShape(TypedDict):
    """What decides which sample is where in an epoch."""

    size: int | None
    batch_size: int | None
    ranks: int | None
    in_turn: bool  # the ranks take turns through one order, so a count says which samples are done
    order: NotRequired[str]  # its kind, if the ring splits it. Releases that padded lack this


class EpochOpening(TypedDict, total=False):
    """The random states from which an epoch's loaders were opened.

    From releases that padded, the key "drawn n" has the state that loader n's sampler drew from.
    """

    made: RandomState  # as the loaders were made
    made_in: int  # the epoch of that
    opened: RandomState
    first: bool  # they were opened for the first time
    read: RandomState  # as their first batch was read
    start: int  # that batch's number
    seen: list[int] | None  # samples of each loader that another number of ranks had taken by then
    shapes: list[LoaderShape]
    seeds: list[int | None]


class RunningSum(TypedDict):
    options: dict[str, Any]  # of `self.log`
    sums: dict[str, Tensor]
    metric: NotRequired[str]  # its name, if a torchmetrics Metric was logged


class LoggedState(TypedDict):
    latest: dict[str, Tensor]
    running: dict[str, RunningSum]


class MetricState(TypedDict):
    count: int  # of its updates, or of a tracker's members
    states: dict[str, Any]
    extras: dict[str, Any]


class Unshared(TypedDict):
    """A parameter or buffer that is excluded from syncing."""

    value: Tensor
    states: list[dict[str, Any]]  # in each optimizer


class HookState(TypedDict, total=False):
    """What hooks have done. Their owners are named as in `hook_owners`."""

    random: RandomState  # as this epoch's `on_train_epoch_start` began
    attributes: dict[tuple[str, str], Any]  # that it has set, by owner and name
    makes_objects: bool  # it has also set some that cannot be held
    modes: dict[str, bool]  # `requires_grad` and `training`, where they have changed
    left: list[str]  # whose has yet to run, if the next epoch's has begun
    ended: list[str]  # whose `on_train_epoch_end` has run


class RankState(TypedDict, total=False):
    """What differs by rank. A lost rank's lacks `buffers`, `residuals` and `optimizers`."""

    random: RandomState
    opening: EpochOpening
    taken: int  # batches from its loaders in this epoch
    firsts: dict[int, int]  # a digest of each loader's first indices in this epoch
    loaders: list[Any]  # the states of those that have one
    ahead: RandomState  # from before the batch that a stream has read ahead
    started: list[bool]  # the validation loaders whose workers are running
    workers: dict[str, tuple[int, int]]  # persistent ones' first seed, and when they took it
    buffers: dict[str, Tensor]
    residuals: CompressorState
    precision: dict[str, Any]  # its GradScaler under local SGD
    local_residuals: dict[str, Tensor]  # local SGD's
    logged: LoggedState
    optimizers: list[dict[str, Any]]  # if they are not rank 0's
    metrics: dict[str, MetricState]
    to_reset: list[str]  # the logged metrics that Lightning was about to reset
    unshared: dict[str, Unshared]
    hooks: HookState
    inexact: list[str]  # what is missing from a lost rank's state, or is a batch behind


class Orders(TypedDict):
    """What the user's samplers have drawn for an epoch."""

    random: RandomState  # before that
    loaders: list[SavedOrder | None]  # of those that the ring splits


class Entry(TypedDict):
    version: int
    place: dict[str, Any]  # a LoopPosition
    plans: list[PlanState]
    step: NotRequired[StepState]
    orders: NotRequired[Orders]
    ranks: list[RankState | None]
    job: NotRequired[dict[str, Any]]  # a Job; a file of weights alone has only this and the version


def drawn_from(opening: EpochOpening, loader: int) -> RandomState | None:
    return cast(RandomState | None, opening.get(f"drawn {loader}"))


def parts_of(ranks: Sequence[T], rank: int, size: int) -> list[T]:
    """The former ranks' parts that fall to one of `size` ranks, so that each counts once."""
    return list(ranks[rank::size])


def entry_of(checkpoint: Mapping[str, Any], path: object) -> Entry | None:
    """None for a checkpoint that another strategy wrote, or whose entry only names its job."""
    entry: Entry | None = checkpoint.get(KEY)
    if entry is None:
        return None
    version = entry.get("version") if isinstance(entry, dict) else None
    if not isinstance(version, int) or not 1 <= version <= VERSION:
        raise ValueError(
            f"{path} has version {version} of the ring's checkpoint format, and this release reads "
            f"up to version {VERSION}. Upgrade lightning-ringstrategy to resume from it."
        )
    return entry if "place" in entry else None


def name_job(checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
    checkpoint[KEY] = checkpoint.get(KEY, {"version": VERSION}) | {"job": record}


def job_record(checkpoint: Mapping[str, Any]) -> Any:
    entry = checkpoint.get(KEY)
    return entry.get("job") if isinstance(entry, dict) else None
