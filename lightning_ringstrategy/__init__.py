"""Data-parallel training for Lightning over a native ring.

Importing this package registers the "ring" strategies and the "ring" torch.distributed backend.
"""

import sys as _sys
from importlib import import_module as _import_module

from lightning_ringstrategy import packages as _packages
from lightning_ringstrategy.backend.registration import register as _register_backend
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

_uses_lightning = bool(_sys.modules.get("lightning"))
_packages.check_lightning()
_sys.meta_path.insert(0, _packages.Finder)

from lightning_ringstrategy.strategy.fabric.registration import FabricRingStrategy  # noqa: E402
from lightning_ringstrategy.strategy.registration import (  # noqa: E402
    EmergencyCheckpoint,
    RingStrategy,
)

__all__ = [
    "CorruptionError",
    "EmergencyCheckpoint",
    "FabricRingStrategy",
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
if _packages.is_standalone_imported():
    _second = _import_module(_packages.SECOND)
    if not _uses_lightning:
        RingStrategy = _second.RingStrategy  # type: ignore[misc]
        FabricRingStrategy = _second.FabricRingStrategy  # type: ignore[misc]
