"""The options of training. Unlike the network's, they must be the same on every rank."""

from dataclasses import dataclass
from numbers import Integral

from lightning_ringstrategy.options import choice, flag, non_negative
from lightning_ringstrategy.parallel.aggregation import LossAggregation, local_sgd_of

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
        }


def _steps(name: str, value: object) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise ValueError(f"{name} must be a whole number of steps, or 0 for never; got {value!r}")
