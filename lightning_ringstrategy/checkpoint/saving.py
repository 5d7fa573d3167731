"""Makes our entry of a checkpoint from every rank's state."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_ringstrategy.checkpoint.format import VERSION, Entry, LoopPosition, Orders, RankState
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.messages import user_object
from lightning_ringstrategy.parallel.plan import PlanState
from lightning_ringstrategy.parallel.record import Occasion, advice_for
from lightning_ringstrategy.parallel.step import StepState

# The values of a RankState that come from the user's loaders, module and optimizers.
_USER_KEYS = ("loaders", "buffers", "optimizers", "logged", "metrics", "unshared")


@dataclass(frozen=True, kw_only=True)
class FitState:
    """What one rank knows of a fit. It is plain data, and outlasts the run."""

    position: LoopPosition
    plans: list[PlanState]
    step: StepState
    orders: Orders | None
    own: RankState
    own_optimizers: bool  # their state is not rank 0's

    def with_optimizers(self, states: list[dict[str, Any]]) -> "FitState":
        if not self.own_optimizers:
            return self
        on_host = move_data_to_device(states, torch.device("cpu"))
        return replace(self, own=self.own | {"optimizers": on_host})

    def entry(self, ranks: list[RankState | None]) -> Entry:
        place = asdict(self.position)
        entry = Entry(version=VERSION, place=place, plans=self.plans, step=self.step, ranks=ranks)
        if self.orders:
            entry["orders"] = self.orders
        return entry

    def alone(self, rank: int, size: int) -> Entry:
        return self.entry([self.own if other == rank else None for other in range(size)])


def sendable(state: RankState) -> dict[str, Any]:
    return {key: user_object(x) if key in _USER_KEYS else x for key, x in state.items()}


def together(state: FitState | None, exchange: Exchange, *, keep: bool) -> Entry | None:
    """Every rank calls it. Those that do not `keep` the entry hold one other's state at a time."""
    ready = exchange.gather(state is not None, Occasion.CHECKPOINT.value, advice_for)
    if state is None or not all(ready):
        return None
    ranks: list[Any] = []
    for rank in range(exchange.size):
        own = sendable(state.own) if rank == exchange.rank else None
        theirs = exchange.broadcast(own, rank, unpickle=True)
        ranks.append(theirs if keep else None)
    return state.entry(ranks)
