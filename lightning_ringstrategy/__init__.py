"""Data-parallel training for Lightning over a native ring.

Importing this package registers the "ring" strategies and the "ring" torch.distributed backend.
"""

from lightning.pytorch.strategies import StrategyRegistry as _registry

from lightning_ringstrategy.backend.registration import register as _register_backend
from lightning_ringstrategy.checkpoint.emergency import EmergencyCheckpoint
from lightning_ringstrategy.errors import (
    CorruptionError,
    MismatchError,
    PeerLostError,
    RingError,
    RingTimeoutError,
)
from lightning_ringstrategy.options import RingOptions
from lightning_ringstrategy.parallel.aggregation import LocalSGD, LossAggregation, LossOnly
from lightning_ringstrategy.parallel.functional import all_gather, all_sum
from lightning_ringstrategy.strategy.loops.launchers import follow_hydra as _follow_hydra
from lightning_ringstrategy.strategy.loops.selection import adapt_trainer as _adapt_trainer
from lightning_ringstrategy.strategy.ring import RingStrategy

__all__ = [
    "CorruptionError",
    "EmergencyCheckpoint",
    "LocalSGD",
    "LossAggregation",
    "LossOnly",
    "MismatchError",
    "PeerLostError",
    "RingError",
    "RingOptions",
    "RingStrategy",
    "RingTimeoutError",
    "all_gather",
    "all_sum",
]

_register_backend()
RingStrategy.register_strategies(_registry)
_adapt_trainer(RingStrategy)
_follow_hydra()
