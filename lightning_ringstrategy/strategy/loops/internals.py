"""What this folder imports of Lightning's and torch's private parts, and how it extends them.

pyproject.toml bounds Lightning's minor version because of this folder.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.data import _set_sampler_epoch as set_sampler_epoch
from lightning.fabric.utilities.types import _Stateful as Stateful
from lightning.pytorch import callbacks
from lightning.pytorch.loops import _AutomaticOptimization as AutomaticOptimization
from lightning.pytorch.loops import _EvaluationLoop as EvaluationLoop
from lightning.pytorch.loops import _FitLoop as FitLoop
from lightning.pytorch.loops import _ManualOptimization as ManualOptimization
from lightning.pytorch.loops import _PredictionLoop as PredictionLoop
from lightning.pytorch.loops import _TrainingEpochLoop as EpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher as Fetcher
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher as IterFetcher
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher as PrefetchFetcher
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper as IndexRecorder
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.accelerator_connector import (
    _AcceleratorConnector as AcceleratorConnector,
)
from lightning.pytorch.trainer.connectors.checkpoint_connector import (
    _CheckpointConnector as CheckpointConnector,
)
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector as DataConnector
from lightning.pytorch.trainer.connectors.logger_connector import (
    _LoggerConnector as LoggerConnector,
)
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _ResultCollection as ResultCollection,
)
from lightning.pytorch.trainer.connectors.signal_connector import (
    _SignalConnector as SignalConnector,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

# Lightning 2.5 has no WeightAveraging, no `weights_only` for loading, and no timed validation.
_IS_2_5 = not hasattr(callbacks, "WeightAveraging")
WeightAveraging: Any = type("Absent", (), {}) if _IS_2_5 else callbacks.WeightAveraging
DEFAULT_WEIGHTS_ONLY = False if _IS_2_5 else None


def seconds_between_validations(trainer: Any) -> float | None:
    return None if _IS_2_5 else trainer._val_check_time_interval


class Extension:
    """A subclass that one of a Trainer's parts takes as its class, for as long as a run lasts.

    The Trainer makes its loops and connectors before it asks its strategy anything, and they hold
    what the user has set. So they stay the same objects.
    """

    _ring: "Run"

    @classmethod
    def extend(cls, part: object, run: "Run") -> None:
        run.patches.set(part, "_ring", run)
        run.patches.callback(setattr, part, "__class__", type(part))
        part.__class__ = _joined(cls, type(part))  # type: ignore[arg-type]


@cache
def _joined(ours: type, theirs: type) -> type:
    """A subclass of the user's goes before ours. The name shows in profilers, so it stays."""
    return type(theirs.__name__, (ours,) if issubclass(ours, theirs) else (theirs, ours), {})
