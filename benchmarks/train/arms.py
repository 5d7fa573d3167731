"""The ways to train that the training benchmark compares."""

from argparse import ArgumentTypeError
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from lightning.pytorch.strategies import DDPStrategy, Strategy
from omegaconf import OmegaConf

from lightning_ringstrategy import RingStrategy
from lightning_ringstrategy.profiling import Profile


@dataclass(frozen=True, kw_only=True)
class Arm:
    label: str
    kind: type[Strategy] | None  # None: every rank is a Trainer of its own
    options: dict[str, Any] = field(default_factory=dict)
    lent_allocator: bool = False  # it gets the setting that the ring makes for itself
    splits_data: bool = False  # of one data set, as `min_ranks` needs. Its batches then differ

    def strategy(self) -> Strategy | str:
        if self.kind is DDPStrategy:  # NCCL, its choice on a GPU, refuses ranks that share one
            return DDPStrategy(**{"process_group_backend": "gloo", **self.options})
        return self.kind(**self.options) if self.kind else "auto"


class Unprofiled(RingStrategy):
    """The ring with the code behind `log_stats` and `trace_path` taken out, to show its cost off.

    The core still tests its recorder's flag. The arms that have them on pay for that and more.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self._profiling  # fails if it is renamed, when this arm would only repeat the ring
        self._profiling = SimpleNamespace(watch=lambda *_: Profile())


_VIEW = {"gradient_as_bucket_view": True}
ARMS = {
    "alone": Arm(label="no communication", kind=None, lent_allocator=True),
    "ring": Arm(label="ring", kind=RingStrategy),
    "ring-split": Arm(label="ring, one data set", kind=RingStrategy, splits_data=True),
    "ring-sharded": Arm(
        label="ring, shard_optimizer", kind=RingStrategy, options={"shard_optimizer": True}
    ),
    "ring-unprofiled": Arm(label="ring, profiling taken out", kind=Unprofiled),
    "ring-stats": Arm(label="ring, log_stats", kind=RingStrategy, options={"log_stats": True}),
    "ring-traced": Arm(
        label="ring, trace_path", kind=RingStrategy, options={"trace_path": "trace.json"}
    ),
    "ring-both": Arm(
        label="ring, log_stats and trace_path",
        kind=RingStrategy,
        options={"log_stats": True, "trace_path": "trace.json"},
    ),
    "ring-no-keep": Arm(
        label="ring, keep_freed_memory off", kind=RingStrategy, options={"keep_freed_memory": False}
    ),
    "ddp": Arm(label="DDP", kind=DDPStrategy),
    "ddp-view": Arm(label="DDP, bucket view", kind=DDPStrategy, options=_VIEW),
    "ddp-keep": Arm(label="DDP, our allocator setting", kind=DDPStrategy, lent_allocator=True),
    "ddp-view-keep": Arm(
        label="DDP, bucket view, our allocator setting",
        kind=DDPStrategy,
        options=_VIEW,
        lent_allocator=True,
    ),
}
STOCK_DDP = ("ddp", "ddp-view")


def arm(text: str) -> Arm:
    """A name, and then any further arguments of its strategy: `ring,bucket_cap_mb=8`."""
    name, *settings = text.split(",")
    if name not in ARMS:
        raise ArgumentTypeError(f"{name!r} is not one of {', '.join(ARMS)}")
    base = ARMS[name]
    if settings and base.kind is None:
        raise ArgumentTypeError(f"{name} has no strategy to take {settings[0]}")
    options = base.options | OmegaConf.to_object(OmegaConf.from_dotlist(settings))
    return replace(base, label=", ".join([base.label, *settings]), options=options)


def checked_name(text: str) -> str:
    try:
        arm(text).strategy()
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(str(error)) from None
    return text
