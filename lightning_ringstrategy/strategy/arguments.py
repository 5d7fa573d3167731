"""Checks the arguments that the Trainer's strategy and Fabric's have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from inspect import signature
from typing import Any

import torch.distributed as dist

from lightning_ringstrategy.backend.group import NAME
from lightning_ringstrategy.options import RingOptions, choice, flag, given, refuse_stray_variables
from lightning_ringstrategy.parallel.aggregation import resolve_aggregation
from lightning_ringstrategy.parallel.settings import BUCKET_CAP_MB, TrainingSettings
from lightning_ringstrategy.strategy.ddp_arguments import check_ddp_arguments, syncs_buffers

_NAMES = {"ring": "popen", "ring_spawn": "spawn", "ring_fork": "fork", "ring_notebook": "fork"}
_START_METHODS = ("popen", "spawn", "fork", "forkserver")


@dataclass(frozen=True, kw_only=True)
class Arguments:
    options: RingOptions
    settings: TrainingSettings
    keep_freed_memory: bool
    backend: str
    start_method: Any


def check_arguments(strategy: type, values: Mapping[str, Any]) -> Arguments:
    """`values` are the `locals()` of the strategy's constructor."""
    names, ddp_arguments = signature(strategy).parameters, values["ddp_arguments"]
    check_ddp_arguments(strategy.__name__, ddp_arguments, names)
    refuse_stray_variables(names)
    options = RingOptions(**{field.name: values[field.name] for field in fields(RingOptions)})
    settings = TrainingSettings(
        bucket_cap_mb=BUCKET_CAP_MB if values["bucket_cap_mb"] is None else values["bucket_cap_mb"],
        compression=values["compression"],
        aggregation=resolve_aggregation(values["loss_aggregation"]),
        shard_optimizer=values.get("shard_optimizer", False),
        verify_every=values["verify_every"],
        broadcast_buffers=syncs_buffers(values["broadcast_buffers"], ddp_arguments),
        batch_shares=values["batch_shares"],
        min_ranks=values.get("min_ranks"),
    )
    return Arguments(
        options=options,
        settings=settings,
        keep_freed_memory=flag("keep_freed_memory", values["keep_freed_memory"]),
        backend=_check_backend(values["process_group_backend"] or NAME, options, settings),
        start_method=choice("start_method", values["start_method"], _START_METHODS),
    )


def register_names(strategy: type, registry: Any) -> None:
    for name, start_method in _NAMES.items():
        description = f"Ring strategy with `start_method` {start_method!r}"
        registry.register(name, strategy, description, override=True, start_method=start_method)


def _check_backend(name: str, options: RingOptions, settings: TrainingSettings) -> str:
    backends = [known for known in dist.Backend.backend_list if known != "undefined"]
    backend = choice("process_group_backend", name, backends)
    own = {"compression": settings.compression, "min_ranks": settings.min_ranks}
    for option, value in (given(options) | own).items():
        if backend != NAME and value is not None and option not in ("timeout", "trust_network"):
            raise ValueError(
                f"{option} applies to the ring, not to process_group_backend={backend!r}"
            )
    return backend
