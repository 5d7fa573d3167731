"""The private parts of Lightning and torch that the strategy uses, and how it changes them.

Lightning has no hook for some of what exact training needs. Such changes last from a run's set-up
to its teardown. pyproject.toml pins Lightning's minor version because of this module.
"""

from lightning.fabric.utilities.data import _set_sampler_epoch as set_sampler_epoch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper as SamplerWrapper
from lightning.fabric.utilities.distributed import _init_dist_connection as init_dist_connection
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed as share_cores
from lightning.fabric.utilities.types import _Stateful as Stateful
from lightning.pytorch.loops import evaluation_loop, fit_loop, prediction_loop
from lightning.pytorch.loops.fetchers import _DataFetcher as Fetcher
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher as IterFetcher
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher as PrefetchFetcher
from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO as WrappingCheckpointIO
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher as SpawnLauncher
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher as ScriptLauncher
from lightning.pytorch.strategies.launchers import subprocess_script
from lightning.pytorch.strategies.launchers.launcher import _Launcher as Launcher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors import data_connector
from lightning.pytorch.trainer.connectors.accelerator_connector import (
    _AcceleratorConnector as AcceleratorConnector,
)
from lightning.pytorch.trainer.connectors.checkpoint_connector import (
    _CheckpointConnector as CheckpointConnector,
)
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _ResultCollection as ResultCollection,
)
from torch.utils.data._utils import signal_handling as worker_signals
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

__all__ = [
    "AcceleratorConnector",
    "CheckpointConnector",
    "Fetcher",
    "IterFetcher",
    "Launcher",
    "LoaderIterator",
    "PrefetchFetcher",
    "ResultCollection",
    "SamplerWrapper",
    "ScriptLauncher",
    "SpawnLauncher",
    "Stateful",
    "WrappingCheckpointIO",
    "call",
    "data_connector",
    "evaluation_loop",
    "fit_loop",
    "init_dist_connection",
    "prediction_loop",
    "set_sampler_epoch",
    "share_cores",
    "sized_len",
    "subprocess_script",
    "worker_signals",
]
