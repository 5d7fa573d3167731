"""Adds what an exact resume needs to `fabric.save`, and checks the file in `fabric.load`."""

from collections.abc import Callable
from typing import Any, TypedDict

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ringstrategy.checkpoint.checksums import damage, load_whole
from lightning_ringstrategy.data.randomness import Generators, RandomState
from lightning_ringstrategy.launch.rank_states import this_rank
from lightning_ringstrategy.launch.stop_request import not_ended_by_sigterm
from lightning_ringstrategy.parallel.compression import CompressorState
from lightning_ringstrategy.parallel.messages import user_object
from lightning_ringstrategy.parallel.plan import PlanState
from lightning_ringstrategy.parallel.step import StepState
from lightning_ringstrategy.strategy.fabric.training import IGNORED, Training

KEY, VERSION = "lightning_ringstrategy.fabric", 1


class RankState(TypedDict):
    random: RandomState
    precision: dict[str, Any]
    compressor: CompressorState
    residuals: dict[str, Tensor]  # local SGD's
    # By their keys in the user's state, where they are not rank 0's.
    optimizers: dict[str, dict[str, Any]]
    unshared: dict[str, dict[str, Tensor]]


class Entry(TypedDict):
    version: int
    steps: int
    plans: list[PlanState]
    step: StepState
    ranks: list[RankState]


def save(training: Training | None, state: dict[str, Any], write: Callable[..., None]) -> None:
    """A state with no optimizer is not for resuming, and gets no entry."""
    with this_rank.saving(), not_ended_by_sigterm():
        if training is not None:
            training.restore_now()
            training.step.align_to_save()
            if _of_kind(Optimizer, state):
                state = state | {KEY: _entry(training, state)}
        write(state)


def load(training: Training | None, path: object, state: Any, read: Callable[[], Any]) -> Any:
    if training is None or isinstance(state, nn.Module | Optimizer):  # one rank may call load_raw
        if fault := damage(str(path)):
            raise ValueError(f"The checkpoint {path} is damaged: {fault}.")
        return read()
    training.step.align()  # or an average that is under way would land on what is loaded
    rest: dict[str, Any] = {}
    load_whole(path, lambda: rest.update(read()), training.exchange)
    if state and (entry := rest.pop(KEY, None)) and _of_kind(Optimizer, state):
        if entry["version"] > VERSION:
            raise ValueError(f"The checkpoint {path} needs a newer lightning_ringstrategy.")
        _restore(training, state, entry)
    return rest


def _entry(training: Training, state: dict[str, Any]) -> Entry:
    step, exchange = training.step, training.exchange
    unshared = {key: _unshared(training, x) for key, x in _of_kind(nn.Module, state).items()}
    has_own = exchange.rank > 0 and (step.local or any(unshared.values()))
    optimizers = _of_kind(Optimizer, state) if has_own else {}
    own = RankState(
        random=Generators(training.device).capture(),
        precision=training.precision.state_dict(),
        compressor=step.gradients.compressor.state_dict(),
        residuals=step.local.averager.residuals if step.local else {},
        optimizers=_sendable({key: each.state_dict() for key, each in optimizers.items()}),
        unshared=_sendable(unshared),
    )
    ranks = []
    for rank in range(exchange.size):
        theirs = exchange.broadcast(own if rank == exchange.rank else None, rank, unpickle=True)
        if exchange.rank == 0 and theirs:
            ranks.append(theirs)
    plans = step.gradients.reducer.state_dict()
    return Entry(
        version=VERSION, steps=step.steps_done, plans=plans, step=step.state_dict(), ranks=ranks
    )


def _restore(training: Training, state: dict[str, Any], entry: Entry) -> None:
    """On another number of ranks, all take rank 0's optimizers, and the rest starts afresh."""
    step, exchange = training.step, training.exchange
    own = entry["ranks"][exchange.rank] if len(entry["ranks"]) == exchange.size else None
    step.resume_at(entry["steps"])
    step.load_state_dict(entry["step"])
    step.gradients.reducer.load_state_dict(entry["plans"])
    if scaler := (own or entry["ranks"][0])["precision"]:
        training.precision.load_state_dict(scaler)
    if step.local:
        step.local.averager.residuals = own["residuals"] if own else {}
    if own is None:
        return
    Generators(training.device).restore(own["random"])
    training.restore_later = lambda: step.gradients.compressor.load_state_dict(own["compressor"])
    for key, module in _of_kind(nn.Module, state).items():
        if tensors := own["unshared"].get(key):
            module.load_state_dict(tensors, strict=False)
    for key, optimizer in _of_kind(Optimizer, state).items():
        if key in own["optimizers"] and (step.local or any(own["unshared"].values())):
            optimizer.load_state_dict(own["optimizers"][key])


def _unshared(training: Training, module: nn.Module) -> dict[str, Tensor]:
    names = set(getattr(module, IGNORED, ()))
    if not training.step.buffers.enabled and training.exchange.size > 1:
        names.update(name for name, _ in module.named_buffers())
    return {name: x for name, x in module.state_dict().items() if name in names} if names else {}


def _sendable(value: object) -> Any:
    return user_object(move_data_to_device(value, torch.device("cpu")))


def _of_kind(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if isinstance(value, kind)}
