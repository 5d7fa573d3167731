"""Makes our entry of a checkpoint."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_ringstrategy.checkpoint.format import VERSION, Entry, Part
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.messages import user_object
from lightning_ringstrategy.strategy.resume.place import LoopPosition

# The values of a part that come from the user's loaders, module and optimizers.
_USER_KEYS = ("loaders", "spare", "buffers", "optimizers", "logged")


@dataclass(frozen=True)
class Standing:
    """Where one rank stands. It is plain data, and outlasts the run."""

    place: LoopPosition
    plans: list[dict[str, Any]]
    own: Part
    own_optimizers: bool  # their state is not rank 0's

    def with_optimizers(self, states: list[dict[str, Any]]) -> "Standing":
        if not self.own_optimizers:
            return self
        on_host = move_data_to_device(states, torch.device("cpu"))
        return replace(self, own=self.own | {"optimizers": on_host})

    def entry(self, parts: list[Part | None]) -> Entry:
        return {
            "version": VERSION,
            "place": asdict(self.place),
            "plans": self.plans,
            "ranks": parts,
        }

    def alone(self, rank: int, size: int) -> Entry:
        return self.entry([self.own if other == rank else None for other in range(size)])


def sendable(part: Part) -> Part:
    return {key: user_object(x) if key in _USER_KEYS else x for key, x in part.items()}


def together(standing: Standing | None, exchange: Exchange, *, keep: bool) -> Entry | None:
    """Every rank calls it. Those that do not `keep` the entry hold one other part at a time."""
    stand = exchange.gather(standing is not None, "saves a checkpoint", _ON_EVERY_RANK)
    if standing is None or not all(stand):
        return None
    parts: list[Part | None] = []
    for rank in range(exchange.size):
        own = sendable(standing.own) if rank == exchange.rank else None
        part = exchange.broadcast(own, rank, unpickle=True)
        parts.append(part if keep else None)
    return standing.entry(parts)


_ON_EVERY_RANK = "Every rank must call trainer.save_checkpoint, though only rank 0 writes."
