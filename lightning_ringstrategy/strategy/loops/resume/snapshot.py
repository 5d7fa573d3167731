"""A fit's last completed step, as a checkpoint in memory that the survivors of a fault pool."""

import io
import os
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_ringstrategy.checkpoint.format import KEY, Entry, LoopPosition, name_job
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.strategy.loops.resume.interrupted_saves import (
    FileChange,
    model_checkpoints,
)
from lightning_ringstrategy.strategy.loops.resume.rewinding import Unsaved

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

_LARGE = "state_dict", "optimizer_states"
_CPU = torch.device("cpu")
_POOLS = "pools its last step"


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    checkpoint: dict[str, Any]  # empty before the first step, where the fit just starts again
    view: int = 0  # the number of the one that made it
    first_ranks: Sequence[int] = ()  # whose parts its entry has
    apart: bool = False  # its weights are this rank's own, under local SGD
    should_stop: bool = False
    unsaved: Unsaved | None = None
    changes: tuple[FileChange, ...] = ()  # that the next rank 0 has to make

    @property
    def entry(self) -> Entry:
        return self.checkpoint[KEY]  # type: ignore[no-any-return]

    @property
    def progress(self) -> tuple[int, ...]:
        if not self.checkpoint:
            return ()
        place = LoopPosition(**self.entry["place"])
        return place.step, place.epoch, place.batch, place.stage  # a batch need not make a step

    @property
    def is_whole(self) -> bool:
        return _LARGE[0] in self.checkpoint

    def lightened(self) -> "Snapshot":
        small = {key: value for key, value in self.checkpoint.items() if key not in _LARGE}
        return replace(self, checkpoint=small)


class _Note(NamedTuple):
    """What the others need to know of a rank's snapshot."""

    mark: tuple[int, ...]  # its view and progress
    apart: bool
    should_stop: bool
    changes: tuple[FileChange, ...]


def take(
    run: "Run", view: int, first_ranks: Sequence[int], before: Snapshot | None
) -> Snapshot | None:
    """Takes the Trainer back to its last step, if it can. The run has started from `before`."""
    fit, trainer = run.fit, run.trainer
    if isinstance(checkpoint := run.checkpoints.last_step(run), str):
        return None
    assert run.checkpoints.job is not None
    name_job(checkpoint, run.checkpoints.job.record())
    checkpoint = detached(checkpoint)
    # A copy, as `setup` may initialise the model again.
    weights = checkpoint["state_dict"]
    weights.update({k: x.to(_CPU, copy=True) for k, x in weights.items() if isinstance(x, Tensor)})
    checkpoint["optimizer_states"] = move_data_to_device(checkpoint["optimizer_states"], _CPU)
    own = Snapshot(
        checkpoint=checkpoint,
        view=view,
        first_ranks=first_ranks,
        apart=fit.step.policy is fit.step.local,
        should_stop=fit.decisions.wish(),
        unsaved=Unsaved.of(trainer),
        changes=run.interrupted_saves.changes,
    )
    if before and before.progress == own.progress and not all(own.entry["ranks"]):
        # The ranks have yet to copy their parts to each other.
        return replace(before, checkpoint=checkpoint | {KEY: before.entry}, changes=())
    return own


def pool(own: Snapshot | None, first_ranks: Sequence[int], exchange: Exchange) -> Snapshot | None:
    """The furthest of all ranks'. Weights and optimizer state travel only if a rank lacks them."""
    note = own and _Note((own.view, *own.progress), own.apart, own.should_stop, own.changes)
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
    changes = next((x.changes for x in holders.values() if x.changes), ())
    return replace(
        pooled,
        checkpoint=checkpoint,
        first_ranks=order,
        should_stop=any(x.should_stop for x in holders.values()),
        changes=tuple(map(FileChange._make, changes)),
    )


def in_present_folders(held: Snapshot, trainer: Any) -> Snapshot:
    """Every rank calls it. A ModelCheckpoint keeps its folder if the present rank 0 has that.

    Otherwise it takes that host's own. Its paths follow, or it would forget its best scores.
    """
    assert held.unsaved is not None
    states, saves, changes = dict(held.checkpoint["callbacks"]), held.unsaved.saves, held.changes
    for each in model_checkpoints(trainer):
        if old := states.get(each.state_key, {}).get("dirpath"):
            is_here = "://" in str(old) or os.path.isdir(old)
            each.dirpath = trainer.strategy.broadcast(old if is_here else each.dirpath)
            move = partial(_moved, old=str(old), new=str(each.dirpath))
            states[each.state_key] = move(states[each.state_key]) | {"dirpath": each.dirpath}
            saves, changes = move(saves), tuple(x._replace(path=move(x.path)) for x in changes)
    checkpoint, unsaved = (
        held.checkpoint | {"callbacks": states},
        replace(held.unsaved, saves=saves),
    )
    return replace(held, checkpoint=checkpoint, unsaved=unsaved, changes=changes)


def detached(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy of what hooks give and get, which their owners may keep, and change in `setup`."""
    theirs = {key: value for key, value in checkpoint.items() if key not in (*_LARGE, KEY)}
    torch.save(theirs, file := io.BytesIO())
    file.seek(0)
    copied: dict[str, Any] = torch.load(file, _CPU, weights_only=False)
    return checkpoint | copied | {"state_dict": copy(checkpoint["state_dict"])}


def _moved(value: Any, *, old: str, new: str) -> Any:
    if isinstance(value, dict):
        move = partial(_moved, old=old, new=new)
        return {move(key): move(each) for key, each in value.items()}
    is_inside = isinstance(value, str) and value.startswith(old + os.sep)
    return new + value.removeprefix(old) if is_inside else value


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
