"""The options of training. Unlike the network's, they must be the same on every rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

from lightning_ringstrategy.options import choice, flag, non_negative
from lightning_ringstrategy.parallel.aggregation import LossAggregation, Mean, Sum, local_sgd_of

COMPRESSIONS = ("bf16", "fp16", "int8", "int4")
BUCKET_CAP_MB = 25
_OF_LOCAL_SGD = ("average_every", "overlap", "warm_up", "outer_lr", "outer_momentum")


@dataclass(kw_only=True)
class TrainingSettings:
    bucket_cap_mb: float
    compression: str | None
    aggregation: LossAggregation
    shard_optimizer: bool = False
    verify_every: int
    broadcast_buffers: bool
    batch_shares: tuple[float, ...] | Literal["auto"] | None = None
    # A global batch is batch_size times this, however many ranks split it. None is their number.
    batch_ranks: int | None = None
    min_ranks: int | None = None

    def __post_init__(self) -> None:
        self.bucket_cap_mb = non_negative("bucket_cap_mb", self.bucket_cap_mb)
        if self.compression is not None:  # YAML reads `none` as text
            codec = choice("compression", self.compression, (*COMPRESSIONS, "none"))
            self.compression = None if codec == "none" else codec
        self.shard_optimizer = flag("shard_optimizer", self.shard_optimizer)
        if self.shard_optimizer and self.aggregation.average_every is not None:
            raise ValueError(
                "shard_optimizer needs the same gradient on every rank, but with loss_only, "
                "local_sgd or average_every each rank follows its own. Drop one of the two."
            )
        self.verify_every = _steps("verify_every", self.verify_every)
        self.broadcast_buffers = flag("broadcast_buffers", self.broadcast_buffers)
        self.batch_shares = _shares(self.batch_shares)
        self.min_ranks = _least_ranks(self.min_ranks)
        if self.min_ranks and self.shard_optimizer:
            raise ValueError(
                "min_ranks cannot go on with shard_optimizer, as a lost rank takes its part of the "
                "optimizer's state along. Drop one of the two."
            )
        mode = type(self.aggregation)
        has_weight = issubclass(mode, Mean | Sum) or mode.weight is not LossAggregation.weight
        if self.splitting_option and not has_weight:
            raise ValueError(
                f"With {self.splitting_option}, ranks may have different numbers of rows, but "
                f"{mode.__name__} gives every rank's loss the weight 1. Define its "
                "weight(output, batch)."
            )

    @property
    def splitting_option(self) -> str | None:
        """The user's option by which a rank may get another number of rows than `batch_size`."""
        return "min_ranks" if self.batch_ranks else "batch_shares" if self.batch_shares else None

    def among(self, first_ranks: Sequence[int], first_size: int) -> "TrainingSettings":
        """For those that remain of a job's ranks, by the numbers that they were started with."""
        shares = self.batch_shares
        if isinstance(shares, tuple) and len(shares) == first_size:
            shares = tuple(shares[rank] for rank in first_ranks)
        batch_ranks = first_size if self.min_ranks else self.batch_ranks
        return replace(self, batch_shares=shares, batch_ranks=batch_ranks)

    def shared(self) -> dict[str, object]:
        """For comparing ranks, by the names that users know."""
        local = local_sgd_of(self.aggregation)
        return {
            "bucket_cap_mb": self.bucket_cap_mb,
            "compression": self.compression,
            "loss_aggregation": type(self.aggregation).__name__,
            **{f"loss_aggregation's {name}": getattr(local, name, None) for name in _OF_LOCAL_SGD},
            "shard_optimizer": self.shard_optimizer,
            "verify_every": self.verify_every,
            "broadcast_buffers": self.broadcast_buffers,
            "batch_shares": self.batch_shares,
            "min_ranks": self.min_ranks,
            "the number of ranks that a global batch is for": self.batch_ranks,
        }


def _shares(value: Any) -> tuple[float, ...] | Literal["auto"] | None:
    if value is None:
        return None
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    numbers = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(numbers, Sequence) and numbers and all(map(_is_share, numbers)):
        return tuple(map(float, numbers))
    raise ValueError(
        "batch_shares must be None, 'auto' or a list with a number above 0 for each rank, as in "
        f"[3, 3, 1]; got {value!r}"
    )


def _least_ranks(value: object) -> int | None:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0:
        return int(value)
    if value is not None:
        raise ValueError(f"min_ranks must be a whole number from 1, or None; got {value!r}")
    return None


def _is_share(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _steps(name: str, value: object) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise ValueError(f"{name} must be a whole number of steps, or 0 for never; got {value!r}")
