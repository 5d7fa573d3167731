"""A fit's last completed step, as a checkpoint in memory that the survivors of a fault pool."""

import io
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_ringstrategy.checkpoint.format import KEY, Entry, LoopPosition, name_job
from lightning_ringstrategy.parallel.exchange import Exchange

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

_LARGE = "state_dict", "optimizer_states"
_CPU = torch.device("cpu")
_POOLS = "pools its last step"


class Save(NamedTuple):
    """A call of `save_checkpoint` that a fault has cut short."""

    step: int
    path: str
    weights_only: bool


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    checkpoint: dict[str, Any]  # empty before the first step, where the fit just starts again
    view: int = 0  # the number of the one that made it
    first_ranks: Sequence[int] = ()  # whose parts its entry has
    apart: bool = False  # its weights are this rank's own, under local SGD
    should_stop: bool = False
    save: Save | None = None

    @property
    def entry(self) -> Entry:
        return self.checkpoint[KEY]  # type: ignore[no-any-return]

    @property
    def progress(self) -> tuple[int, ...]:
        return LoopPosition(**self.entry["place"]).progress if self.checkpoint else ()

    @property
    def is_whole(self) -> bool:
        return _LARGE[0] in self.checkpoint

    def lightened(self) -> "Snapshot":
        return replace(self, checkpoint=_without(self.checkpoint, _LARGE))


class _Note(NamedTuple):
    """What the others need to know of a rank's snapshot."""

    mark: tuple[int, ...]  # its view and progress
    apart: bool
    should_stop: bool
    save: Save | None


def take(
    run: "Run", view: int, first_ranks: Sequence[int], before: Snapshot | None
) -> Snapshot | None:
    """Takes the Trainer back to its last step, if it can. The run has started from `before`."""
    fit, trainer = run.fit, run.trainer
    if isinstance(checkpoint := run.checkpoints.last_step(run), str):
        return None
    assert run.checkpoints.job is not None
    name_job(checkpoint, run.checkpoints.job.record())
    # A copy, as `setup` may initialise the model again.
    weights = checkpoint["state_dict"] = copy(checkpoint["state_dict"])
    weights.update({k: x.to(_CPU, copy=True) for k, x in weights.items() if isinstance(x, Tensor)})
    checkpoint["optimizer_states"] = move_data_to_device(checkpoint["optimizer_states"], _CPU)
    save = run.interrupted_save
    own = Snapshot(
        checkpoint=checkpoint,
        view=view,
        first_ranks=first_ranks,
        apart=fit.step.policy is fit.step.local,
        should_stop=trainer.should_stop,
        save=save if save and save.step == trainer.global_step else None,
    )
    if before and before.progress == own.progress and not all(own.entry["ranks"]):
        # The ranks have yet to copy their parts to each other.
        return replace(before, checkpoint=checkpoint | {KEY: before.entry}, save=None)
    return own


def pool(own: Snapshot | None, first_ranks: Sequence[int], exchange: Exchange) -> Snapshot | None:
    """The furthest of all ranks'. Weights and optimizer state travel only if a rank lacks them."""
    note = _Note((own.view, *own.progress), own.apart, own.should_stop, own.save) if own else None
    notes = {rank: _Note._make(x) for rank, x in enumerate(exchange.gather(note, _POOLS)) if x}
    if not notes:
        return None
    furthest = max(each.mark for each in notes.values())
    holders = {rank: x for rank, x in notes.items() if x.mark == furthest}
    held = own if exchange.rank in holders else None
    is_everywhere = len(holders) == exchange.size
    pooled: Snapshot = _broadcast(
        held.lightened() if held and is_everywhere else held, min(holders), exchange
    )
    if not pooled.checkpoint:
        return pooled
    checkpoint = pooled.checkpoint | {key: held.checkpoint[key] for key in _LARGE if held}

    # A rank's own part is exact, where another's copy of it may not be.
    parts = dict(zip(pooled.first_ranks, pooled.entry["ranks"], strict=True))
    for rank in holders:
        theirs = held and dict(zip(held.first_ranks, held.entry["ranks"], strict=True))
        if part := _broadcast(theirs and theirs.get(first_ranks[rank]), rank, exchange):
            parts[first_ranks[rank]] = part
    order = [x for x in first_ranks if x in parts] + [x for x in parts if x not in first_ranks]
    checkpoint[KEY] = pooled.entry | {"ranks": [parts[each] for each in order]}

    learners = [rank for rank, x in notes.items() if x.apart and x.mark[0] == furthest[0]]
    if len(learners) > 1:
        weights = own.checkpoint["state_dict"] if own and exchange.rank in learners else None
        checkpoint["state_dict"] = _mean(weights, checkpoint["state_dict"], len(learners), exchange)
    return replace(
        pooled,
        checkpoint=checkpoint,
        first_ranks=order,
        should_stop=any(x.should_stop for x in holders.values()),
        save=next((Save._make(x.save) for x in holders.values() if x.save), None),
    )


def weights_alone(checkpoint: dict[str, Any]) -> dict[str, Any]:
    lighter = _without(checkpoint, ("optimizer_states", "lr_schedulers", "callbacks", KEY))
    name_job(lighter, checkpoint[KEY]["job"])
    return lighter


def _without(checkpoint: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key not in keys}


def _broadcast(value: Any, source: int, exchange: Exchange) -> Any:
    """A checkpoint holds the user's objects, and the peer has proved the secret."""
    file = io.BytesIO()
    if exchange.rank == source:
        torch.save(value, file)
    file.seek(exchange.broadcast(file.tell(), source) - 1)
    if exchange.rank != source:
        file.write(b"\0")
    content = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    dist.broadcast(content, group=exchange.group, group_src=source)
    file.seek(0)
    return value if exchange.rank == source else torch.load(file, _CPU, weights_only=False)


def _mean(
    own: dict[str, Any] | None, like: dict[str, Any], count: int, exchange: Exchange
) -> dict[str, Any]:
    """Of the `count` ranks that have weights of their `own`."""
    means = copy(like)
    for name, tensor in like.items():
        if isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex()):
            wide = torch.complex128 if tensor.is_complex() else torch.float64
            total = own[name].to(wide, copy=True) if own else torch.zeros_like(tensor, dtype=wide)
            dist.all_reduce(total, group=exchange.group)
            means[name] = total.div_(count).to(tensor.dtype)
    return means
